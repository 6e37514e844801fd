"""A dataset's images at training size, cached in memory up to a byte limit."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch

from exporter.core.boxes import Image, Size
from exporter.core.letterbox import Letterbox
from exporter.core.progress import Progress
from exporter.data.images import read_image
from exporter.data.labels import Sample
from exporter.errors import InputError


class ImageCache:
    """Reads every image once at construction, so that a corrupt file is reported before training starts."""

    def __init__(self, samples: Sequence[Sample], image_size: int, cache_bytes: int, progress: Progress) -> None:
        self.image_size = image_size
        self.samples: list[Sample] = []
        self.sizes: list[Size] = []
        """The size of each source image."""
        self.failures: list[str] = []
        self._cached_images: list[Image] = []
        pool = ThreadPoolExecutor(torch.get_num_threads())
        try:
            for index, (sample, result) in enumerate(
                zip(samples, pool.map(self._try_read_image, samples), strict=True)
            ):
                progress("Reading images", index, len(samples))
                if isinstance(result, InputError):
                    self.failures.append(str(result))
                    continue
                self.samples.append(sample)
                self.sizes.append(result[0])
                cache_bytes -= result[1].nbytes
                if cache_bytes >= 0:
                    self._cached_images.append(result[1])
        finally:
            pool.shutdown(cancel_futures=True)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Image:
        """Return the image with its longer side resized to `image_size`, as the letterbox does. Do not modify it."""
        return (
            self._cached_images[index] if index < len(self._cached_images) else self._read_image(self.samples[index])[1]
        )

    def get_label_sizes(self) -> torch.Tensor:
        """Return every label's width and height in input pixels."""
        pairs = zip(self.samples, self.sizes, strict=True)
        sizes = [sample.labels[:, 3:] * size[::-1] * self.image_size / max(size) for sample, size in pairs]
        return torch.from_numpy(np.concatenate(sizes)).float()

    def _read_image(self, sample: Sample) -> tuple[Size, Image]:
        image = read_image(sample.image)
        size = image.shape[0], image.shape[1]
        resized_size = Letterbox.from_sizes(size, (self.image_size, self.image_size)).resized
        return size, np.asarray(cv2.resize(image, resized_size[::-1], interpolation=cv2.INTER_LINEAR))

    def _try_read_image(self, sample: Sample) -> tuple[Size, Image] | InputError:
        try:
            return self._read_image(sample)
        except InputError as error:
            return error
