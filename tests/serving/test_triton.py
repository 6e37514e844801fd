"""The generated files, without a server. Native backends, Compose and Kubernetes are only validated by schema."""

import json
import shutil
import sys
from dataclasses import replace

import kubernetes_validate
import numpy as np
import onnx
import pytest
import yaml
from google.protobuf.json_format import MessageToDict

from exporter.core.manifest import Engine, Profile
from exporter.errors import CheckError, InputError
from exporter.export import EngineOptions, Nms, export
from exporter.graph.core import Graph, get_dims
from exporter.graph.onnx_file import open_onnx
from exporter.runtime import Detector
from exporter.serving.bundle_source import BundleSource, SerializedEngine
from exporter.serving.steps import open_step
from exporter.serving.triton import make_triton_bundle
from tests.support.checkpoints import save_checkpoint, to_upstream
from tests.support.checks import read_directory, run_command
from tests.support.serving import edit_config, read_config, write_bundle


def load_step(model):
    config = MessageToDict(read_config(model), preserving_proto_field_name=True)
    return open_step(config, model / "1", "cpu")


def test_every_model_has_batching_warmup_and_instance_groups(export_directory):
    models = [path.parent for path in export_directory.glob("demo-triton/*/*/config.pbtxt")]
    configs = {(model.parent.name, model.name): read_config(model) for model in models}
    assert configs.pop(("ensemble", "demo")).platform == "ensemble" and len(configs) == 4
    for config in configs.values():
        assert config.max_batch_size == 8 and config.dynamic_batching.default_queue_policy.max_queue_size
        assert [warmup.batch_size for warmup in config.model_warmup] == [1, 8] and config.instance_group[0].count == 2
    network = configs["ensemble", "demo_network"]
    graph = onnx.load(export_directory / "demo-triton/ensemble/demo_network/1" / network.default_model_filename).graph
    assert network.backend == "onnxruntime"
    for declared, value in zip([*network.input, *network.output], [*graph.input, *graph.output], strict=True):
        assert (declared.name, [None, *declared.dims]) == (value.name, get_dims(value))


def test_unexecuted_tensorrt_rtx_plan_is_in_neither_repository(export_directory, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    options = EngineOptions(device="cpu")
    report = export(export_directory / "demo.onnx", include=["engine", "triton"], output_dir=tmp_path, engine=options)
    (bundle,) = report.bundles
    assert report.manifest.engine.builder == "tensorrt-rtx" and "cannot load a TensorRT-RTX plan" in bundle.notes[1]
    assert report.engine.read_bytes() not in read_directory(bundle.directory).values()
    assert read_config(bundle.directory / "ensemble/demo_network").backend == "onnxruntime"


@pytest.mark.parametrize(
    ("builder", "batches", "nms", "backend", "batch", "dims"),
    [
        ("tensorrt", (1, 16), None, "tensorrt", 16, [3, 160, 160]),
        ("tensorrt", (1, 1), None, "tensorrt", 0, [1, 3, 160, 160]),
        ("tensorrt", (4, 4), None, "onnxruntime", 8, [3, 160, 160]),
        ("tensorrt", (1, 16), Nms(), "onnxruntime", 8, [3, 160, 160]),
        ("tensorrt-rtx", (1, 16), None, "onnxruntime", 8, [3, 160, 160]),
    ],
)
def test_executed_engine_selects_backend_and_batch_size(
    export_directory, tmp_path, builder, batches, nms, backend, batch, dims
):
    min_shape, max_shape = ((batch_size, 160, 160) for batch_size in batches)
    engine = Engine(
        "", "", builder, "10.9.0.34", "A GPU", 86, False, False, Profile(min_shape, min_shape, max_shape), True
    )
    manifest = replace(open_onnx(export_directory / "demo.onnx").manifest, engine=engine, nms=nms)
    source = BundleSource(
        tmp_path / "demo", (export_directory / "demo.onnx").read_bytes(), manifest, SerializedEngine(b"plan", b"{}")
    )
    directory = write_bundle(make_triton_bundle(source))
    network = read_config(directory / "ensemble/demo_network")
    assert (network.backend, network.max_batch_size, network.input[0].dims) == (backend, batch, dims)
    assert network.dynamic_batching.default_queue_policy.max_queue_size == 256
    assert (b"plan" in read_directory(directory / "ensemble").values()) == (backend == "tensorrt")
    assert read_config(directory / "ensemble/demo").max_batch_size == max(1, batch)
    assert (directory / "python/demo/1/model.engine").read_bytes() == b"plan"
    assert (directory / "python/demo/1/model.onnx").read_bytes() == source.model


@pytest.mark.parametrize(
    ("compatible", "executed", "nms", "allowed"),
    [(True, True, None, True), (True, False, None, True), (True, True, Nms(), False), (False, True, None, False)],
)
def test_version_compatible_flag_is_set_only_when_required(
    export_directory, tmp_path, compatible, executed, nms, allowed
):
    engine = Engine("", "", "tensorrt", "10.9.0.34", "A GPU", 86, False, False, Profile(*[(1, 160, 160)] * 3), executed)
    engine = replace(engine, version_compatible=compatible)
    manifest = replace(open_onnx(export_directory / "demo.onnx").manifest, engine=engine, nms=nms)
    source = BundleSource(
        tmp_path / "demo", (export_directory / "demo.onnx").read_bytes(), manifest, SerializedEngine(b"plan", b"{}")
    )
    assert (b"tensorrt,version-compatible=true" in make_triton_bundle(source).contents["Dockerfile"]) == allowed


def test_special_characters_and_export_settings_are_preserved(model, sample_images, images, tmp_path):
    names = ['café, "noir"\\', "a\n}b;c", "../x"]
    weights = save_checkpoint(tmp_path / 'my "$best" é: v2.pt', to_upstream(model, names))
    nms = Nms(conf_thres=0.05, max_det=40)
    report = export(weights, include=["triton"], nms=nms, fp16=True, dynamic=True, imgsz=(96, 160))
    directory = report.bundles[0].directory
    (response,) = load_step(directory / "python/my_best_v2")(
        [{"image": np.array([[(images / "0.png").read_bytes()]], object)}]
    )
    expected = Detector(report.onnx, device="cpu")(sample_images[0])
    assert len(expected) == 40 and np.allclose(response["det_boxes"][0], expected.xyxy, atol=0.01)
    assert [label.decode() for label in response["det_labels"][0]] == [
        names[class_id] for class_id in expected.class_id
    ]
    assert (directory / "labels.txt").read_text() == 'café, "noir"\\\na }b,c\n../x\n'
    assert yaml.safe_load((directory / "compose.yaml").read_text())["name"] == "yolo-my-best-v2"


def test_nan_output_fails_only_its_own_request(export_directory):
    rows = np.zeros((2, 1, 1575, 8), np.float32)
    rows[0, 0, 7, 4] = np.nan
    step = load_step(export_directory / "demo-triton/ensemble/demo_nms")
    error, response = step([{"output0": batch, "image_size": np.array([[90, 160]], np.int32)} for batch in rows])
    assert isinstance(error, CheckError) and response["num_dets"].tolist() == [[0]]


def test_inference_error_fails_only_its_own_request(export_directory, scenes, local_detector, monkeypatch):
    def fail_on_wide_images(self, images):
        if any(image.shape[1] > 300 for image in images):
            raise CheckError("NaN")
        return stream(self, images)

    stream = Detector.stream
    monkeypatch.setattr(Detector, "stream", fail_on_wide_images)
    requests = [{"image": np.array([[scenes[index].read_bytes()]], object)} for index in (0, 39, 1)]
    first, error, last = load_step(export_directory / "demo-triton/python/demo")(requests)
    assert isinstance(error, CheckError)
    assert [response["num_dets"].item() for response in (first, last)] == [
        len(local_detector(path)) for path in scenes[:2]
    ]


def test_empty_request_does_not_fail_batch(export_directory, scenes):
    requests = [{"image": np.array(texts, object).reshape(-1, 1)} for texts in ([], [scenes[0].read_bytes()])]
    error, response = load_step(export_directory / "demo-triton/python/demo")(requests)
    assert isinstance(error, InputError) and response["num_dets"].item()


def test_mismatched_model_or_invalid_parameter_is_rejected(export_directory, tmp_path):
    model = shutil.copytree(export_directory / "demo-triton/python/demo", tmp_path / "demo")
    manifest = json.loads(read_config(model).parameters["manifest"].string_value)
    with edit_config(model) as config:
        config.parameters["manifest"].string_value = json.dumps(manifest | {"names": ["a", "b", "c"]})
    with pytest.raises(InputError, match="other class names"):
        load_step(model)
    with edit_config(model) as config:
        config.parameters["conf_thres"].string_value = "high"
    with pytest.raises(InputError, match="conf_thres"):
        load_step(model)


def test_missing_tritonclient_or_third_party_onnx_writes_nothing(export_directory, weights, tmp_path, monkeypatch):
    (tmp_path / "bare.onnx").write_bytes(Graph.from_model(onnx.load(export_directory / "demo.onnx")).serialize_model())
    with pytest.raises(InputError, match="export the checkpoint"):
        export(tmp_path / "bare.onnx", include=["triton"])
    monkeypatch.setitem(sys.modules, "tritonclient", None)
    with pytest.raises(InputError, match="pip install 'tritonclient"):
        export(weights, include=["triton"], output_dir=tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "bare.onnx"]


def test_deployment_files_match_schemas_and_expose_no_public_port(export_directory):
    directory = export_directory / "demo-triton"
    result = run_command("check-jsonschema", "--builtin-schema", "vendor.compose-spec", directory / "compose.yaml")
    assert result.returncode == 0, result.stdout
    ports = yaml.safe_load((directory / "compose.yaml").read_text())["services"]["triton"]["ports"]
    assert [port.partition(":")[0] for port in ports] == ["127.0.0.1"] * 3
    _, service, _ = resources = list(yaml.safe_load_all((directory / "kubernetes.yaml").read_text()))
    for resource in resources:
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    assert service["spec"]["type"] == "ClusterIP"
