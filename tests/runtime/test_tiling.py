"""Tiles cover an image, and each object comes out once and whole."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporter.core.boxes import compute_iou
from exporter.core.detections import Detections
from exporter.core.masks import Mask
from exporter.demo.shapes import draw_scene
from exporter.errors import InputError
from exporter.evaluation.matching import compute_class_iou
from exporter.runtime import Detector
from exporter.runtime.tile_merging import merge_tiles
from exporter.runtime.tiling import list_regions
from tests.support.checks import assert_same_detections


@given(st.tuples(st.integers(1, 900), st.integers(1, 900)), st.sampled_from([0, 0.1, 0.5]))
def test_tiles_cover_the_image_with_the_overlap(size, overlap):
    image_region, *tiles = list_regions(size, (96, 128), overlap)
    assert image_region == (0, 0, size[1], size[0]) and bool(tiles) == (size[0] > 96 or size[1] > 128)
    for axis, tile_length in enumerate((128, 96)):
        starts, ends = np.unique(np.array(tiles or [image_region])[:, axis::2], axis=0).T
        assert (starts[0], ends[-1]) == (0, image_region[2 + axis]) and set(ends - starts) == {
            min(tile_length, ends[-1])
        }
        assert (ends[:-1] - starts[1:] >= int(overlap * tile_length)).all()


def detect_perfectly(boxes, region):
    """Return the visible part of each box, with a mask that fills it."""
    left, top, right, bottom = region
    clipped = boxes.clip([left, top] * 2, [right, bottom] * 2) - np.float32([left, top] * 2)
    clipped, masks = clipped[(clipped[:, 2:] > clipped[:, :2]).all(axis=1)].astype(np.float32), []
    for x1, y1, x2, y2 in clipped.astype(int):
        bits = np.zeros((bottom - top, right - left), bool)
        bits[y1:y2, x1:x2] = True
        masks.append(Mask.from_array(bits))
    return Detections(clipped, np.full(len(clipped), 0.9, np.float32), np.zeros(len(clipped), np.int64), tuple(masks))


@settings(max_examples=25)
@given(st.integers(0, 1000), st.booleans())
def test_objects_on_seams_come_out_once_and_whole(seed, is_seen_whole):
    random, regions = np.random.default_rng(seed), list_regions((400, 600), (100, 100), 0.1)
    origins = np.array([(x, y) for x in (0, 200, 400) for y in (0, 200)]) + random.integers(0, 50, (6, 2))
    boxes = np.hstack([origins, origins + random.integers(5, 150, (6, 2))]).astype(np.float32)
    parts = [
        detect_perfectly(boxes if index or is_seen_whole else boxes[:0], region) for index, region in enumerate(regions)
    ]
    merged = merge_tiles(parts, regions, agnostic=False)
    assert sorted(merged.xyxy.tolist()) == sorted(boxes.tolist())
    for (x1, y1, x2, y2), mask in zip(merged.xyxy.astype(int), merged.masks, strict=True):
        assert mask.array()[y1:y2, x1:x2].all() and mask.array().sum() == (x2 - x1) * (y2 - y1)


def test_overlapping_objects_and_classes_stay_apart():
    regions, boxes = list_regions((100, 190), (100, 100), 0.1), np.float32([[60, 10, 130, 50], [62, 20, 135, 60]])
    parts = [detect_perfectly(boxes[: 2 * bool(index)], region) for index, region in enumerate(regions)]
    assert merge_tiles(parts, regions, agnostic=False).xyxy.tolist() == boxes.tolist()
    parts[2].class_id[:] = 1
    assert [len(merge_tiles(parts, regions, agnostic)) for agnostic in (False, True)] == [4, 2]


def test_tiles_find_the_objects_that_shrinking_loses(demo_onnx):
    detector, scenes = Detector(demo_onnx), [draw_scene(seed)[0] for seed in range(200, 236)]
    image, expected = np.full((1000, 1000, 3), 114, np.uint8), []
    for index, scene in enumerate(scenes):
        (top, left), (height, width) = 165 * np.array(divmod(index, 6)), scene.shape[:2]
        image[top : top + height, left : left + width] = scene
        expected.append(detector(scene).xyxy + [left, top] * 2)
    untiled, tiled = (model(image) for model in (detector, Detector(demo_onnx, tile=True, tile_overlap=0.25)))
    untiled_count, tiled_count = (
        (compute_iou(np.vstack(expected), side.xyxy) > 0.6).any(axis=1).mean() for side in (untiled, tiled)
    )
    assert untiled_count < 0.3 and tiled_count > 0.9
    assert np.triu(compute_class_iou(tiled.xyxy, tiled.class_id, tiled.xyxy, tiled.class_id), 1).max() < 0.5
    assert_same_detections(Detector(demo_onnx, tile=True)(scenes[0]), detector(scenes[0]))


@pytest.mark.parametrize("head", ["Segment", "Pose", "OBB"])
def test_tasks_outputs_are_moved_with_their_tile(export_task, sample_images, head):
    image, path = sample_images[5][:256, :384], export_task(head).onnx
    tiled, last_tile = Detector(path, tile=True, tile_overlap=0)(image), Detector(path)(image[128:, 256:])
    last_tile = last_tile[(last_tile.xyxy[:, :2] > 5).all(axis=1)]
    distances = np.abs(tiled.xyxy - [256, 128] * 2 - last_tile.xyxy[:, None]).max(axis=2)
    actual = tiled[distances.argmin(axis=1)]
    assert len(actual) and distances.min(axis=1).max() < 0.01
    for mask, expected_mask in zip(actual.masks, last_tile.masks, strict=True):
        np.testing.assert_array_equal(mask.array(), np.pad(expected_mask.array(), ((128, 0), (256, 0))))
    for values, expected in ((actual.keypoints, last_tile.keypoints), (actual.xywhr, last_tile.xywhr)):
        if expected is not None:
            np.testing.assert_allclose(values - [256, 128, 0, 0, 0][: values.shape[-1]], expected, atol=0.01)


def test_classifier_is_refused(export_task):
    with pytest.raises(InputError, match="cannot be run in tiles"):
        Detector(export_task("Classify").onnx, tile=True)
