import cv2
import numpy as np
import pytest

from exporter.core.hyperparameters import Hyperparameters
from exporter.core.progress import ignore_progress
from exporter.data.labels import Sample, to_labels, to_pixels
from exporter.training.augment import augment_sample
from exporter.training.batches import BatchDataset
from exporter.training.image_cache import ImageCache
from exporter.training.process_group import ProcessGroup

NO_HSV = {"hsv_h": 0, "hsv_s": 0, "hsv_v": 0}


@pytest.fixture
def samples(tmp_path):
    """Write black images with one white box each, whose class is the image's index."""
    samples = []
    for index, (height, width) in enumerate([(200, 200), (120, 200), (400, 240), (80, 80), (200, 160)]):
        image = np.zeros((height, width, 3), np.uint8)
        image[height // 10 : height // 2, width * 4 // 10 : width * 9 // 10] = 255
        cv2.imwrite(str(tmp_path / f"{index}.png"), image)
        samples.append(Sample(tmp_path / f"{index}.png", to_labels([(index, 0.4, 0.1, 0.9, 0.5)])))
    return samples


@pytest.mark.parametrize(
    "hyp", [{}, {"mosaic": 0}, {"flipud": 0.5}, {"mosaic": 0, "degrees": 30, "shear": 10, "scale": 0.1}]
)
def test_augmented_labels_match_object_positions(samples, hyp):
    image_cache, checked_count = ImageCache(samples, 160, 10**9, ignore_progress), 0
    for seed in range(40):
        image, labels = augment_sample(
            image_cache, seed % 5, Hyperparameters(**NO_HSV, **hyp), np.random.default_rng(seed)
        )
        _, _, components, _ = cv2.connectedComponentsWithStats((image[..., 0] > 127).astype(np.uint8))
        object_boxes = np.hstack([components[1:, :2], components[1:, :2] + components[1:, 2:4]])
        for box in to_pixels(labels, (160, 160)):
            if "degrees" not in hyp or (box.min() > 0 and box.max() < 160):  # a rotated corner may be clipped
                assert np.abs(object_boxes - box).max(axis=1).min() < (1.5 if "degrees" in hyp else 1)
                checked_count += 1
    assert checked_count > 15


def test_hsv_augmentation_does_not_modify_cached_image(samples):
    image_cache = ImageCache(samples, 160, 10**9, ignore_progress)
    original = image_cache[0].copy()
    max_values = {
        augment_sample(image_cache, 0, Hyperparameters(mixup=0.5), np.random.default_rng(seed))[0].max()
        for seed in range(9)
    }
    assert len(max_values) > 2
    assert (image_cache[0] == original).all()


def test_epoch_contains_each_image_once_for_any_world_size_and_cache_size(samples):
    hyp = Hyperparameters(mosaic=0, scale=0)

    def load_epoch(epoch_index, world_size, cache_bytes):
        process_groups = [ProcessGroup("cpu", rank, world_size) for rank in range(world_size)]
        datasets = [
            BatchDataset(ImageCache(samples[:4], 96, cache_bytes, ignore_progress), hyp, 2, 0, process_group, 1)
            for process_group in process_groups
        ]
        batches = [dataset[2 * epoch_index + step] for step in range(2) for dataset in datasets]
        return np.concatenate([images for images, _ in batches]), np.concatenate(
            [labels[:, 1] for _, labels in batches]
        )

    images, classes = load_epoch(0, world_size=1, cache_bytes=10**9)
    assert sorted(classes) == [0, 1, 2, 3]
    assert (load_epoch(0, world_size=2, cache_bytes=0)[0] == images).all()
    assert (load_epoch(1, world_size=1, cache_bytes=0)[0] != images).any()
