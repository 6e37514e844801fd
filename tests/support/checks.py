import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from exporter.graph.session import Session
from exporter.system.ownership import INDEX_NAME


def run_command(name, *arguments, **options):
    """Run an installed command as a user does. Progress lines depend on timing, and are removed."""
    words = [Path(sys.executable).with_name(name), *map(str, arguments)]
    process = subprocess.run(words, capture_output=True, text=True, timeout=300, **options)
    process.stderr = re.sub(r"(?m)^Progress .*\n", "", process.stderr)
    return process


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, **options)


def run_onnx(path, tensor):
    return Session(Path(path).read_bytes())({"images": tensor})[0]


def assert_same_detections(actual, expected, pixels=0.01, score=1e-4):
    pair_same_detections(actual, expected, pixels, score)


def pair_same_detections(actual, expected, pixels=0.01, score=1e-4):
    """Return the index in `expected` of each detection. Near ties may swap, so the order is not compared."""
    assert len(actual) == len(expected)
    unmatched, indices = set(range(len(expected))), []
    for box, confidence, class_id in actual:
        close = (np.abs(expected.xyxy - box).max(axis=1) <= pixels) & (expected.class_id == class_id)
        matches = unmatched.intersection(np.flatnonzero(close & (np.abs(expected.confidence - confidence) <= score)))
        assert matches, f"nothing matches {box}, {confidence}, class {class_id}"
        indices.append(min(matches))
        unmatched.remove(indices[-1])
    return indices


def read_directory(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name != INDEX_NAME
    }


def assert_contains(actual, stored):
    """Assert that `actual` has every field of `stored`. A later format may add fields, but not drop any."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(actual[key], value)
    else:
        assert actual == stored
