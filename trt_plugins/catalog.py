"""The compiled kernels: how each is made from its source, and where its PTX is."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

MIN_SM = 75
PLUGIN_NAMESPACE, PLUGIN_NAME = "yolo_export", "greedy_nms"
PTX_DIRECTORY = Path(__file__).with_name("ptx")


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    module: str
    entry: str
    """The function in `kernels/MODULE.py`, and in the PTX."""
    signature: tuple[str, ...]
    """Each argument's type as Triton writes it; a pointer starts with a star."""
    constants: dict[str, int]
    """The compile-time arguments."""
    threads: int

    @property
    def path(self) -> Path:
        return PTX_DIRECTORY / f"{self.name}.ptx"

    @cached_property
    def ptx(self) -> bytes:
        return self.path.read_bytes()

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What the compiler recorded in the PTX's first line."""
        return dict(json.loads(self.ptx.splitlines()[0].removeprefix(b"//")))

    @property
    def shared_bytes(self) -> int:
        """The shared memory that a launch must ask for."""
        return int(self.metadata["shared_bytes"])


def _make_letterbox_kernel(dtype: str) -> Kernel:
    signature = ("*i64", "i32", "i32", "i32", f"*{dtype}")
    return Kernel(f"letterbox_{dtype}", "letterbox", "letterbox", signature, {"ROWS": 8, "COLUMNS": 64}, 256)


def _make_score_kernel(dtype: str) -> Kernel:
    signature = (f"*{dtype}", "*u8", *["i32"] * 8, "*fp32", "*fp32", "*i32")
    return Kernel(f"score_{dtype}", "nms", "score", signature, {"TILE": 256}, 256)


def _make_gather_kernel(dtype: str) -> Kernel:
    signature = (f"*{dtype}", *["i32"] * 5, "*i32", "*i32", "*fp32")
    return Kernel(f"gather_{dtype}", "gather", "gather", signature, {"SLOTS": 32, "COLUMNS": 32}, 256)


def _make_suppress_kernel(name: str, *, writes_rows: bool) -> Kernel:
    signature = ("*fp32", "*fp32", "*i32", *["i32"] * 4, "*i32", "*fp32", "*fp32", "*i32", "*i32")
    return Kernel(name, "nms", "suppress", signature, {"SCAN": 2048, "TILE": 1024, "WRITES_ROWS": writes_rows}, 512)


LETTERBOX = {"float32": _make_letterbox_kernel("fp32"), "float16": _make_letterbox_kernel("fp16")}
SCORE = {"float32": _make_score_kernel("fp32"), "float16": _make_score_kernel("fp16")}
GATHER = {"float32": _make_gather_kernel("fp32"), "float16": _make_gather_kernel("fp16")}
SUPPRESS = _make_suppress_kernel("suppress", writes_rows=False)
SUPPRESS_ROWS = _make_suppress_kernel("suppress_rows", writes_rows=True)
LIST_CANDIDATES = Kernel(
    "list_candidates", "nms", "list_candidates", ("*fp32", "i32", "*i32", "*i32"), {"SCAN": 2048}, 512
)
KERNELS = (*LETTERBOX.values(), *SCORE.values(), *GATHER.values(), SUPPRESS, SUPPRESS_ROWS, LIST_CANDIDATES)
