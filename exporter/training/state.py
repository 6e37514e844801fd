"""The state that last.pt holds besides the model, so that a run resumes exactly. Its keys are serialized."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch

from exporter.errors import InputError
from exporter.evaluation.metrics import Accuracy
from exporter.model.checkpoint import Checkpoint, load_checkpoint
from exporter.model.native_format import is_native_checkpoint, migrate_checkpoint
from exporter.training.results import RESULTS_CSV, RESULTS_PNG, Epoch
from exporter.training.settings import Settings

BEST_CHECKPOINT, LAST_CHECKPOINT = "best.pt", "last.pt"
RUN_FILES = (BEST_CHECKPOINT, LAST_CHECKPOINT, RESULTS_CSV, RESULTS_PNG)


@dataclass
class RunState:
    data: str
    settings: Settings
    fingerprint: str = ""
    """The hash of both splits' file names and labels."""
    history: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0
    best: Accuracy | None = None
    best_sha256: str | None = None
    """The hash of best.pt. Release 0.1.0 did not record it."""

    @property
    def finished(self) -> bool:
        epoch_count, settings = len(self.history), self.settings
        return epoch_count >= settings.epochs or (
            self.best is not None and 0 < settings.patience <= epoch_count - self.best_epoch
        )

    def to_dict(self, trainer_state: dict[str, Any]) -> dict[str, Any]:
        return {"run": msgspec.to_builtins(self), "learner": trainer_state}


def find_last_checkpoint(path: Path | None) -> Path:
    """Return `path` if it is a file, its last.pt if it is a directory, or the newest under runs/train if None."""
    if path is not None:
        return path / LAST_CHECKPOINT if path.is_dir() else path
    if checkpoints := list(Path("runs", "train").glob(f"*/{LAST_CHECKPOINT}")):
        return max(checkpoints, key=lambda checkpoint: checkpoint.stat().st_mtime)
    raise InputError(f"there is no run under runs/train. Specify one: --resume DIR/{LAST_CHECKPOINT}")


def read_last_checkpoint(path: Path) -> tuple[Checkpoint, RunState, dict[str, Any]]:
    """Return the EMA model, the run's state and the trainer's state."""
    model = load_checkpoint(path)
    content = _load_content(path)
    if not is_native_checkpoint(content) or not content["training"]:
        raise InputError(f"{path} is not the {LAST_CHECKPOINT} of a yolo-train run. To fine-tune it, use --weights")
    training = migrate_checkpoint(content)["training"]
    return model, msgspec.convert(training["run"], RunState), training["learner"]


def is_own_checkpoint(path: Path) -> bool:
    return is_native_checkpoint(_load_content(path))


def _load_content(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True)
    except Exception:  # another tool's pickle can raise any type
        return None
