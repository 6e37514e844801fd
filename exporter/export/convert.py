"""From a checkpoint to a verified ONNX model, in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import torch

from exporter.core.boxes import Floats, Size
from exporter.core.letterbox import to_size
from exporter.core.manifest import METADATA_KEY, Manifest, Precision
from exporter.core.nms import Thresholds
from exporter.core.progress import Progress
from exporter.errors import CheckError, InputError
from exporter.evaluation.known_answer import make_probe_input, record_known_answer
from exporter.export.batch_norm_check import check_batch_norm_statistics
from exporter.export.graph_candidates import GraphCandidate, generate_graph_candidates
from exporter.export.int8.options import Int8
from exporter.export.interface import Interface, apply_interface
from exporter.export.origin import record_origin
from exporter.export.verify import (
    MismatchError,
    VerificationBatch,
    generate_verification_batches,
    make_verification_images,
    verify_model,
)
from exporter.export.verify_nms import verify_nms
from exporter.export.versions import get_library_versions
from exporter.fork.checkpoint import open_checkpoint
from exporter.graph.append_nms import append_nms, prepend_final_rows
from exporter.graph.outputs import describe_outputs
from exporter.graph.top_k_check import append_verified_top_k
from exporter.model.checkpoint import Checkpoint


@dataclass(frozen=True)
class ConversionResult:
    model: bytes
    manifest: Manifest
    notes: list[str]
    outputs: Callable[[Floats], list[Floats]]


def convert_checkpoint(
    weights: Path,
    *,
    imgsz: int | Size | None,
    batch_size: int,
    dynamic: bool,
    precision: Precision,
    opset: int,
    nms_overrides: Mapping[str, Any] | None,
    end2end: bool,
    interface: Interface,
    images: Sequence[Path],
    progress: Progress,
    trust_repo: Path | None = None,
    int8: Int8 | None = None,
    device: str | None = None,
) -> ConversionResult:
    checkpoint = open_checkpoint(weights, trust_repo, imgsz)
    if end2end:
        checkpoint = _select_one_to_one_branch(checkpoint, weights)
    head = checkpoint.head
    nms = None if nms_overrides is None else replace(head.output_spec.default_thresholds, **nms_overrides)
    if nms and head.output_spec.suppression == "top_k":
        raise InputError(f"--nms does not apply to the one-to-one branch of {weights}, which needs no NMS")
    if nms and not head.output_spec.has_only_boxes:
        raise InputError(f"--nms is for detectors, and {weights} is a model to {head.task}")
    if interface.raw_heads and (nms or not head.output_spec.has_boxes):
        raise InputError(
            f"--raw-heads leaves out the decode of boxes, which {'--nms needs' if nms else 'a classifier lacks'}"
        )
    requested_size = to_size(imgsz or checkpoint.imgsz)
    size = checkpoint.resolve_input_size(imgsz, batch_size)
    shape = (batch_size, *size)
    rounding_note = (
        f"{requested_size[0]}x{requested_size[1]} was rounded up to {size[0]}x{size[1]}, "
        f"a multiple of the stride {head.max_stride}"
    )
    synthetic_images = make_verification_images(size, precision)

    def generate_batches() -> Iterator[VerificationBatch]:
        completed = 0
        for batch in generate_verification_batches(shape, dynamic, head.max_stride, synthetic_images, images):
            progress("Comparing with PyTorch", completed, len(synthetic_images) + len(images))
            yield batch
            completed += len(batch.images) * (batch.shape == shape)

    check_batch_norm_statistics(checkpoint, images)
    progress("Writing the graph", 0, None)
    candidates: Iterable[GraphCandidate] = generate_graph_candidates(
        checkpoint, shape, dynamic, precision, opset, images
    )
    if int8:
        from exporter.export.int8.calibrate import calibrate_checkpoint

        candidates = [
            calibrate_checkpoint(
                checkpoint,
                shape,
                dynamic,
                opset,
                int8,
                Thresholds.from_defaults(nms or head.output_spec.default_thresholds),
                device,
                progress,
            )
        ]
    counts = len(synthetic_images), len(images)
    for candidate in candidates:
        model = candidate.graph.to_model()
        try:
            verification = verify_model(
                model.SerializeToString(), checkpoint, precision, generate_batches(), counts, candidate.simulation
            )
            break
        except MismatchError as error:
            problem = f"{error}. Export without --fp16." if precision == "fp16" else f"{error}."
    else:
        raise CheckError(f"{problem} Nothing was written")
    verification = replace(verification, round_trip_px=head.family.measure_round_trip(candidate.graph, head, size))
    output_spec = describe_outputs(candidate.graph, head, candidate.network_outputs)
    if nms:
        graph = append_nms(candidate.graph, output_spec, nms)
        verify_nms(graph, output_spec, nms, generate_batches())
        model = (prepend_final_rows(graph) if head.family.nms_has_final_rows else graph).to_model()
    elif output_spec.suppression == "top_k" and not interface.raw_heads:
        model = append_verified_top_k(candidate.graph, head, size).to_model()

    manifest = Manifest(
        family=head.family_name,
        task=head.task,
        names=checkpoint.names,
        head=head,
        batch_size=batch_size,
        imgsz=size,
        dynamic=dynamic,
        precision=precision,
        fp32_layers=candidate.fp32_layers,
        fp32_lead=candidate.fp32_lead,
        quantisation=candidate.quantization,
        opset=opset,
        nms=nms,
        preprocessing=checkpoint.preprocessing,
        outputs=output_spec,
        checkpoint=record_origin(checkpoint, weights.name),
        versions=get_library_versions() | {"torch": str(torch.__version__)},
        verification=verification,
        known_answer=record_known_answer(checkpoint.predict(make_probe_input(size))[0], head, size, "pytorch", nms),
    )
    model, manifest = apply_interface(model, manifest, interface)
    notes = list(checkpoint.notes)
    if size != requested_size:
        notes.insert(0, rounding_note)
    return ConversionResult(
        _serialize_with_metadata(model, manifest), manifest, [*notes, *candidate.notes], checkpoint.compute_outputs
    )


def _select_one_to_one_branch(checkpoint: Checkpoint, weights: Path) -> Checkpoint:
    if branch := checkpoint.head.family.select_one_to_one_branch(checkpoint):
        return branch
    raise InputError(
        f"--end2end needs the one-to-one branch of a YOLOv10 or YOLO26 model, and {weights} has none. Use --nms"
    )


def _serialize_with_metadata(model: onnx.ModelProto, manifest: Manifest) -> bytes:
    model.producer_name, model.producer_version = "yolo-export", manifest.versions["yolo-export"]
    for_upstream = {"stride": str(manifest.head.max_stride), "names": repr(dict(enumerate(manifest.names)))}
    for_upstream |= manifest.head.family.make_onnx_metadata(manifest)
    onnx.helper.set_model_props(model, for_upstream | {METADATA_KEY: manifest.to_json()})
    return bytes(model.SerializeToString())
