"""The real checkpoints of weights/families, and the original tools' outputs for them."""

import json

import numpy as np

from exporter.export import export


def export_real(real, name, directory, **options):
    return export(real / f"weights/families/{name}.pt", include=["onnx"], output_dir=directory, **options).onnx


def load_golden_input(real):
    return np.load(real / "golden/forward/input.npy") / np.float32(255)


def load_golden_predictions(real, name, key="predictions"):
    """Return each image's path and stored prediction."""
    predictions = json.loads((real / f"golden/families/{name}.json").read_text())[key]
    assert any(any(prediction.values()) for prediction in predictions.values())
    return [
        (real / ("dota/images" if file_name.endswith(".png") else "coco500/images/val") / file_name, prediction)
        for file_name, prediction in predictions.items()
    ]
