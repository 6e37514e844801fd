"""The PyTorch reference of the gate. Its results are cached by content hash."""

import hashlib
import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from exporter import __version__
from exporter.core.boxes import Floats, Ints
from exporter.core.detections import Detections
from exporter.core.nms import Thresholds
from exporter.core.output_spec import ImageOutput
from exporter.errors import CheckError
from exporter.evaluation.metrics import Matches
from exporter.fork.checkpoint import ForkCheckpoint
from exporter.model.checkpoint import Checkpoint
from exporter.parity.case import Assignment, Case, OutputLoss
from exporter.parity.image_result import ImageResult, choose_rows, filter_candidates, make_image_result
from exporter.parity.missed_labels import classify_misses
from exporter.system.cache import Cache

_CACHE_FORMAT = 2
_DETECTION_FIELDS = ("xyxy", "confidence", "class_id")
_DETECTION_PREFIXES = ("near", "candidates")
"""The key prefixes of `relaxed_detections` and `candidates` in a cache entry."""


@dataclass(frozen=True, eq=False)
class ReferenceResult:
    result: ImageResult
    reasons: Ints
    """For each label, the reason that applies if the model misses it: an index into `MISS_REASONS`."""
    cached: bool = False


class ReferenceModel:
    """The unfused network as it was trained, so that it shares no transformation with the export."""

    def __init__(self, checkpoint: Checkpoint, thresholds: Thresholds, device: torch.device, cache: bool) -> None:
        self.checkpoint, self._thresholds = checkpoint, thresholds
        checkpoint.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Masks are too large to keep, and a fork's code can change while its checkpoint stays the same.
        cache = cache and checkpoint.head.output_spec.has_only_boxes and not isinstance(checkpoint, ForkCheckpoint)
        cache_key = (
            _CACHE_FORMAT,
            __version__,
            torch.__version__,
            device.type,
            checkpoint.sha256,
            checkpoint.head,
            thresholds,
        )
        self._cache = Cache("parity", *cache_key) if cache else None

    def compute_outputs(self, image: Floats) -> list[Floats]:
        outputs = [output[0] for output in self.checkpoint.compute_outputs(image[None])]
        if not all(np.isfinite(output).all() for output in outputs):
            raise CheckError("the checkpoint's output contains NaN or infinity, so it cannot serve as the reference")
        return outputs

    def compute_rows(self, image: Floats) -> Floats:
        return self.compute_image_output(image).rows

    def compute_image_output(self, image: Floats) -> ImageOutput:
        return self.checkpoint.head.output_spec.read_image_output(
            self.compute_outputs(image), (image.shape[1], image.shape[2])
        )

    def get_result(self, image: Floats, case: Case) -> ReferenceResult:
        name = f"{_hash_case(image, case)}.npz" if self._cache else ""
        if self._cache and (data := self._cache.read_entry(name)):
            return _deserialize_result(data)
        head, settings, output = self.checkpoint.head, self.checkpoint.loss, self.compute_image_output(image)
        rows = output.rows
        result = make_image_result(output, choose_rows(rows, head, case), case, head, settings, self._thresholds)
        result = replace(result, candidates=filter_candidates(rows, head.output_spec, self._thresholds))
        expected = ReferenceResult(result, classify_misses(rows, result, case, self.checkpoint, self._thresholds))
        if self._cache:
            self._cache.write_entry(name, _serialize_result(expected))
        return expected

    def evict_old_checkpoints(self) -> None:
        if self._cache:
            self._cache.evict_old_keys()


def _hash_case(image: Floats, case: Case) -> str:
    digest = hashlib.sha256(image.data)
    sample = case.sample
    digest.update(
        ascii(
            (case.letterbox, case.labeled, sample.image.name, sample.labels.tolist(), sample.crowds.tolist())
        ).encode()
    )
    return digest.hexdigest()


def _serialize_result(expected: ReferenceResult) -> bytes:
    result, file = expected.result, io.BytesIO()
    arrays: dict[str, Any] = {"indices": result.indices, "rows": result.rows, "reasons": expected.reasons}
    for prefix, detections in zip(_DETECTION_PREFIXES, (result.relaxed_detections, result.candidates), strict=True):
        arrays |= {f"{prefix}.{name}": getattr(detections, name) for name in _DETECTION_FIELDS}
    if result.matches:
        arrays |= {f"matches.{name}": array for name, array in vars(result.matches).items()}
    if result.loss is not None:
        arrays["loss"] = result.loss.terms
        if result.loss.assignment:
            arrays |= {f"assignment.{name}": array for name, array in vars(result.loss.assignment).items()}
    np.savez(file, **arrays)
    return file.getvalue()


def _deserialize_result(data: bytes) -> ReferenceResult:
    arrays = dict(np.load(io.BytesIO(data)))
    relaxed_detections, candidates = (
        Detections(*(arrays[f"{prefix}.{name}"] for name in _DETECTION_FIELDS)) for prefix in _DETECTION_PREFIXES
    )

    def read_record(prefix: str, record_type: Any) -> Any:
        keys = [f"{prefix}.{name}" for name in record_type.__dataclass_fields__]
        return record_type(*(arrays[key] for key in keys)) if keys[0] in arrays else None

    matches = read_record("matches", Matches)
    loss = OutputLoss(arrays["loss"], read_record("assignment", Assignment)) if "loss" in arrays else None
    result = ImageResult(arrays["indices"], arrays["rows"], relaxed_detections, loss, matches, candidates=candidates)
    return ReferenceResult(result, arrays["reasons"], cached=True)
