import pytest
import torch

from calib.fake_quantization import INT8_MAX, fake_quantize, to_scale
from calib.rounding import Moments, refit_weights, round_weights


@pytest.fixture
def layer():
    """Return patches and weights for two groups of 150 correlated inputs, which span three rounding blocks."""
    generator = torch.Generator().manual_seed(0)
    correlated = torch.randn(2, 4000, 8, generator=generator) @ torch.randn(2, 8, 150, generator=generator)
    return correlated + 0.3 * torch.randn(2, 4000, 150, generator=generator) + 1, torch.randn(
        2, 5, 150, generator=generator
    )


def test_fake_quantize_rounds_ties_to_even_and_saturates():
    values = torch.tensor([0.25, 0.75, -0.26, 100, -100], requires_grad=True)
    result = fake_quantize(values, torch.tensor(0.5))
    result.sum().backward()
    assert result.tolist() == fake_quantize(values.detach(), torch.tensor(0.5)).tolist() == [0, 1, -0.5, 63.5, -64]
    assert values.grad.tolist() == [1, 1, 1, 0, 0]


def test_scales_are_normal_fp16_and_do_not_overflow():
    scales = to_scale(torch.tensor([0, 1e-9, 0.1234567, 1e9]))
    assert torch.equal(scales.half().float(), scales)
    assert scales.min() == torch.finfo(torch.float16).tiny
    assert (scales * -128).half().isfinite().all()


def test_compensated_rounding_has_less_error_than_nearest(layer):
    patches, weights = layer
    quantized_weights, scales = round_weights(weights, Moments.from_patches(patches.clone(), torch.zeros(2, 4000, 5)))
    assert torch.equal(quantized_weights, quantized_weights.round().clamp(-INT8_MAX, INT8_MAX))
    compensated_error, nearest_error = (
        (patches @ (rounded * scales[..., None] - weights).mT).std(dim=1).mean()
        for rounded in (quantized_weights, (weights / scales[..., None]).round())
    )
    assert compensated_error < nearest_error / 2


def test_refit_compensates_input_gain_and_offset(layer):
    patches, weights = layer
    expected, distorted_patches = patches @ weights.mT, 0.9 * patches - 0.2
    error_before = expected - distorted_patches @ weights.mT
    moments = Moments.from_patches(distorted_patches.clone(), error_before)
    fitted = refit_weights(weights, moments)
    error_after = expected - distorted_patches @ fitted.mT - moments.compute_bias_correction(fitted - weights)[:, None]
    assert error_after.mean(dim=1).abs().max() < 1e-3
    assert error_after.std() < error_before.std(dim=1).mean() / 3


def test_constant_inputs_reduce_to_nearest_rounding(layer):
    _, weights = layer
    moments = Moments.from_patches(torch.zeros(2, 10, 150), torch.zeros(2, 10, 5))
    quantized_weights, scales = round_weights(refit_weights(weights, moments), moments)
    assert ((quantized_weights * scales[..., None] - weights).abs() <= scales[..., None] * 0.5001).all()
