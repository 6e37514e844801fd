"""The implementation of yolo-parity."""

from collections.abc import Iterable
from pathlib import Path

import torch

from exporter.core.boxes import Size
from exporter.core.nms import VALIDATION, Thresholds
from exporter.core.progress import Progress, ignore_progress
from exporter.core.registry import TASKS
from exporter.data.images import PathLike
from exporter.errors import InputError
from exporter.evaluation.tolerances import load_tolerances
from exporter.fork.checkpoint import open_checkpoint
from exporter.model.device import choose_torch_device
from exporter.parity.engine_under_test import open_engine_model
from exporter.parity.images import load_images
from exporter.parity.model_under_test import ModelUnderTest, open_onnx_model
from exporter.parity.reference import ReferenceModel
from exporter.parity.remote import Deployment, open_deployment
from exporter.parity.remote_gate import DeploymentGate
from exporter.parity.reports.html import to_html
from exporter.parity.reports.machine_readable import to_json, to_junit
from exporter.parity.reports.text import to_markdown
from exporter.parity.verdict import Verdict
from exporter.reports.files import ReportFiles
from exporter.reports.provenance import describe_run, format_thresholds
from exporter.runtime.triton.address import redact_url
from exporter.system.gpu import choose_gpu


def check_parity(
    weights: PathLike,
    model: PathLike,
    *,
    data: PathLike | None = None,
    split: str = "val",
    source: PathLike | Iterable[PathLike] | None = None,
    imgsz: int | Size | None = None,
    conf_thres: float | None = None,
    iou_thres: float | None = None,
    max_det: int | None = None,
    agnostic_nms: bool | None = None,
    tolerances: PathLike | None = None,
    output_dir: PathLike | None = None,
    overwrite: bool = False,
    device: str | None = None,
    cache: bool = True,
    trust_repo: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> Verdict:
    """Compare an ONNX file or an engine with its checkpoint, on a labeled dataset or on unlabeled images.

    A mismatch gives a verdict whose `passed` is False; only unusable input raises. Reports go to `output_dir`.
    Thresholds default to those that the model was exported or deployed with. Earlier reports are deleted first;
    replacing an edited report, or another tool's file of the same name, requires `overwrite`.
    """
    report_files = None if output_dir is None else ReportFiles(Path(output_dir), "parity", overwrite=overwrite)
    checkpoint = open_checkpoint(weights, trust_repo, imgsz)
    gpu = choose_gpu(device)
    model_under_test = open_deployment(model, imgsz) or _open_model_under_test(
        Path(model), imgsz, checkpoint.imgsz, device
    )
    declared_spec = model_under_test.output_spec or checkpoint.head.output_spec
    if declared_spec.suppression == "top_k":
        checkpoint = checkpoint.head.family.select_one_to_one_branch(checkpoint) or checkpoint
    task, model = TASKS[checkpoint.head.task], redact_url(model)
    gate_type = DeploymentGate if isinstance(model_under_test, Deployment) else task.get_gate_type()
    limits = load_tolerances(model_under_test.precision, None if tolerances is None else Path(tolerances))
    images, notes = load_images(data, split, source, checkpoint, model_under_test.size)
    nms = model_under_test.manifest.nms if model_under_test.manifest else None
    thresholds = Thresholds.from_defaults(
        nms or declared_spec.default_thresholds,
        conf_thres=conf_thres,
        iou_thres=iou_thres,
        max_det=max_det,
        agnostic_nms=agnostic_nms,
    )
    task.check_thresholds(thresholds, weights)

    reference = ReferenceModel(checkpoint, thresholds, choose_torch_device(gpu), cache)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        result = gate_type(model_under_test, reference, Path(weights), images, thresholds, limits).run_stages(progress)
    evaluation = result.evaluation
    reference.evict_old_checkpoints()
    if evaluation and evaluation.cache_hit_count:
        notes.append(f"PyTorch's results for {evaluation.cache_hit_count} images came from the cache")
    dataset = f"{data}, split {split}" if data else "Unlabeled" if source else "Synthetic"
    provenance = describe_run([str(weights), str(model)], dataset, images.samples)
    provenance["Versions"] += f", torch {torch.__version__}"
    if declared_spec.has_boxes:
        provenance["Thresholds for detections"] = format_thresholds(thresholds)
        provenance["Thresholds for mAP"] = format_thresholds(VALIDATION)
    verdict = Verdict(
        str(weights),
        str(model),
        model_under_test.runtime,
        model_under_test.precision,
        result.image_count,
        result.stages,
        model_under_test.notes + notes,
        result.failures,
        provenance,
    )
    if report_files:
        texts = {
            "parity.json": to_json(verdict),
            "parity.xml": to_junit(verdict),
            "parity.md": to_markdown(verdict),
            "parity.html": to_html(verdict, evaluation, images, checkpoint),
        }
        report_files.write_reports(texts)
    return verdict


def _open_model_under_test(
    path: Path, imgsz: int | Size | None, training_size: Size, device: str | None
) -> ModelUnderTest:
    if path.suffix.lower() == ".onnx":
        return open_onnx_model(path, imgsz, training_size)
    if path.suffix.lower() in (".engine", ".plan"):
        return open_engine_model(path, imgsz, device)
    raise InputError(f"--model must be an .onnx or .engine file, a Triton URL or an nvinfer config, got {path}")
