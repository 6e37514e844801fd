"""Quantization-aware fine-tuning without labels: the quantized network learns the float network's outputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from calib.fake_quantization import INT8_MAX, fake_quantize
from calib.placement import NetworkStructure
from calib.ranges import ImportanceFunction
from calib.recipe import Recipe, apply_recipe

_WEIGHT_LEARNING_RATE, _BIAS_LEARNING_RATE = 0.01, 1e-4
"""The weights' learning rate is in quantization steps."""


def distill_model(
    recipe: Recipe,
    structure: NetworkStructure,
    images: Sequence[Tensor],
    importance: ImportanceFunction,
    step_count: int,
    on_step: Callable[[int, int], None],
) -> Recipe:
    """Fine-tune weights and biases on one image per step, flipped with probability 0.5. The scales are fixed."""
    student, generator = apply_recipe(recipe, structure), torch.Generator().manual_seed(0)
    layer_names = {node.name: str(node.target) for node in structure.convolutions}
    scales = {name: scale.to(images[0].device).view(-1, 1, 1, 1) for name, scale in recipe.weight_scales.items()}
    quantized_weights = {
        name: student.get_parameter(f"{layer_names[name]}.weight") / scale for name, scale in scales.items()
    }
    biases = {name: student.get_parameter(f"{layer}.bias") for name, layer in layer_names.items()}
    parameter_groups = [
        {"params": [tensor.requires_grad_() for tensor in tensors.values()], "lr": learning_rate}
        for tensors, learning_rate in ((quantized_weights, _WEIGHT_LEARNING_RATE), (biases, _BIAS_LEARNING_RATE))
    ]
    optimizer = torch.optim.Adam(parameter_groups)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)

    def fake_quantize_weights() -> dict[str, Tensor]:
        return {
            name: fake_quantize(quantized_weights[name] * scale, scale, -INT8_MAX) for name, scale in scales.items()
        }

    for step in range(step_count):
        on_step(step, step_count)
        index, is_flipped = divmod(int(torch.randint(2 * len(images), (), generator=generator)), 2)
        image = images[index].flip(3) if is_flipped else images[index]
        expected = structure.model(image)
        with torch.enable_grad():
            parameters = {f"{layer_names[name]}.weight": weight for name, weight in fake_quantize_weights().items()}
            actual = torch.func.functional_call(student, parameters, image)
            output_groups = zip(
                actual, expected, importance([tensor.detach() for tensor in actual]), importance(expected), strict=True
            )
            loss = torch.stack(
                [
                    (torch.maximum(*error_weights) * (output - target)).square().sum()
                    for output, target, *error_weights in output_groups
                ]
            ).sum()
            optimizer.zero_grad()
            loss.sqrt().backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        scheduler.step()
    return replace(
        recipe,
        weights=recipe.weights | {name: weight.cpu() for name, weight in fake_quantize_weights().items()},
        biases={name: bias.detach().cpu() for name, bias in biases.items()},
    )
