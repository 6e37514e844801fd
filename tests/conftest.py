import gc
import os
from functools import cache
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from hypothesis import settings

from exporter.core.synthetic_images import make_synthetic_image
from exporter.demo import WEIGHTS
from exporter.demo.dataset import write_dataset
from exporter.export import export
from exporter.runtime import Detector, run
from tests.support.anchor_free import make_random_detector, save_package_checkpoint, to_package_tree
from tests.support.anchor_free_tasks import save_task_checkpoint
from tests.support.checkpoints import make_random_model, save_checkpoint, to_upstream

pytest_plugins = ["tests.support.machines"]
os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """The workers fill the cores. They, and the commands that they start, inherit these."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "ORT_INTRA_OP_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that PyTorch and the rest have imported


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(scope="session")
def real():
    """Real checkpoints, images and upstream's outputs. docs/development.md has the layout."""
    if not os.environ.get("YOLO_EXPORT_REAL"):
        pytest.skip("YOLO_EXPORT_REAL is not set")
    return Path(os.environ["YOLO_EXPORT_REAL"])


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path_factory.getbasetemp() / "matplotlib"))  # lists the fonts once
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(autouse=True)
def _restore_process_settings():
    """Commands set variables and backends set threads. No test may depend on which ran before it."""
    threads = torch.get_num_threads()
    with mock.patch.dict(os.environ):
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def model():
    return make_random_model()


@pytest.fixture(scope="session")
def weights(model, tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("weights") / "tiny.pt", to_upstream(model))


@pytest.fixture(scope="session")
def onnx_file(weights, tmp_path_factory):
    return export(weights, include=["onnx"], output_dir=tmp_path_factory.mktemp("onnx")).onnx


@pytest.fixture(scope="session")
def sample_images():
    sizes = [(96, 128), (128, 128), (200, 70), (50, 301), (128, 97), (333, 500), (64, 64), (17, 23), (127, 129)]
    return [make_synthetic_image(10 + index, size) for index, size in enumerate(sizes)]


@pytest.fixture
def images(sample_images, tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for index, image in enumerate(sample_images):
        cv2.imwrite(str(directory / f"{index}.png"), image)
    return directory


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The data.yaml of scenes that the demo model has not seen."""
    return write_dataset(tmp_path_factory.mktemp("shapes"), train=range(21), val=range(100, 124))


@pytest.fixture(scope="session")
def demo_onnx(tmp_path_factory):
    return export(WEIGHTS, include=["onnx"], output_dir=tmp_path_factory.mktemp("demo")).onnx


@pytest.fixture(scope="session")
def anchor_free_weights(tmp_path_factory):
    """Returns the checkpoint of one of `GENERATIONS`."""
    directory = tmp_path_factory.mktemp("anchor_free")
    return cache(
        lambda generation="v8": save_package_checkpoint(
            directory / f"{generation}.pt", to_package_tree(make_random_detector(generation))
        )
    )


@pytest.fixture(scope="session")
def export_anchor_free(anchor_free_weights, tmp_path_factory):
    """Returns the report of an ONNX export of one of `GENERATIONS`, made once for each set of options."""
    return cache_exports(anchor_free_weights, tmp_path_factory)


@pytest.fixture(scope="session")
def task_weights(tmp_path_factory):
    """Returns the checkpoint of one of `HEADS`."""
    directory = tmp_path_factory.mktemp("tasks")
    return cache(lambda head: save_task_checkpoint(directory / f"{head}.pt", head))


@pytest.fixture(scope="session")
def export_task(task_weights, tmp_path_factory):
    """Like `export_anchor_free`, for one of `HEADS`."""
    return cache_exports(task_weights, tmp_path_factory)


def cache_exports(get_weights, tmp_path_factory):
    return cache(
        lambda *key, **options: export(
            get_weights(*key), include=["onnx"], output_dir=tmp_path_factory.mktemp("onnx"), **options
        )
    )


@pytest.fixture
def make_task_dataset(export_task, images, tmp_path):
    """Returns a dataset that one of the heads labelled."""

    def write_task_dataset(head):
        run(Detector(export_task(head).onnx, max_det=4), images, save_images=False, save_txt=True, output_dir=tmp_path)
        for path in (tmp_path / "labels").iterdir():
            rows = [np.array(line.split(), float) for line in path.read_text().splitlines()]
            for row in rows:
                row[1:] = row[1:].clip(0, 1)
                if head == "Pose":
                    row[7::3] = 2
            path.write_text("".join(" ".join(f"{value:g}" for value in row) + "\n" for row in rows if len(row) > 5))
        (tmp_path / "data.yaml").write_text("val: images\nnames: [cat, dog, bird]")
        return tmp_path / "data.yaml"

    return write_task_dataset
