"""Every task on the real Triton server, as a Detector and as an ensemble."""

import pytest

from exporter.errors import InputError
from exporter.export import export
from exporter.parity.job import check_parity
from exporter.runtime import Detector
from tests.support.anchor_free_tasks import assert_same_predictions
from tests.support.checkpoints import make_random_classifier, save_checkpoint, to_upstream
from tests.support.serving import edit_config, use_python_backend

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("form", ["python", "ensemble"])
@pytest.mark.parametrize("head", ["Segment", "Pose", "OBB26", "Classify"])
def test_served_model_gives_the_local_predictions(start_triton, task_weights, scenes, head, form, tmp_path):
    weights = task_weights(head)
    if (head, form) == ("Classify", "ensemble"):  # YOLOv5's, which also normalizes its input
        weights = save_checkpoint(tmp_path / "v5.pt", to_upstream(make_random_classifier()))
    report = export(weights, include=["triton"], end2end=head.endswith("26"), output=tmp_path / "task.onnx")
    repository = report.bundles[0].directory / form
    if form == "ensemble":
        use_python_backend(repository / "task_network")
    for model_directory in repository.iterdir():
        with edit_config(model_directory) as config:
            for group in config.instance_group:
                group.count = 1
    with start_triton(repository) as server:
        local_detector = Detector(report.onnx, device="cpu")
        for protocol, image in zip(("grpc", "http"), scenes, strict=False):
            assert_same_predictions(Detector(server.get_url(protocol, "task"))(image), local_detector(image))
        url = server.get_url("grpc", "task")
        if head == "Classify":
            with pytest.raises(InputError, match="Gate its ONNX file"):
                check_parity(weights, url, source=scenes[:3])
            return
        assert not len(Detector(url, conf_thres=1)(scenes[0]))
        verdict = check_parity(weights, url, source=scenes[:3])
        assert verdict.passed and "; their " in verdict["Detections"].summary
