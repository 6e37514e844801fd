"""Refitting one convolution's weights to its quantized inputs, and rounding them with error compensation.

Everything is per convolution group. `patches` are [groups, samples, fan-in], `weights` [groups, outputs, fan-in].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from calib.fake_quantization import INT8_MAX, to_scale

_RIDGE = 2
"""Relative to the inputs' variance. A much smaller value overfits the few calibration images. With a much larger
one, only the biases are corrected, and errors grow from layer to layer."""
_DAMPING = 0.01
_BLOCK_SIZE = 64


@dataclass(frozen=True)
class Moments:
    """Means and covariances of the input patches and of the output error with the current weights."""

    mean: Tensor
    covariance: Tensor
    mean_error: Tensor
    error_covariance: Tensor

    @classmethod
    def from_patches(cls, patches: Tensor, errors: Tensor) -> "Moments":
        mean, sample_count = patches.mean(dim=1, keepdim=True), patches.shape[1]
        patches -= mean
        return cls(mean, patches.mT @ patches / sample_count, errors.mean(dim=1), patches.mT @ errors / sample_count)

    def compute_damped_covariance(self, damping: float) -> Tensor:
        variances = self.covariance.diagonal(dim1=1, dim2=2)
        return self.covariance.double() + torch.diag_embed(
            damping * (variances + variances.mean(1, keepdim=True)) + 1e-12
        )

    def compute_bias_correction(self, weight_change: Tensor) -> Tensor:
        """Return the bias change that cancels the mean error after `weight_change` is added to the weights."""
        return self.mean_error - (weight_change * self.mean).sum(dim=2)


def refit_weights(weights: Tensor, moments: Moments) -> Tensor:
    """Refit `weights` by ridge regression, regularized toward their trained values."""
    factor = torch.linalg.cholesky(moments.compute_damped_covariance(_RIDGE))
    return weights + torch.cholesky_solve(moments.error_covariance.double(), factor).mT.float()


def round_weights(weights: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
    """Return integer weights and each output channel's scale.

    Columns are rounded in order, and later columns absorb the rounding error (GPTQ).
    """
    scales = to_scale(weights.abs().amax(dim=2) / INT8_MAX)
    order = moments.covariance.diagonal(dim1=1, dim2=2).sum(dim=0).argsort(descending=True, stable=True)
    inverse = torch.cholesky_inverse(
        torch.linalg.cholesky(moments.compute_damped_covariance(_DAMPING)[:, order][:, :, order])
    )
    error_propagation = torch.linalg.cholesky(inverse, upper=True)
    error_propagation = (error_propagation / error_propagation.diagonal(dim1=1, dim2=2)[:, :, None]).float()
    columns = (weights / scales[:, :, None]).mT[:, order].contiguous()
    for start in range(0, len(order), _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, len(order))
        errors = torch.empty_like(columns[:, start:stop])
        for index in range(start, stop):
            error = errors[:, index - start] = columns[:, index] - columns[:, index].round().clamp(-INT8_MAX, INT8_MAX)
            columns[:, index:stop] -= error_propagation[:, index, index:stop, None] * error[:, None]
        columns[:, stop:] -= error_propagation[:, start:stop, stop:].mT @ errors
    return columns.round()[:, order.argsort()].mT, scales
