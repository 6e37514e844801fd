"""A TensorRT engine as the network stage. These calls are the same in TensorRT 10, 11 and TensorRT-RTX."""

from typing import Any

from exporter.core.boxes import Shape, Size, format_shape
from exporter.core.built_in_nms import OUTPUTS
from exporter.core.letterbox import round_size, to_size
from exporter.core.manifest import Profile
from exporter.core.model_contract import ModelContract
from exporter.core.registry import FAMILIES
from exporter.errors import InputError
from exporter.runtime.gpu.cuda import CudaError, Device, Memory, Stream, StreamOperation
from exporter.runtime.gpu.engine_file import EngineFile
from exporter.runtime.gpu.network import Tensor
from exporter.runtime.gpu.rtx_runtime import RtxRuntimeConfig
from exporter.system.cuda_packages import get_reinstall_command
from exporter.system.tensorrt_library import load_library

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "INT32": "int32"}
_DEFAULT_STRIDE = 32


class EngineNetwork:
    def __init__(self, file: EngineFile, device: Device, imgsz: int | Size | None, batch: int | None) -> None:
        try:
            self.library = load_library(file.package)
        except (ImportError, OSError) as error:
            raise InputError(
                f"{file.path} runs only in {file.label}, which cannot be imported ({error}). Install it with "
                f"{get_reinstall_command(file.package, device.gpu)}, or run {file.onnx_path} instead"
            ) from error
        self.description = f"{file.label} {self.library.trt.__version__}"
        file.check_version(self.library.trt.__version__)
        self.file, manifest = file, file.manifest
        self.is_rtx = file.package == "tensorrt-rtx"
        self.nms, self.names = manifest.nms if manifest else None, file.names
        self.rtx_config: RtxRuntimeConfig | None = None  # assigned before the engine, so that it is destroyed first
        with device.activate_context(), device.lock:
            self.engine = self._deserialize_engine(device)
            if self.is_rtx:
                self.rtx_config = RtxRuntimeConfig(self.library, self.engine, file.plan, device.gpu)
        inputs, self.outputs = self._find_tensor_names()
        self.input = inputs[0]
        contract = ModelContract.from_manifest(manifest) if manifest else self._infer_contract(inputs)
        self.family, self.task = FAMILIES[contract.family], contract.task
        self.input_spec, self.output_spec = contract.input_spec, contract.output_spec
        if manifest and manifest.ends_in_top_k:
            self.output_spec = manifest.outputs.to_final_rows()
        self.num_classes = len(self.names) or None
        if (
            not self.names
            and (column_count := self.engine.get_tensor_shape(self.outputs[0])[self.output_spec.column_axis]) > 0
        ):
            self.num_classes = self.output_spec.count_classes(column_count) or None
        profile = self._read_profile()
        stride = manifest.head.max_stride if manifest else _DEFAULT_STRIDE
        self.size = profile.opt[1:] if imgsz is None or to_size(imgsz) == profile.opt[1:] else round_size(imgsz, stride)
        self.batch, self.min_batch = batch or profile.opt[0], profile.min[0]
        requested_shape = (self.batch, *self.size)
        if not all(
            low <= length <= high for low, length, high in zip(profile.min, requested_shape, profile.max, strict=True)
        ):
            shapes = profile.format_range()
            raise InputError(
                f"{file.path} takes {shapes}, not {format_shape(requested_shape)}. Leave --imgsz and --batch-size out, "
                "or export again with that shape"
            )

    def create_execution(self, stream: Stream) -> "_Execution":
        arguments = [self.rtx_config.config] if self.rtx_config else []
        return _Execution(self, self.check_result(self.engine.create_execution_context(*arguments), "set up"), stream)

    def get_layer_information(self) -> str:
        """Return the engine inspector's JSON description of the layers."""
        return str(
            self.engine.create_engine_inspector().get_engine_information(self.library.trt.LayerInformationFormat.JSON)
        )

    def get_tensor_dtype(self, tensor: str) -> str:
        return _DTYPES.get(self.engine.get_tensor_dtype(tensor).name, "")

    def check_result(self, result: Any, action: str) -> Any:
        if result is None or result is False:
            raise CudaError(f"{self.description} could not {action} {self.file.path}: {self.library.pop_errors()}")
        return result

    def _deserialize_engine(self, device: Device) -> Any:
        record = self.file.record
        self._runtime = self.library.trt.Runtime(self.library.logger)
        # Such a plan carries the runtime that it was built for. No other is allowed to bring code for the CPU.
        if record and record.version_compatible:
            self._runtime.engine_host_code_allowed = True
        engine = self._runtime.deserialize_cuda_engine(self.file.plan)
        if engine is None:
            origin = (
                f"was built with {self.file.label} {record.builder_version} for {record.describe_target()}"
                if record
                else "has no manifest to say what it was built for"
            )
            runtime = f"{self.description} on {device.gpu.name} (SM {device.gpu.sm})"
            raise self.file.make_rebuild_error(f"{origin}, and {runtime} cannot load it ({self.library.pop_errors()})")
        return engine

    def _find_tensor_names(self) -> tuple[list[str], list[str]]:
        """Return the inputs, and the outputs with those that are read first."""
        engine, trt = self.engine, self.library.trt
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        outputs = sorted(set(names) - set(inputs), key=lambda name: (len(engine.get_tensor_shape(name)), name))
        return inputs, list(dict.fromkeys([*OUTPUTS, *outputs])) if self.nms else outputs

    def _infer_contract(self, inputs: list[str]) -> ModelContract:
        """Describe an engine that has no manifest."""
        engine, linear = self.engine, self.library.trt.TensorFormat.LINEAR
        shapes = {name: tuple(engine.get_tensor_shape(name)) for name in (*inputs, *self.outputs)}
        takes_images = len(inputs) == 1 and len(shapes[self.input]) == 4 and shapes[self.input][1] == 3
        if takes_images and all(
            self.get_tensor_dtype(name) in ("float32", "float16") and engine.get_tensor_format(name) == linear
            for name in shapes
        ):
            output_shapes = [[length if length > 0 else None for length in shapes[name]] for name in self.outputs]
            for family in FAMILIES:
                try:
                    contract = family.infer_engine_contract(output_shapes, self.file.header)
                except InputError as error:
                    raise InputError(f"{self.file.path}: {error}") from None
                if contract:
                    return contract
        tensors = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise InputError(
            f"{self.file.path} has {tensors}, not a detector's floating-point [batch, 3, height, width] and "
            f"[batch, rows, 5 + classes] or [batch, 4 + classes, rows]. Any other kind needs "
            f"{self.file.path}.json beside it"
        )

    def _read_profile(self) -> Profile:
        declared_shape = tuple(self.engine.get_tensor_shape(self.input))
        shapes = (
            [declared_shape] * 3 if min(declared_shape) > 0 else self.engine.get_tensor_profile_shape(self.input, 0)
        )
        return Profile(*((shape[0], shape[2], shape[3]) for shape in shapes))


class _Execution:
    def __init__(self, network: EngineNetwork, context: Any, stream: Stream) -> None:
        self._context = context  # first, so that it is destroyed before the settings that the network holds for it
        self._network, self._stream = network, stream
        self._shape: Shape = (0, 0, 0)
        if network.is_rtx:
            self._activations, size = Memory(stream.device), network.engine.device_memory_size_v2
            context.set_device_memory(self._activations.reserve_bytes(size), size)
        self._memory = {name: Memory(stream.device) for name in (network.input, *network.outputs)}

    def bind_shape(self, shape: Shape) -> tuple[Tensor, list[Tensor]]:
        network, context, self._shape = self._network, self._context, shape
        network.check_result(
            context.set_input_shape(network.input, (shape[0], 3, *shape[1:])), "set the input shape of"
        )
        tensors = []
        for name, memory in self._memory.items():
            dims, dtype = tuple(context.get_tensor_shape(name)), network.get_tensor_dtype(name)
            if min(dims) < 1:
                raise InputError(f"{network.file.path}: the shape of {name} depends on the image: {list(dims)}")
            tensors.append(Tensor(memory.reserve_bytes(Tensor(0, dims, dtype).nbytes), dims, dtype))
            network.check_result(context.set_tensor_address(name, memory.address), "give memory to")
        return tensors[0], tensors[1 : 1 + len(OUTPUTS if network.nms else network.output_spec.names)]

    def enqueue_inference(self) -> None:
        self._network.check_result(self._context.execute_async_v3(self._stream.handle), "run")
        if self._network.rtx_config:
            self._network.rtx_config.save_cache(self._shape)

    def capture_graph(self, operation: StreamOperation) -> StreamOperation | None:
        network = self._network
        if network.nms and not (network.file.record and network.file.record.nms_plugin):
            return None  # TensorRT's NMS layer tells the CPU how many boxes it kept, in mid-run
        if network.is_rtx and not self._context.is_stream_capturable(self._stream.handle):
            raise CudaError(f"{network.description} cannot capture {network.file.path}")
        return self._stream.capture_graph(operation)
