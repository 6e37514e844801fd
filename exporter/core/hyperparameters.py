"""The numbers of the training recipe, under the names that upstream's hyperparameter files give them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from exporter.errors import InputError

_FRACTIONS = {
    *("momentum", "warmup_momentum", "label_smoothing", "hsv_h", "hsv_s", "hsv_v"),
    *("translate", "scale", "flipud", "fliplr", "mosaic", "mixup"),
}


class _FamilyDefault(float):
    """The value of a hyperparameter that was not given. It is YOLOv5's, and another family may replace it."""


@dataclass(frozen=True)
class LossSettings:
    anchor_t: float = 4.0
    """A label matches an anchor when neither side differs by this factor or more."""
    box: float = 0.05
    obj: float = 1.0
    cls: float = 0.5
    dfl: float = 1.5
    """The gain of an anchor-free head's distance loss."""
    obj_pw: float = 1.0
    cls_pw: float = 1.0
    fl_gamma: float = 0.0
    label_smoothing: float = 0.0

    def to_loss_settings(self) -> "LossSettings":
        """Drop the fields of a subclass."""
        return LossSettings(**{field.name: float(getattr(self, field.name)) for field in fields(LossSettings)})

    def scale_gains(self, levels: int, classes: int, imgsz: int) -> "LossSettings":
        """Scale YOLOv5's gains, which are specified for 3 levels, 80 classes and 640 px."""
        level_factor = 3 / levels
        return replace(
            self.to_loss_settings(),
            box=self.box * level_factor,
            obj=self.obj * level_factor * (imgsz / 640) ** 2,
            cls=self.cls * level_factor * classes / 80,
        )


@dataclass(frozen=True)
class Hyperparameters(LossSettings):
    box: float = _FamilyDefault(LossSettings.box)
    lr0: float = _FamilyDefault(0.01)
    lrf: float = 0.01
    """The last learning rate, as a fraction of the first."""
    momentum: float = _FamilyDefault(0.937)
    weight_decay: float = 0.0005
    warmup_epochs: float = 3.0
    warmup_momentum: float = 0.8
    warmup_bias_lr: float = _FamilyDefault(0.1)
    hsv_h: float = 0.015
    hsv_s: float = 0.7
    hsv_v: float = 0.4
    degrees: float = 0.0
    translate: float = 0.1
    scale: float = 0.5
    shear: float = 0.0
    flipud: float = 0.0
    fliplr: float = 0.5
    mosaic: float = 1.0
    mixup: float = 0.0
    close_mosaic: float = _FamilyDefault(0)
    """The number of final epochs without mosaic and mixup. It is ignored unless some epochs precede them."""

    def apply_defaults(self, defaults: Mapping[str, float]) -> "Hyperparameters":
        """Return a copy in which the values that were not given are those of a family's `defaults`, if it has them."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # vars() lacks msgspec's defaults
        omitted = {name: float(value) for name, value in values.items() if isinstance(value, _FamilyDefault)}
        return replace(self, **{name: defaults.get(name, value) for name, value in omitted.items()})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not math.isfinite(value) or value < 0 or (name in _FRACTIONS and value > 1):
                raise InputError(
                    f"{name} is {value}; it must be {'between 0 and 1' if name in _FRACTIONS else '0 or more'}"
                )
        if self.anchor_t <= 1:
            raise InputError(f"anchor_t is {self.anchor_t}; no label matches an anchor unless it is above 1")
