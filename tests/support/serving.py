"""Read and modify a generated Triton repository."""

import hashlib
import shutil
from contextlib import contextmanager
from dataclasses import replace

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from exporter.core.manifest import Engine, Profile
from exporter.graph.onnx_file import open_onnx
from exporter.serving.bundle_source import BundleSource, SerializedEngine
from exporter.serving.triton import make_triton_bundle

_NETWORK_MODEL_PY = """
import numpy as np, onnxruntime, triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        path = args["model_repository"] + "/1/model.onnx"
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        names = [output.name for output in self.session.get_outputs()]
        starts = np.cumsum([len(tensor) for tensor in inputs])[:-1]
        outputs = [np.split(output, starts) for output in self.session.run(names, {"images": np.concatenate(inputs)})]
        return [triton.InferenceResponse(list(map(triton.Tensor, names, parts))) for parts in zip(*outputs)]
"""


def write_bundle(bundle):
    for name, data in bundle.contents.items():
        (bundle.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (bundle.directory / name).write_bytes(data)
    return bundle.directory


def write_engine_bundle(onnx_path, output_directory, plan=b"plan", **engine_fields):
    """Write the bundle of an export that built and ran `plan` on a GPU, and return its directory."""
    manifest = open_onnx(onnx_path).manifest
    shape = (1, *manifest.imgsz)
    profile = Profile(shape, shape, (4, *manifest.imgsz) if manifest.dynamic else shape)
    engine = Engine(
        hashlib.sha256(plan).hexdigest(), "", "tensorrt", "11.4.0.106", "A GPU", 86, False, False, profile, True
    )
    manifest = replace(manifest, engine=replace(engine, **engine_fields))
    serialized_engine = SerializedEngine(plan, manifest.to_json().encode())
    return write_bundle(
        make_triton_bundle(BundleSource(output_directory / "demo", onnx_path.read_bytes(), manifest, serialized_engine))
    )


def write_executable(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script)
    path.chmod(0o755)


def read_config(model_directory):
    return text_format.Parse((model_directory / "config.pbtxt").read_text(), ModelConfig())


@contextmanager
def edit_config(model_directory, copy_as=None):
    """Yield a model's config and save it on exit. With `copy_as`, edit a copy of that name with one instance."""
    config = read_config(model_directory)
    if copy_as:
        model_directory, config.name = shutil.copytree(model_directory, model_directory.with_name(copy_as)), copy_as
        for group in config.instance_group:
            group.count = 1
    yield config
    (model_directory / "config.pbtxt").write_text(text_format.MessageToString(config))


def use_python_backend(model_directory):
    """Replace the native backend, which the test server lacks, with ONNX Runtime in the Python backend."""
    with edit_config(model_directory) as config:
        config.backend, config.default_model_filename, config.instance_group[0].count = "python", "", 1
        config.instance_group[0].kind = config.instance_group[0].KIND_CPU
    (model_directory / "1" / "model.py").write_text(_NETWORK_MODEL_PY)
