"""One input with its expected outputs and detections, with which a program in another language can check itself."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2

from exporter.core.letterbox import Letterbox
from exporter.core.manifest import Manifest
from exporter.core.nms import Thresholds
from exporter.core.registry import TASKS
from exporter.core.synthetic_images import make_synthetic_image
from exporter.data.images import read_image
from exporter.graph.core import Array
from exporter.graph.onnx_file import OnnxFile
from exporter.graph.outputs import INPUT
from exporter.graph.session import Session
from exporter.runtime.postprocessing import Postprocessor
from exporter.serving.bundle_source import Bundle, get_bundle_directory, make_labels_file

_SYNTHETIC_SIZE = (480, 720)
"""Not square, so that it exercises the padding."""


def make_sample_bundle(file: OnnxFile, manifest: Manifest, stem: Path, image_paths: Sequence[Path]) -> Bundle:
    """Use the first of `image_paths` in which the model finds something, or else a synthetic image."""
    session, size = Session(file.model.SerializeToString()), manifest.imgsz
    thresholds = Thresholds.from_defaults(manifest.get_default_thresholds())
    postprocess = Postprocessor(manifest.task, manifest.outputs, file.path, "ONNX Runtime")
    for image in map(read_image, image_paths) if image_paths else [make_synthetic_image(0, _SYNTHETIC_SIZE)]:
        images = [image] * manifest.batch_size
        output = manifest.outputs.read_batch_outputs(
            session({INPUT: manifest.preprocessing.make_tensor(images, size)}), size
        )[0]
        detections = postprocess(output, Letterbox.from_sizes((image.shape[0], image.shape[1]), size), thresholds)
        if len(detections):
            break
    tensor = manifest.preprocessing.make_input(images, size)
    outputs = Session(file.full_model.SerializeToString())({INPUT: tensor})
    contents = {"labels.txt": make_labels_file(manifest.names), "image.png": cv2.imencode(".png", image)[1].tobytes()}

    def store_tensor(name: str, file_name: str, array: Array) -> dict[str, Any]:
        contents[file_name] = array.astype(array.dtype.newbyteorder("<")).tobytes()
        return {"name": name, "file": file_name, "dtype": array.dtype.name, "shape": array.shape}

    description = {
        "input": store_tensor(INPUT, "input.bin", tensor),
        "outputs": [
            store_tensor(value.name, f"output{index}.bin", array)
            for index, (value, array) in enumerate(zip(file.full_model.graph.output, outputs, strict=True))
        ],
        "thresholds": vars(manifest.get_default_thresholds()),
        **TASKS[manifest.task].make_record(detections, manifest.names.__getitem__),
    }
    contents["sample.json"] = (json.dumps(description) + "\n").encode()
    note = f"One image with its input, its outputs on ONNX Runtime, and {len(detections)} detections"
    advice = "" if len(detections) else ". To check postprocessing too, give --source an image with objects"
    return Bundle("Sample", get_bundle_directory(stem, "sample"), contents, [note + advice])
