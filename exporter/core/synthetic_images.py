"""Synthetic images for checks. They are made of hashes and integer arithmetic, so every machine gets the same bytes."""

import hashlib

import numpy as np

from exporter.core.boxes import Image, Size

_BLOCKS = ((1, 1), (5, 2), (23, 4), (97, 9))
"""Side in pixels, and weight out of 16: mostly large shapes, with some texture."""


def make_synthetic_image(index: int, size: Size) -> Image:
    """Return colored blocks at several scales. Known answers depend on index 0, so it must never change."""
    total = np.zeros((*size, 3), np.uint16)
    for side, weight in _BLOCKS:
        shape = (-(-size[0] // side), -(-size[1] // side), 3)
        colors = _make_random_bytes(f"scene {index} {side}", shape).astype(np.uint16) * weight
        total += colors.repeat(side, axis=0).repeat(side, axis=1)[: size[0], : size[1]]
    return (total // 16).astype(np.uint8)


def make_extreme_images(size: Size) -> list[Image]:
    """Return images that cause large activations: black, white, and binary noise at two scales."""
    noise = (_make_random_bytes("extreme", (*size, 3)) >> 7) * np.uint8(255)
    coarse = noise[np.arange(size[0]) // 8][:, np.arange(size[1]) // 8]
    return [np.zeros_like(noise), np.full_like(noise, 255), noise.astype(np.uint8), coarse.astype(np.uint8)]


def _make_random_bytes(seed: str, shape: tuple[int, int, int]) -> Image:
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(int(np.prod(shape))), np.uint8).reshape(shape)
