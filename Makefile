PYTHON ?= python3
OUT ?= out
JOBS ?= auto

# The extras that `run` and `gate` install, separated by commas. TensorRT-RTX has no macOS wheels.
DEFAULT_EXTRAS := $(if $(filter Darwin,$(shell uname -s)),,tensorrt-rtx)
EXTRAS ?= $(DEFAULT_EXTRAS)

# NVIDIA's CUDA 12 and CUDA 13 wheels overwrite each other's files, so each has its own environment.
CUDA12_EXTRAS := $(findstring cu12,$(EXTRAS))$(findstring cuda12,$(EXTRAS))
VENV ?= .venv$(if $(CUDA12_EXTRAS),-cuda12)
BIN := $(VENV)/bin
RUN_STAMP := $(VENV)/installed-run-$(EXTRAS)
DEV_STAMP := $(VENV)/installed

.PHONY: run gate test lint kernels check-installs

ifeq ($(WEIGHTS)$(SOURCE),)
run: $(RUN_STAMP)
	$(BIN)/yolo-export --demo --fp16 --output-dir "$(OUT)"
else ifeq ($(and $(WEIGHTS),$(SOURCE)),)
run:
	$(error Usage: make run [WEIGHTS=best.pt SOURCE=images/] [EXTRAS=tensorrt-rtx-cu12])
else
run: $(RUN_STAMP)
	$(BIN)/yolo-export --weights "$(WEIGHTS)" --fp16 --output-dir "$(OUT)"
	$(BIN)/yolo-run "$$(scripts/select-model.sh "$(WEIGHTS)" "$(OUT)")" --source "$(SOURCE)" --json "$(OUT)/found.jsonl"
endif

gate: $(RUN_STAMP)
	$(BIN)/yolo-export --demo --fp16 --output-dir "$(OUT)"
	$(BIN)/yolo-parity --weights "$(OUT)/demo-data/demo.pt" --model "$(OUT)/demo.onnx" \
		--data "$(OUT)/demo-data/data.yaml" --output-dir "$(OUT)/parity"

test: $(DEV_STAMP)
	$(BIN)/python -m pytest --numprocesses $(JOBS) --maxprocesses 4 --dist worksteal $(if $(SLOW),,-m "not slow")

lint: $(DEV_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

kernels: $(DEV_STAMP)
	$(BIN)/python -m trt_plugins.compile

check-installs: $(DEV_STAMP)
	$(BIN)/python scripts/check_installs.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(RUN_STAMP): pyproject.toml | $(BIN)/pip
	@echo "Installing PyTorch and the other dependencies, once. This takes minutes and several GB."
	$(BIN)/python -m pip install --quiet --editable ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@

# The dev extra includes the default extras, so it satisfies their stamp too.
$(DEV_STAMP): pyproject.toml | $(BIN)/pip
	$(if $(CUDA12_EXTRAS),$(error EXTRAS=$(EXTRAS) is for run and gate: the dev extra has CUDA 13 wheels))
	@echo "Installing PyTorch, the other dependencies and the development tools, once. This takes minutes and several GB."
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/installed-run-$(DEFAULT_EXTRAS)
