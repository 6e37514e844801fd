"""How detections are drawn."""

from dataclasses import dataclass

from exporter.core.boxes import Image
from exporter.errors import InputError

_MAX_LINE_THICKNESS = 100


@dataclass(frozen=True)
class DrawingStyle:
    hide_labels: bool = False
    hide_conf: bool = False
    line_thickness: int | None = None
    """In pixels. It also sets the size of the text."""

    def __post_init__(self) -> None:
        if self.line_thickness is not None and not 1 <= self.line_thickness <= _MAX_LINE_THICKNESS:
            raise InputError(f"line_thickness must be from 1 to {_MAX_LINE_THICKNESS}, got {self.line_thickness}")

    def get_line_width(self, image: Image) -> int:
        return self.line_thickness or max(2, round(sum(image.shape[:2]) / 700))
