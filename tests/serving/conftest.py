import shutil

import cv2
import onnx
import pytest
from onnx import numpy_helper

from benchmarks.triton_server import IS_SUPPORTED, install_server, start_server
from exporter.demo import WEIGHTS
from exporter.demo.shapes import draw_scene
from exporter.export import export
from exporter.runtime import Detector
from tests.support.serving import edit_config, use_python_backend


@pytest.fixture(scope="session")
def export_directory(tmp_path_factory):
    """Return the directory with the demo model's Triton and DeepStream bundles."""
    return export(WEIGHTS, include=["triton", "deepstream"], output_dir=tmp_path_factory.mktemp("serving")).onnx.parent


@pytest.fixture(scope="session")
def local_detector(export_directory):
    return Detector(export_directory / "demo.onnx", device="cpu")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Write images in several formats, each of a different size. Most need resizing."""
    directory = tmp_path_factory.mktemp("scenes")
    for seed in range(40):
        image = draw_scene(300 + seed)[0]
        image = cv2.resize(image, (130 + 5 * seed, round(image.shape[0] * (130 + 5 * seed) / image.shape[1])))
        cv2.imwrite(str(directory / f"{seed:02}.{('jpg', 'png', 'bmp')[seed % 3]}"), image)
    return sorted(directory.iterdir())


@pytest.fixture(scope="session")
def start_triton(request):
    if not IS_SUPPORTED:
        pytest.skip("the test server needs x86-64 Linux and Python 3.12 or earlier")
    import fcntl

    build_directory = request.config.rootpath / "build"
    build_directory.mkdir(exist_ok=True)
    with (build_directory / "server.lock").open("w") as lock:  # several workers may install the server concurrently
        fcntl.flock(lock, fcntl.LOCK_EX)
        install_server()
    return start_server


@pytest.fixture(scope="session")
def server(start_triton, export_directory, tmp_path_factory):
    """Serve the generated `demo`, the ensemble `chain` with its native backend replaced, and variants of them.

    `demo_in_eights` and `chain_in_eights` wait for full batches. `faulty` expects BGR and has a low `max_pixels`.
    """
    directory = tmp_path_factory.mktemp("repositories")
    python_repository = shutil.copytree(export_directory / "demo-triton" / "python", directory / "python")
    export(shutil.copy(export_directory / "demo.onnx", directory / "chain.onnx"), include=["triton"])
    ensemble_repository = directory / "chain-triton" / "ensemble"
    use_python_backend(ensemble_repository / "chain_network")

    for model in (python_repository / "demo", ensemble_repository / "chain_letterbox"):
        with edit_config(model, f"{model.name}_in_eights") as config:
            config.dynamic_batching.max_queue_delay_microseconds = 60_000_000
    with edit_config(ensemble_repository / "chain", "chain_in_eights") as config:
        config.ensemble_scheduling.step[0].model_name = "chain_letterbox_in_eights"
    with edit_config(python_repository / "demo", "faulty") as config:
        config.parameters["max_pixels"].string_value = "60000"
        config.parameters["conf_thres"].string_value = "0.5"
    model = onnx.load(export_directory / "demo.onnx")
    first_kernel = next(tensor for tensor in model.graph.initializer if tensor.name == model.graph.node[0].input[1])
    first_kernel.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(first_kernel)[:, ::-1].copy(), first_kernel.name)
    )
    onnx.save(model, python_repository / "faulty" / "1" / "model.onnx")
    with start_triton(python_repository, ensemble_repository) as running_server:
        yield running_server
