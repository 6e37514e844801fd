"""What the GPU pipeline is measured against. Each gives every image's detections on the host, as rows of six."""

import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import batched_nms, box_convert

from benchmarks.processes import make_offline_environment
from exporter.core.boxes import Floats, Image, Size
from exporter.core.letterbox import Letterbox, to_tensor
from exporter.core.nms import Thresholds

Baseline = Callable[[Sequence[Image]], list[Floats]]
THRESHOLDS = Thresholds()


def run_torchvision_nms(batch: torch.Tensor) -> list[Floats]:
    detections = []
    for rows in batch:
        rows = rows[rows[:, 4] > THRESHOLDS.conf_thres]
        confidence, class_id = (rows[:, 5:] * rows[:, 4:5]).max(dim=1)
        table = torch.column_stack([box_convert(rows[:, :4], "cxcywh", "xyxy"), confidence, class_id])
        table = table[confidence > THRESHOLDS.conf_thres]
        selected_indices = batched_nms(table[:, :4], table[:, 4], table[:, 5], THRESHOLDS.iou_thres)
        detections.append(table[selected_indices[: THRESHOLDS.max_det]].cpu().numpy())
    return detections


def make_host_baseline(tensor: torch.Tensor, network: Callable[[], None], rows: torch.Tensor) -> Baseline:
    """Letterbox on the CPU into `tensor`, a network that fills `rows`, and torchvision's NMS."""
    size = tensor.shape[2], tensor.shape[3]

    def detect_objects(images: Sequence[Image]) -> list[Floats]:
        tensor.copy_(torch.from_numpy(to_tensor(images, size)))
        network()
        detections = run_torchvision_nms(rows)
        for table, image in zip(detections, images, strict=True):
            table[:, :4] = Letterbox.from_sizes((image.shape[0], image.shape[1]), size).to_source(table[:, :4])
        return detections

    return detect_objects


def make_upstream_baseline(checkout: Path, weights: Path, size: Size, device: torch.device, fp16: bool) -> Baseline:
    """Call upstream's functions in the order of its detect.py, on a square input."""
    os.environ.update(make_offline_environment(Path(tempfile.gettempdir())))
    sys.path.insert(0, str(checkout))
    common, general, loaders = map(importlib.import_module, ("models.common", "utils.general", "utils.dataloaders"))
    model = common.DetectMultiBackend(str(weights), device=device, fp16=fp16)

    @torch.inference_mode()
    def detect_objects(images: Sequence[Image]) -> list[Floats]:
        padded = np.stack([loaders.letterbox(image, size, auto=False)[0] for image in images])
        tensor = torch.from_numpy(np.ascontiguousarray(padded.transpose(0, 3, 1, 2)[:, ::-1])).to(device)
        tensor = (tensor.half() if fp16 else tensor.float()) / 255
        detections = general.non_max_suppression(
            model(tensor), THRESHOLDS.conf_thres, THRESHOLDS.iou_thres, max_det=THRESHOLDS.max_det
        )
        for table, image in zip(detections, images, strict=True):
            table[:, :4] = general.scale_boxes(size, table[:, :4], image.shape)
        return [table.cpu().numpy() for table in detections]

    return detect_objects
