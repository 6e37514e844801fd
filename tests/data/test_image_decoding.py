"""Bit depths, AVIF transforms and JPEG streams without an end marker."""

import io
import re
import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from exporter.core.synthetic_images import make_synthetic_image
from exporter.data.image_decoding import decode_image
from exporter.errors import InputError

BGR = cv2.normalize(make_synthetic_image(0, (48, 64)), None, 0, 255, cv2.NORM_MINMAX)
GRAY = BGR[..., 1]
JPEG_OPTIONS = [
    {},
    {"restart_marker_rows": 1},
    {"progressive": True},
    {"progressive": True, "restart_marker_rows": 1},
]


def encode_with_opencv(samples, suffix):
    return cv2.imencode(suffix, samples)[1].tobytes()


def encode_with_pillow(samples, image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(samples).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_uint16_tiff(samples, photometric, planar):
    """Write layouts that neither OpenCV nor Pillow can. `samples` is height x width x 3, in RGB order."""
    height, width, _ = samples.shape
    strips = [plane.astype("<u2").tobytes() for plane in (samples.transpose(2, 0, 1) if planar else [samples])]
    size = len(strips[0])
    arrays = struct.pack("<6I", 32, 32 + size, 32 + 2 * size, size, size, size)
    values = {256: width, 257: height, 258: 16, 262: photometric, 273: 32, 277: 3, 279: size, 284: 1 + planar}
    entries = {tag: (1, value) for tag, value in values.items()} | ({273: (3, 8), 279: (3, 20)} if planar else {})
    directory = b"".join(struct.pack("<HHII", tag, 4, *entry) for tag, entry in entries.items())
    header = b"II*\0" + struct.pack("<I", 32 + size * len(strips))
    return header + arrays + b"".join(strips) + struct.pack("<H", len(entries)) + directory + bytes(4)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def assert_decodes_to(data, expected, tolerance=0):
    image = decode_image(data, "image")
    assert (image.dtype, image.flags.c_contiguous) == (np.uint8, True)
    np.testing.assert_allclose(image, np.dstack([expected] * 3) if expected.ndim == 2 else expected, atol=tolerance)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("expected", [BGR, GRAY], ids=["color", "gray"])
def test_bit_depth_is_inferred_in_a_16_bit_file(suffix, bit_depth, expected):
    shifted, rescaled = expected.astype(np.uint16) << (bit_depth - 8), np.rint(expected / 255 * (2**bit_depth - 1))
    for samples in (shifted, rescaled):
        assert_decodes_to(encode_with_opencv(samples.astype(np.uint16), suffix), expected)


def test_dark_16_bit_image_converted_from_8_bits_stays_dark():
    assert_decodes_to(encode_with_opencv((BGR // 20).astype(np.uint16) * 257, ".png"), BGR // 20)


def test_alpha_and_dead_pixels_do_not_change_the_inferred_bit_depth():
    samples, expected = np.dstack([BGR.astype(np.uint16) << 4, np.full(GRAY.shape, 60000, np.uint16)]), BGR.copy()
    samples[0, 0], expected[0, 0] = 65535, 255
    assert_decodes_to(encode_with_opencv(samples, ".png"), expected)


@pytest.mark.parametrize("max_value", [15, 100, 255, 1000, 4095, 65535])
@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
def test_netpbm_maxval_is_the_white_level(magic, max_value):
    samples = np.rint((GRAY if magic in ("P2", "P5") else BGR) / 255 * max_value / 5).astype(int)
    stored = samples if samples.ndim == 2 else samples[..., ::-1]
    binary = stored.astype("u1" if max_value < 256 else ">u2").tobytes()
    body = binary if magic in ("P5", "P6") else " ".join(map(str, stored.ravel())).encode() + b"\n"
    header = f"{magic}\n# 1 2 3\n64 48\n{max_value}\n".encode()
    assert_decodes_to(header + body, samples * 255 / max_value, tolerance=1)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float32", 1 / 255), ("float32", 1), ("float64", 1 / 255), ("float32", 257), ("int16", 16), ("int32", 16)],
)
@pytest.mark.parametrize("expected", [BGR, GRAY], ids=["color", "gray"])
def test_float_and_signed_tiffs_are_scaled(dtype, scale, expected):
    assert_decodes_to(encode_with_opencv((expected * float(scale)).astype(dtype), ".tif"), expected)


@pytest.mark.parametrize("max_value", [1, 255])
def test_float_overshoot_is_clipped(max_value):
    samples = BGR / np.float32(255) * 1.1 - 0.05
    assert_decodes_to(encode_with_opencv(samples * max_value, ".tif"), samples.clip(0, 1) * 255, tolerance=0.51)


@pytest.mark.parametrize(("minimum", "maximum"), [(-1, 1), (0, 5), (0, 1e6), (0, np.nan)])
def test_float_tiff_of_unknown_range_is_rejected_with_its_range(minimum, maximum):
    with pytest.raises(InputError, match=r"a\.tif: float32 samples range from .*Rescale"):
        decode_image(encode_with_opencv(np.float32([[minimum, maximum]]), ".tif"), "a.tif")


def test_tiff_tags_set_the_white_level_and_polarity():
    dark = GRAY // 8
    assert_decodes_to(encode_with_pillow(dark.astype(np.uint16) << 4, "TIFF", tiffinfo={281: 4095}), dark)
    assert_decodes_to(encode_with_pillow(GRAY.astype(np.uint16) << 4, "TIFF", tiffinfo={262: 0}), ~GRAY)


def test_16_bit_bands_tagged_as_gray_keep_their_colors():
    assert_decodes_to(encode_uint16_tiff(BGR[..., ::-1].astype(np.uint16) << 4, photometric=1, planar=False), BGR)


def test_planar_tiff_is_decoded_or_rejected_but_never_misread():
    samples = BGR[..., ::-1].astype(np.uint16)
    assert_decodes_to(encode_uint16_tiff(samples * 257, photometric=2, planar=True), BGR)
    with pytest.raises(InputError, match="16-bit TIFF with separate color planes"):
        decode_image(encode_uint16_tiff(samples << 4, photometric=2, planar=True), "a.tif")


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_12_bit_image_is_upright(image_format):
    data = encode_with_pillow(GRAY.astype(np.uint16) << 4, image_format, exif=make_exif(6))
    assert_decodes_to(data, np.rot90(GRAY, -1))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_is_upright(orientation):
    data = encode_with_pillow(BGR, "AVIF", exif=make_exif(orientation), subsampling="4:4:4")
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))[..., ::-1]
    assert_decodes_to(data, expected, tolerance=2)


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
@pytest.mark.parametrize("removed_bytes", [1, 2])
def test_jpeg_without_end_marker_yields_the_same_pixels(options, removed_bytes):
    data = encode_with_pillow(BGR, "JPEG", exif=make_exif(6), **options)
    assert_decodes_to(data[:-removed_bytes], cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR))


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_truncated_jpeg_is_an_error(options):
    data = encode_with_pillow(BGR, "JPEG", **options)
    marker_offsets = [match.start() for match in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    for length in [*range(3, len(data) - 8, 7), *marker_offsets]:
        with pytest.raises(InputError, match="damaged"):
            decode_image(data[:length], "a.jpg")


def test_truncated_jpeg_with_an_end_marker_is_an_error():
    with pytest.raises(InputError, match="damaged"):
        decode_image(encode_with_pillow(BGR, "JPEG")[:-300] + b"\xff\xd9", "a.jpg")


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_gray_jpeg_is_not_reported_as_truncated(options):
    gray = np.full_like(BGR, 128)
    assert_decodes_to(encode_with_pillow(gray, "JPEG", **options), gray)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp", ".webp", ".jp2", ".avif", ".ppm"])
def test_8_bit_image_is_decoded_once_and_unchanged(suffix, monkeypatch):
    data, imdecode, results = encode_with_opencv(BGR, suffix), cv2.imdecode, []
    monkeypatch.setattr(cv2, "imdecode", lambda *arguments: results.append(imdecode(*arguments)) or results[-1])
    assert_decodes_to(data, imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR))
    assert len(results) == 1
