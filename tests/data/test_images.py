import numpy as np
import pytest
from PIL import Image, ImageOps

from exporter.core.synthetic_images import make_synthetic_image
from exporter.data.images import find_images, read_image
from exporter.errors import InputError

IMAGE = Image.fromarray(make_synthetic_image(0, (48, 64)))


def compute_mean_error(path, expected):
    return np.abs(read_image(path)[..., ::-1].astype(int) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    IMAGE.save(tmp_path / f"a.{suffix}", exif=exif)
    assert (
        compute_mean_error(tmp_path / f"a.{suffix}", ImageOps.exif_transpose(Image.open(tmp_path / f"a.{suffix}"))) < 1
    )


@pytest.mark.parametrize(("mode", "name"), [("L", "a.png"), ("P", "a.png"), ("RGBA", "é 画.PNG"), ("CMYK", "a.JPG")])
def test_other_color_modes_are_converted_to_bgr(tmp_path, mode, name):
    IMAGE.convert(mode).save(tmp_path / name)
    assert compute_mean_error(*find_images(tmp_path).images, Image.open(tmp_path / name)) < 2


def test_16_bit_samples_are_scaled(tmp_path):
    Image.fromarray(np.asarray(IMAGE.convert("L")).astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert compute_mean_error(tmp_path / "a.png", IMAGE.convert("L")) == 0


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_truncated_image_is_rejected(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    IMAGE.save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match="damaged"):
        read_image(path)


def test_directory_yields_sorted_images_without_hidden_or_other_files(tmp_path):
    directory = tmp_path / "shots [1]"
    directory.mkdir()
    for name in ("b.jpg", "a.PNG", "._b.jpg", "notes.txt", "clip.mp4"):
        (directory / name).touch()
    listing = find_images(directory)
    assert ([path.name for path in listing.images], listing.unsupported) == (
        ["a.PNG", "b.jpg"],
        [directory / "clip.mp4"],
    )
    with pytest.raises(InputError, match="subdirectories"):
        find_images(tmp_path)
