"""The first execution of a new engine. It runs in a child process, and sends every batch slot's result back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from exporter.core.boxes import Floats, Image, Size, format_shape
from exporter.core.detections import Detections
from exporter.core.manifest import Profile
from exporter.core.nms import Thresholds
from exporter.core.synthetic_images import make_synthetic_image
from exporter.data.images import read_image
from exporter.engine.layers import parse_layer_precisions
from exporter.evaluation.known_answer import get_selection_thresholds
from exporter.runtime.gpu.engine_file import EngineFile
from exporter.system.gpu import Gpu


@dataclass(frozen=True, eq=False)
class SlotResult:
    label: str
    tensor: Floats
    """The engine's input, without the batch axis."""
    outputs: list[Floats] | Detections
    """Detections if the engine ends in NMS or a top-k selection."""


def run_trials(
    send: Callable[[SlotResult], None], file: EngineFile, gpu: Gpu, images: Sequence[Path]
) -> dict[str, tuple[str, ...]]:
    """Run the profile's three shapes, then `images`. Return the engine's layer names by precision."""
    from exporter.runtime.gpu.cuda import open_device
    from exporter.runtime.gpu.engine_network import EngineNetwork
    from exporter.runtime.gpu.engine_runner import EngineRunner
    from exporter.runtime.gpu.pipeline import GpuPipeline, fit_letterboxes
    from exporter.runtime.gpu.startup_check import verify_pipeline

    manifest, record = file.manifest, file.record
    assert manifest and record
    device = open_device(gpu)
    network = EngineNetwork(file, device, None, None)
    batches = _make_batches(record.profile, images)
    if network.output_spec.has_boxes:
        pipeline = GpuPipeline("the engine", device, network)
        thresholds = get_selection_thresholds(manifest.nms, manifest.outputs)
        with pipeline.acquire_stream_context() as context:
            for labels, frames, size in batches:
                results = context.detect_frames(frames, fit_letterboxes(frames, size), thresholds or Thresholds())
                for slot, (label, result) in enumerate(zip(labels, results, strict=True)):
                    detections = pipeline.get_boxes(result, thresholds or Thresholds())
                    outputs = detections if thresholds else context.read_last_outputs(slot)
                    send(SlotResult(label, context.read_last_input(slot), outputs))
        verify_pipeline(pipeline, manifest)
    else:
        engine = EngineRunner(network, device)
        for labels, frames, size in batches:
            tensor = manifest.preprocessing.make_tensor(frames, size, max(len(frames), network.min_batch))
            batch_outputs = engine(tensor)
            for slot, label in enumerate(labels):
                send(SlotResult(label, tensor[slot], [output[slot] for output in batch_outputs]))
    with device.activate_context():
        return parse_layer_precisions(network.get_layer_information())


def _make_batches(profile: Profile, files: Sequence[Path]) -> Iterator[tuple[list[str], list[Image], Size]]:
    """Yield labels, frames and the input size. Every slot has its own image, so that swapped slots are detected."""
    for shape in dict.fromkeys([profile.min, profile.max, profile.opt]):
        labels = [f"the synthetic image in slot {slot} of {format_shape(shape)}" for slot in range(shape[0])]
        yield labels, [make_synthetic_image(slot + 1, shape[1:]) for slot in range(shape[0])], shape[1:]
    for start in range(0, len(files), profile.opt[0]):
        paths = files[start : start + profile.opt[0]]
        yield list(map(str, paths)), list(map(read_image, paths)), profile.opt[1:]
