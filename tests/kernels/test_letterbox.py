import platform

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from exporter.core.letterbox import PAD_VALUE, Letterbox, to_tensor
from trt_plugins import launches

GREY_LEVELS = 0 if platform.machine() in ("x86_64", "AMD64") else 2.5
"""OpenCV resizes in other ways on other processors."""


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)


def letterbox(run, frames, canvas, dtype="float32"):
    """A frame is an array and a function that gives the view of it to read; None is an unused slot."""
    table = np.zeros(len(frames), launches.FRAME)
    for slot, (array, view) in ((slot, frame) for slot, frame in enumerate(frames) if frame):
        image = view(array)
        placement, address = (
            Letterbox.from_sizes(image.shape[:2], canvas),
            run.put(array) + image.ctypes.data - array.ctypes.data,
        )
        table[slot] = launches.make_frame_record(
            address, image.strides, placement.source, placement.resized, placement.offset
        )
    blank = np.full((len(frames), 3, *canvas), np.nan, dtype)
    tensor = run.put(blank)
    run.launch(launches.make_letterbox_launch(run.put(table), len(frames), canvas, PAD_VALUE, tensor, dtype))
    return run.get(tensor, blank)


def assert_same(actual, images, canvas):
    expected = to_tensor(images, canvas).astype(actual.dtype)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=GREY_LEVELS / 255)


sizes = st.tuples(st.integers(1, 400), st.integers(1, 400))


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(sizes, min_size=1, max_size=2), st.sampled_from([(32, 32), (32, 96), (64, 32), (20, 70)]))
@example([(32, 96), (64, 192)], (32, 96))  # no resizing, and the exact halving that OpenCV treats apart
@example([(1, 1), (1571, 3775)], (32, 96))
@example([(1, 900), (900, 1)], (32, 32))
def test_builds_the_cpus_tensor_bit_for_bit(executor, frame_sizes, canvas):
    images = [noise(size, seed) for seed, size in enumerate(frame_sizes)]
    assert_same(letterbox(executor(), [(image, np.asarray) for image in images], canvas), images, canvas)


def test_fp16_is_the_same_tensor_rounded(executor):
    image = noise((45, 70))
    assert_same(letterbox(executor(), [(image, np.asarray)], (32, 64), "float16"), [image], (32, 64))


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array[3:40, 5:33, :3],
        lambda array: array[::-1, ::2, 2::-1],
        lambda array: array[:3].transpose(1, 2, 0),
    ],
    ids=["a crop of four channels", "flipped", "planar"],
)
def test_any_layout_is_read_in_place(executor, view):
    array = np.random.default_rng(0).integers(0, 256, (50, 41, 4), np.uint8)
    assert_same(letterbox(executor(), [(array, view)], (32, 32)), [view(array).copy()], (32, 32))


def test_unused_slot_is_grey_and_reads_nothing(executor):
    tensor = letterbox(executor(), [None, (noise((9, 9)), np.asarray)], (32, 32))
    assert (tensor[0] == np.float32(PAD_VALUE / 255)).all()
    assert_same(tensor[1:], [noise((9, 9))], (32, 32))
