"""Training batches. A batch depends only on the seed and its step, not on the workers or on resuming."""

from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from exporter.core.hyperparameters import Hyperparameters
from exporter.errors import InputError
from exporter.training.augment import augment_sample
from exporter.training.image_cache import ImageCache
from exporter.training.process_group import ProcessGroup


class BatchDataset(Dataset[tuple[Tensor, Tensor] | InputError]):
    """This rank's shard of each batch: uint8 RGB images, channels last, and labels as `build_targets` takes them."""

    def __init__(
        self,
        image_cache: ImageCache,
        hyp: Hyperparameters,
        batch_size: int,
        seed: int,
        process_group: ProcessGroup,
        epoch_count: int,
    ) -> None:
        self._image_cache, self._hyp, self._batch_size, self._seed = image_cache, hyp, batch_size, seed
        self._mosaic_epoch_count = epoch_count - hyp.close_mosaic if epoch_count > hyp.close_mosaic else epoch_count
        self._rank, self._world_size = process_group.rank, process_group.size
        self.steps_per_epoch = -(-len(image_cache) // batch_size)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor] | InputError:
        """Return the batch of `step`.

        An `InputError` is returned, because one raised in a worker would reach the user wrapped in its traceback.
        """
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        hyp = self._hyp if epoch < self._mosaic_epoch_count else replace(self._hyp, mosaic=0)
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._image_cache))
        start = batch_index * self._batch_size
        image_count = -(-min(self._batch_size, len(order) - start) // self._world_size)  # at least one per rank
        images, labels = (
            np.empty((image_count, self._image_cache.image_size, self._image_cache.image_size, 3), np.uint8),
            [],
        )
        for image_index in range(image_count):
            position = start + image_index * self._world_size + self._rank
            rng = np.random.default_rng([self._seed, epoch, position + 1])
            try:
                image, rows = augment_sample(self._image_cache, order[position % len(order)], hyp, rng)
            except InputError as error:
                return error
            cv2.cvtColor(image, cv2.COLOR_BGR2RGB, images[image_index])
            labels.append(np.column_stack([np.full(len(rows), image_index, np.float32), rows]))
        return torch.from_numpy(images), torch.from_numpy(np.vstack(labels))
