"""The options of an INT8 export, and the selection of its images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from exporter.core.boxes import Size
from exporter.core.head import Head
from exporter.core.registry import TASKS
from exporter.data.images import PathLike, find_images
from exporter.data.labels import Sample
from exporter.errors import InputError
from exporter.export.sampling import sample_evenly

INT8_OPSET = 19
"""The first whose QuantizeLinear takes FP16."""
MIN_IMAGE_COUNT = 16
_MAX_CALIBRATION_IMAGES, _MAX_HELD_OUT_IMAGES = 96, 128
_MAX_CALIBRATION_PIXELS = _MAX_CALIBRATION_IMAGES * 640 * 640


@dataclass(frozen=True, kw_only=True)
class Int8:
    calib: PathLike | Iterable[PathLike] | None = None
    """Images, directories or patterns."""
    data: PathLike | None = None
    """Or a data.yaml, whose train split has labels too."""
    max_lost: float | None = None
    """The fraction of FP32's detections that may be lost. Without labels the default is 0.07."""
    max_map_drop: float | None = None
    """In points of mAP50-95. With labels the default is 0.5."""
    qat_steps: int = 0

    def __post_init__(self) -> None:
        if (self.calib is None) == (self.data is None):
            raise InputError("INT8 needs images like those that the model will see: give --calib or --data, not both")
        if self.max_map_drop is not None and self.data is None:
            raise InputError("--max-map-drop needs labels: give --data")
        for flag, value, maximum in (("--max-lost", self.max_lost, 1), ("--max-map-drop", self.max_map_drop, 100)):
            if value is not None and not 0 <= value <= maximum:
                raise InputError(f"{flag} must be from 0 to {maximum}, not {value}")
        if self.qat_steps < 0:
            raise InputError(f"--qat-steps must be 0 or more, not {self.qat_steps}")

    def load_samples(self, names: Sequence[str], head: Head) -> tuple[list[Sample], list[str]]:
        """Return every image to calibrate on or hold out, and notes on how they were read."""
        if self.data is None:
            samples, notes = [Sample(path) for path in find_images(self.calib or ()).images], []
        else:
            from exporter.data.dataset import load_dataset

            if head.output_spec.has_boxes or Path(self.data).is_dir():
                dataset = TASKS[head.task].load_dataset(Path(self.data), "train", names, head.output_spec)
            else:
                dataset = load_dataset(self.data, "train", names=names)
            samples, notes = dataset.samples, dataset.notes
        if len(samples) < MIN_IMAGE_COUNT:
            raise InputError(
                f"INT8 needs at least {MIN_IMAGE_COUNT} images, and 128 are better. There are {len(samples)}"
            )
        return samples, notes


def split_samples(
    samples: Sequence[Sample], size: Size, max_held_out: int = _MAX_HELD_OUT_IMAGES
) -> tuple[list[Sample], list[Sample]]:
    """Return the calibration and the held-out samples, both evenly spaced over `samples`."""
    max_count = min(_MAX_CALIBRATION_IMAGES, max(MIN_IMAGE_COUNT, _MAX_CALIBRATION_PIXELS // (size[0] * size[1])))
    calibration_samples = sample_evenly(samples, min(max_count, len(samples) * 3 // 4))
    remaining_samples = [sample for sample in samples if sample not in calibration_samples]
    return calibration_samples, sample_evenly(remaining_samples, max_held_out)
