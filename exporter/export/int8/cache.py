"""Calibrations, cached by the content of all that they depend on."""

import hashlib
import io
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from calib.recipe import Recipe
from exporter import __version__
from exporter.system.cache import Cache


def cache_recipes(
    recipes: Iterator[Recipe], images: Sequence[Tensor], *settings: object
) -> Iterator[tuple[Recipe, bool]]:
    """Yield each of `recipes` and whether it came from the cache. `recipes` is advanced only on a miss."""
    digest = hashlib.sha256()
    for image in images:
        digest.update(image.cpu().numpy().tobytes())
    cache = Cache("int8", __version__, torch.__version__, digest.hexdigest(), *settings)
    skipped = 0
    for attempt in itertools.count():
        name = f"{attempt}.recipe"
        if stored := cache.read_entry(name):
            skipped += 1
            cache.evict_old_keys()
            yield Recipe(**torch.load(io.BytesIO(stored), "cpu", weights_only=True)), True
            continue
        recipe, skipped = next(itertools.islice(recipes, skipped, None), None), 0
        if recipe is None:
            return
        torch.save(vars(recipe), file := io.BytesIO())
        cache.write_entry(name, file.getvalue())
        cache.evict_old_keys()
        yield recipe, False
