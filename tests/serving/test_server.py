"""The generated repositories on a real tritonserver, called with tritonclient."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import tritonclient.grpc as triton
import yaml
from tritonclient.utils import InferenceServerException

from benchmarks.triton_server import HOST
from exporter.core.built_in_nms import OUTPUTS, unpack_nms_outputs
from exporter.core.nms import Thresholds
from exporter.export import export
from exporter.runtime import Detector
from tests.support.checks import assert_same_detections
from tests.support.serving import use_python_backend

FORMS = ["demo", "chain"]


def send_request(server, model, *images, thresholds=None):
    inputs = []
    for name, values in (("image", images), ("thresholds", thresholds)):
        if values:
            inputs.append(triton.InferInput(name, [len(values), 1], "BYTES"))
            inputs[-1].set_data_from_numpy(np.array(values, object)[:, None])
    with triton.InferenceServerClient(f"{HOST}:{server.ports['grpc']}") as client:
        try:
            return client.infer(model, inputs, client_timeout=60)
        except InferenceServerException as error:
            return error


def unpack_detections(response):
    return unpack_nms_outputs(*map(response.as_numpy, OUTPUTS))


def get_statistics(server, model):
    return json.loads(server.get_response(f"/v2/models/{model}/stats")[1])["model_stats"][0]


@pytest.mark.parametrize("model", FORMS)
def test_multi_image_request_returns_boxes_labels_and_sizes(server, model, local_detector, scenes):
    blank = cv2.imencode(".png", np.full((30, 50, 3), 90, np.uint8))[1].tobytes()
    response = send_request(server, model, scenes[0].read_bytes(), blank, scenes[31].read_bytes())
    first, empty, last = unpack_detections(response)
    assert_same_detections(first, local_detector(scenes[0]))
    assert_same_detections(last, local_detector(scenes[31]))
    assert len(first) and len(last) and not len(empty)
    assert response.as_numpy("det_labels")[2, : len(last)].tolist() == [
        local_detector.name(n).encode() for n in last.class_id
    ]
    assert response.as_numpy("image_size").tolist()[1:] == [[30, 50], list(cv2.imread(str(scenes[31])).shape[:2])]
    assert send_request(server, model, blank).as_numpy("det_boxes").shape == (1, 0, 4)


@pytest.mark.parametrize("model", FORMS)
def test_thresholds_apply_per_image(server, model, local_detector, scenes):
    overrides = [{}, {"max_det": 1}, {"conf_thres": 0.001, "iou_thres": 0.9}, {"classes": (1,)}]
    values = [json.dumps(override).encode() for override in overrides]
    results = unpack_detections(send_request(server, model, *[scenes[6].read_bytes()] * 4, thresholds=values))
    for actual, override in zip(results, overrides, strict=True):
        assert_same_detections(actual, local_detector.copy_with_thresholds(Thresholds(**override))(scenes[6]))
    assert len({len(result) for result in results}) >= 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"0.5", "not valid"),
        (b'{"\xff": 1}', "not valid"),
        (b'{"conf": 0.5}', "unknown threshold 'conf'"),
        (b'{"conf_thres": 25}', "between 0 and 1"),
        (b'{"classes": [3]}', "outside 0 to 2"),
    ],
)
@pytest.mark.parametrize("model", FORMS)
def test_invalid_thresholds_are_rejected(server, model, scenes, text, message):
    error = send_request(server, model, scenes[0].read_bytes(), thresholds=[text])
    assert error.status() == "StatusCode.INVALID_ARGUMENT" and message in error.message()


@pytest.fixture(scope="module")
def bad_images(scenes):
    return {
        1: (scenes[1].read_bytes()[:200], "it is damaged"),
        2: (b"", "it is damaged"),
        4: (cv2.imencode(".png", np.zeros((8001, 8000), np.uint8))[1].tobytes(), "larger than max_pixels, 64,000,000"),
        6: (scenes[0].read_bytes() + bytes(48 * 2**20), "max_bytes is 50,331,648"),
    }


@pytest.mark.parametrize(("model", "first_step"), [("demo", "demo"), ("chain", "chain_letterbox")])
def test_damaged_and_oversized_images_fail_only_their_own_requests(
    server, model, first_step, local_detector, scenes, bad_images
):
    images = [bad_images[index][0] if index in bad_images else scenes[index].read_bytes() for index in range(8)]
    before = get_statistics(server, f"{first_step}_in_eights")["execution_count"]
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda image: send_request(server, f"{model}_in_eights", image), images))
    for index, response in enumerate(responses):
        if index in bad_images:
            assert response.status() == "StatusCode.INVALID_ARGUMENT" and bad_images[index][1] in response.message()
        else:
            assert_same_detections(unpack_detections(response)[0], local_detector(scenes[index]))
    assert get_statistics(server, f"{first_step}_in_eights")["execution_count"] == before + 1


def test_triton_exports_autoscaler_metric(server, export_directory, scenes):
    directory = export_directory / "demo-triton"
    (rule,) = yaml.safe_load((directory / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    *_, autoscaler = yaml.safe_load_all((directory / "kubernetes.yaml").read_text())
    assert autoscaler["spec"]["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]
    send_request(server, "demo", scenes[0].read_bytes())
    series = rule["seriesQuery"].partition("{")[0]
    assert (
        float(re.search(rf'^{series}{{model="demo".*}} (.+)', server.get_response("/metrics", "metrics")[1], re.M)[1])
        > 0
    )


def test_incompatible_numpy_stops_server(start_triton, export_directory):
    with (
        pytest.raises(RuntimeError, match="pip install 'numpy<2'"),
        start_triton(export_directory / "demo-triton/python", use_numpy_1=False),
    ):
        pass


@pytest.mark.slow
def test_anchor_free_models_give_the_local_detections(start_triton, anchor_free_weights, scenes, tmp_path):
    """Serve a model with NMS and a one-to-one model, each as a Detector and as an ensemble."""
    paths, repositories = {}, []
    for end2end in (False, True):
        for form in ("python", "ensemble"):
            name = f"{form}_{int(end2end)}"
            report = export(
                anchor_free_weights("26"), include=["triton"], end2end=end2end, output=tmp_path / f"{name}.onnx"
            )
            paths[name] = report.onnx
            repositories.append(report.bundles[0].directory / form)
            if form == "ensemble":
                use_python_backend(repositories[-1] / f"{name}_network")
    with start_triton(*repositories) as running_server:
        for name, path in paths.items():
            (actual,) = unpack_detections(send_request(running_server, name, scenes[1].read_bytes()))
            assert len(actual)
            assert_same_detections(actual, Detector(path, device="cpu")(scenes[1]))
