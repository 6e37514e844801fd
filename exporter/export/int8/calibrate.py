"""From a checkpoint to an INT8 graph that keeps within its accuracy budget."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from calib.placement import NetworkStructure
from calib.recipe import Recipe, apply_recipe, get_scales
from calib.search import INT8_FRACTIONS, generate_recipes
from exporter.core.boxes import Floats, Shape, Size
from exporter.core.manifest import Layer, Quantization
from exporter.core.nms import Thresholds
from exporter.core.progress import Progress
from exporter.data.images import read_image
from exporter.errors import CheckError, InputError
from exporter.export.batch_norm_check import check_batch_norm_statistics
from exporter.export.graph_candidates import GraphCandidate, get_overflow_layers
from exporter.export.int8.budget import AccuracyBudget, PredictFunction
from exporter.export.int8.cache import cache_recipes
from exporter.export.int8.options import Int8, split_samples
from exporter.export.verify import make_verification_images
from exporter.fork.checkpoint import ForkCheckpoint
from exporter.graph.core import Graph, declare_tensor
from exporter.graph.fp16 import convert_to_fp16, measure_peaks
from exporter.graph.fp32 import convert_to_fp32
from exporter.graph.lower import lower_traced, trace_network
from exporter.graph.outputs import INPUT, append_outputs, create_empty_graph
from exporter.graph.qdq import insert_qdq
from exporter.graph.session import Session
from exporter.graph.split_halves import split_convolutions
from exporter.model.checkpoint import Checkpoint
from exporter.model.device import choose_torch_device
from exporter.system.gpu import choose_gpu

_RANGE_IMAGE_COUNT = 4


def calibrate_checkpoint(
    checkpoint: Checkpoint,
    shape: Shape,
    dynamic: bool,
    opset: int,
    options: Int8,
    thresholds: Thresholds,
    device: str | None,
    progress: Progress,
) -> GraphCandidate:
    if isinstance(checkpoint, ForkCheckpoint):
        raise InputError("a fork's own blocks cannot be quantized. Export it with --fp16")
    size, torch_device = shape[1:], choose_torch_device(choose_gpu(device))
    all_samples, dataset_notes = options.load_samples(checkpoint.names, checkpoint.head)
    calibration_samples, held_out = split_samples(all_samples, size)
    check_batch_norm_statistics(checkpoint, [sample.image for sample in calibration_samples])
    arrays = (checkpoint.preprocessing.make_tensor([read_image(sample.image)], size) for sample in calibration_samples)
    images = [torch.from_numpy(array).to(torch_device, memory_format=torch.channels_last) for array in arrays]
    budget = AccuracyBudget(checkpoint, size, held_out, options, thresholds, progress)
    structure = NetworkStructure(trace_network(checkpoint.network), images[0])
    samples = [checkpoint.preprocessing.make_tensor([image], size) for image in make_verification_images(size, "fp16")]
    samples += [image.cpu().contiguous().numpy() for image in images[:_RANGE_IMAGE_COUNT]]

    recipes = generate_recipes(
        structure,
        images,
        partial(checkpoint.head.family.compute_output_importance, checkpoint.head),
        options.qat_steps,
        progress,
    )
    candidate = None
    violation: str | None = "less than half of this network's multiply-adds can be INT8"
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        for recipe, is_cached in cache_recipes(
            recipes, images, checkpoint.sha256, size, torch_device.type, options.qat_steps
        ):
            model: Any = apply_recipe(recipe, structure).cpu()
            graph = create_empty_graph(shape, dynamic, opset)
            network_outputs = lower_traced(model, graph, INPUT)
            graph, logits, overflow_nodes = _build_quantized_graph(model, graph, network_outputs, samples)
            graph = append_outputs(graph, logits, checkpoint.head, shape, dynamic)
            agreement, violation = budget.evaluate_model(make_graph_predictor(graph, size))
            int8_fraction = structure.compute_mac_fraction(recipe.get_int8_sites(structure))
            record = Quantization(
                int8_fraction, len(images), options.qat_steps, agreement, _make_layer_records(recipe, structure)
            )
            simulation = replace(checkpoint, network=model)
            notes = (*dataset_notes, "The calibration came from the cache") if is_cached else tuple(dataset_notes)
            candidate = GraphCandidate(
                graph, network_outputs, overflow_nodes, quantization=record, simulation=simulation, notes=notes
            )
            if not violation:
                return candidate
        while candidate and budget.required_images:
            _, more_samples = split_samples(all_samples, size, max(budget.required_images, 2 * len(held_out)))
            if len(more_samples) == len(held_out):
                raise CheckError(
                    f"INCONCLUSIVE: with only {int8_fraction:.0%} of the multiply-adds in INT8, {violation}. "
                    f"On {len(held_out)} held-out images that could be sampling error: "
                    f"about {budget.required_images:,} held-out images "
                    "are needed. Give more images, or use --fp16. Nothing was written"
                )
            held_out = more_samples
            budget = AccuracyBudget(checkpoint, size, held_out, options, thresholds, progress)
            agreement, violation = budget.evaluate_model(make_graph_predictor(candidate.graph, size))
            if not violation:
                return replace(candidate, quantization=replace(record, held_out=agreement))
    problem = f"with only {int8_fraction:.0%} of the multiply-adds in INT8, {violation}" if candidate else violation
    raise CheckError(
        f"INT8 does not suit this model: {problem}. Below {INT8_FRACTIONS[-1]:.0%} it gains little, so use --fp16. "
        "Nothing was written"
    )


def _build_quantized_graph(
    model: fx.GraphModule, graph: Graph, logits: list[str], samples: Sequence[Floats]
) -> tuple[Graph, list[str], tuple[str, ...]]:
    graph, logits, overflow_nodes = convert_to_fp16(graph, logits, measure_peaks(graph, samples))
    scales = {name: scale.numpy() for name, scale in get_scales(model).items()}
    quantized_graph = insert_qdq(graph, scales)
    quantized_graph.outputs = [declare_tensor(name, None) for name in logits]
    return split_convolutions(quantized_graph), logits, get_overflow_layers(graph, overflow_nodes)


def make_graph_predictor(graph: Graph, size: Size) -> PredictFunction:
    """Return a function that runs `graph` in FP32 on one image, whatever its batch size."""
    fp32_graph = convert_to_fp32(graph)
    fp32_graph.inputs, fp32_graph.outputs = (
        [declare_tensor(INPUT, [1, 3, *size])],
        [declare_tensor(output.name, None) for output in graph.outputs],
    )
    session = Session(fp32_graph.serialize_model())
    return lambda tensor: session({INPUT: tensor})


def _make_layer_records(recipe: Recipe, structure: NetworkStructure) -> tuple[Layer, ...]:
    return tuple(
        Layer(
            tuple(str(node.target) for node in convolutions),
            round(structure.compute_mac_fraction([site]), 4),
            round(recipe.sensitivity[site.name], 4),
            site.name in recipe.scales,
        )
        for site, convolutions in structure.sites.items()
    )
