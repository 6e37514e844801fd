"""Whether a loss that exceeds its limit could be sampling error, and how many images would decide that."""

import math

_MIN_IMAGE_COUNT = 10
"""A bootstrap of fewer images underestimates the variance: the interval of one image has zero width."""


def estimate_required_images(loss: float, lower_bound: float, limit: float, image_count: int) -> int | None:
    """Return the image count at which the same `loss` would be significantly above `limit`.

    `lower_bound` is that of the loss's confidence interval, whose width falls with the square root of `image_count`.
    Return None if the result is conclusive: `loss` is within `limit`, or `lower_bound` exceeds it.
    """
    if not loss > limit or lower_bound > limit:
        return None
    return max(image_count + 1, math.ceil(image_count * ((loss - lower_bound) / (loss - limit)) ** 2))


def estimate_required_images_for_map(
    drop: float, interval: tuple[float, float], limit: float, image_count: int
) -> int | None:
    """Estimate the images for a mAP drop, which is negative in `interval`, from `bootstrap_map_difference`."""
    required_images = estimate_required_images(drop, -interval[1], limit, image_count)
    if drop > limit and image_count < _MIN_IMAGE_COUNT:
        return max(required_images or 0, _MIN_IMAGE_COUNT)
    return required_images
