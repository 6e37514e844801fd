"""The segmentation task: a mask for each box."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Image, Ints, Size
from exporter.core.candidates import Candidates
from exporter.core.detections import Detections
from exporter.core.drawing_style import DrawingStyle
from exporter.core.error_text import format_with_limit
from exporter.core.letterbox import Letterbox
from exporter.core.manifest import Drift
from exporter.core.masks import Mask, crop_masks
from exporter.core.nms import Thresholds
from exporter.core.output_spec import ImageOutput, OutputSpec
from exporter.core.task import GetName
from exporter.tasks.detect.task import Detect
from exporter.tasks.drawing import draw_masks

if TYPE_CHECKING:
    from exporter.data.labels import Sample
    from exporter.evaluation.metrics import Matches
    from exporter.parity.gate import Gate


class Segment(Detect):
    """The extra columns are mask coefficients, and the feature map has the prototypes."""

    name = "segment"
    summary_suffix = " with masks"
    fitness_term_count = 2
    map_name = "Mask"
    record_keys = ("polygons", "rle")

    def postprocess_output(
        self,
        output: ImageOutput,
        spec: OutputSpec,
        letterbox: Letterbox,
        thresholds: Thresholds,
        *,
        multi_label: bool = False,
    ) -> Detections:
        """A family that crops after upsampling also drops detections with an empty mask, except for mAP."""
        detections = super().postprocess_output(output, spec, letterbox, thresholds, multi_label=multi_label)
        if multi_label or spec.mask_rule == "crop_probabilities":
            return detections
        is_present = [mask.patch[1].any() or not np.isfinite(mask.cells).all() for mask in detections.masks]
        return detections.keep_indices(np.flatnonzero(np.array(is_present)))  # a NaN stays, to be reported

    def gather_detections(
        self, selected: Candidates, output: ImageOutput, spec: OutputSpec, letterbox: Letterbox
    ) -> Detections:
        coefficients, prototypes = output.extra_columns, output.feature_map
        assert coefficients is not None and prototypes is not None
        masks = crop_masks(
            coefficients[selected.row_index],
            selected.xyxy,
            prototypes.read_window,
            prototypes.stride,
            letterbox,
            crops_after_upsampling=spec.mask_rule == "crop_upsampled_logits",
        )
        return replace(selected.to_detections(), masks=masks)

    def make_record(self, detections: Detections, get_name: GetName) -> dict[str, Any]:
        record = super().make_record(detections, get_name)
        for entry, mask in zip(record["detections"], detections.masks, strict=True):
            entry |= {"polygons": [polygon.ravel().tolist() for polygon in mask.polygons()], "rle": mask.rle()}
        return record

    def get_label_values(self, detections: Detections, extent: Ints) -> list[NDArray[Any]]:
        """Return the outline of each mask's largest part, or its box if the mask is empty."""
        pairs = zip(detections.masks, super().get_label_values(detections, extent), strict=True)
        return [next((polygon / extent for polygon in mask.polygons()), box) for mask, box in pairs]

    def draw_detections(self, image: Image, detections: Detections, get_name: GetName, style: DrawingStyle) -> None:
        draw_masks(image, detections)
        super().draw_detections(image, detections, get_name, style)

    def format_drift(self, drift: Drift, limits: Drift) -> str:
        error = format_with_limit(drift.raw_ratio, limits.raw_ratio, "%", 100)
        return f"{super().format_drift(drift, limits)}; mask coefficients and prototypes {error}"

    def get_label_options(self, spec: OutputSpec) -> dict[str, Any]:
        return {"outlines": True}

    def match_labels(self, sample: "Sample", size: Size, detections: Detections) -> "Matches | None":
        from exporter.tasks.segment.metrics import match_masks

        return match_masks(sample, size, detections) if len(sample.outlines) == len(sample.labels) else None

    def make_coco_fields(self, detections: Detections) -> list[dict[str, Any]]:
        return [{"segmentation": mask.rle()} for mask in detections.masks]

    def measure_agreement(self, expected: Detections, actual: Detections) -> Floats:
        """Count the pixels of the masks' intersection and union."""
        counts = []
        for expected_mask, actual_mask in zip(expected.masks, actual.masks, strict=True):
            window, bits = actual_mask.patch
            intersection = np.count_nonzero(expected_mask.array()[window] & bits)
            counts.append(
                (intersection, np.count_nonzero(expected_mask.patch[1]) + np.count_nonzero(bits) - intersection)
            )
        return np.array(counts, np.float32).reshape(-1, 2)

    def describe_served_tensors(self, spec: OutputSpec) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {"det_masks": ("STRING", ())}

    def encode_served_tensors(self, detections: Detections) -> list[NDArray[Any]]:
        return [np.array([mask.rle()["counts"].encode() for mask in detections.masks], object)]

    def decode_served_tensors(self, detections: Detections, tensors: Sequence[NDArray[Any]], size: Size) -> Detections:
        from faster_coco_eval.core import mask as coco_mask

        arrays = (coco_mask.decode({"size": list(size), "counts": counts}) for counts in tensors[0])
        return replace(detections, masks=tuple(Mask.from_array(np.ascontiguousarray(array, bool)) for array in arrays))

    def get_gate_type(self) -> type["Gate"]:
        from exporter.tasks.segment.gate import SegmentationGate

        return SegmentationGate
