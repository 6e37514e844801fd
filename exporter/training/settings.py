"""The settings that determine a run's result. They are stored in last.pt, and a resumed run keeps them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from exporter.core.hyperparameters import Hyperparameters
from exporter.core.shape_limits import check_input_shape
from exporter.data.images import PathLike
from exporter.data.yaml_file import read_yaml
from exporter.errors import InputError

Optimizer = Literal["SGD", "Adam", "AdamW"]
_UNUSED_HYPERPARAMETERS = {"iou_t"}
"""Present in upstream's files, but never read."""
_UNSUPPORTED_HYPERPARAMETERS = {"perspective", "copy_paste"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    weights: str | None = None
    """A checkpoint to fine-tune."""
    cfg: str | None = None
    """An architecture to train from scratch: yolov5s if there are no weights either."""
    width: float | None = None
    """Replaces the architecture's width factor."""
    imgsz: int | None = None
    epochs: int = 100
    batch_size: int = 16
    """The total over all processes."""
    seed: int = 0
    optimizer: Optimizer | None = None
    """The default is the model family's."""
    cos_lr: bool = False
    freeze: int = 0
    """Number of leading blocks whose weights are frozen."""
    patience: int = 100
    """Stop after this many epochs without improvement. 0 disables early stopping."""
    noval: bool = False
    """Validate only the last epoch."""
    noautoanchor: bool = False
    single_cls: bool = False
    """Train all classes as one."""
    save_period: int = 0
    """Also keep the weights of each epoch whose number is a multiple of this, if it is above 0."""
    amp: bool | None = None
    """Mixed precision. The default is FP16 on CUDA, and bfloat16 on a CPU that has instructions for it."""
    hyp: Hyperparameters = field(default_factory=Hyperparameters)

    def __post_init__(self) -> None:
        if self.weights is not None:  # last.pt holds only plain values
            object.__setattr__(self, "weights", os.fspath(self.weights))
        if self.optimizer not in (None, *get_args(Optimizer)):
            raise InputError(f"optimizer must be one of {', '.join(get_args(Optimizer))}, got {self.optimizer!r}")
        check_input_shape(self.imgsz, self.batch_size)
        for name, minimum in (("epochs", 1), ("seed", 0), ("freeze", 0), ("patience", 0)):
            if (value := getattr(self, name)) < minimum:
                raise InputError(f"{name} must be >= {minimum}, got {value}")
        if self.width is not None and not 0 < self.width <= 4:
            raise InputError(f"width must be > 0 and <= 4, got {self.width}")
        if self.weights and (self.cfg or self.width):
            raise InputError(
                f"--weights defines the architecture and cannot be combined with --cfg or --width, "
                f"got weights={self.weights}, cfg={self.cfg}, width={self.width}"
            )

    def get_epoch_checkpoint_name(self, epoch: int) -> str | None:
        """Return the file that `save_period` keeps for `epoch`, if any."""
        return f"epoch{epoch}.pt" if self.save_period > 0 and epoch % self.save_period == 0 else None


def read_hyperparameters(path: PathLike) -> Hyperparameters:
    """Read a file like upstream's hyp.scratch-low.yaml. An omitted key keeps its default."""
    values = {}
    for name, text in read_yaml(Path(path)).items():
        if name not in {*Hyperparameters.__dataclass_fields__, *_UNUSED_HYPERPARAMETERS, *_UNSUPPORTED_HYPERPARAMETERS}:
            raise InputError(f"{path}: {name} is not a known hyperparameter")
        try:
            values[name] = float(text)
        except (TypeError, ValueError):
            raise InputError(f"{path}: {name} must be a number, got {text!r}") from None
        if name in _UNSUPPORTED_HYPERPARAMETERS and values[name]:
            raise InputError(f"{path}: {name} is not supported and must be 0, got {text}")
    try:
        return Hyperparameters(
            **{
                name: value
                for name, value in values.items()
                if name not in _UNUSED_HYPERPARAMETERS | _UNSUPPORTED_HYPERPARAMETERS
            }
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
