"""A small detector that ships with the package, and its synthetic training data."""

from pathlib import Path

WEIGHTS = Path(__file__).with_name("demo.pt")


def get_exported_demo(precision: str) -> Path:
    """Return the packaged export of `WEIGHTS` in "fp16" or "int8", for a machine without PyTorch."""
    return WEIGHTS.with_name(f"demo-{precision}.onnx")
