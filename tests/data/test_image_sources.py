"""Source lists, glob patterns, and the counts of what `find_images` skips."""

from pathlib import Path

import pytest
from PIL import Image

from exporter.core.synthetic_images import make_synthetic_image
from exporter.data.images import find_images, read_image
from exporter.errors import InputError


def create_files(root, *names):
    paths = [root / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths


def test_list_entries_resolve_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = create_files(tmp_path, "z.jpg", "set/images/é b.png", "set/images/a.jpg", "more/c.jpg", "set/x/d.mp4")
    lines = ["# validation", f'"{expected[0]}"', "./images/é b.png", "", "images\\a.jpg", "more/c.jpg", "x/*"]
    Path("set/list.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert [path.absolute() for path in find_images("set/list.txt", videos=True).images] == expected


def test_missing_list_entry_fails_when_it_is_read(tmp_path):
    create_files(tmp_path, "a.jpg")
    (tmp_path / "list.txt").write_text("missing.jpg\na.jpg\n")
    missing, present = find_images(tmp_path / "list.txt").images
    assert present == tmp_path / "a.jpg"
    with pytest.raises(InputError, match=r"missing\.jpg: No such file"):
        read_image(missing)


@pytest.mark.parametrize("line", ["0 0.5 0.5 0.1 0.1", "rtsp://admin:secret@127.0.0.1/a.jpg"])
def test_invalid_list_entry_is_reported_with_line_number(tmp_path, line):
    (tmp_path / "list.txt").write_text(f"\n{line}\n")
    with pytest.raises(InputError, match=r"list\.txt:2: expected") as error:
        find_images(tmp_path / "list.txt")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("pattern", ["**/*.jpg", "**/*", "**", "**/**/*.jpg"])
@pytest.mark.parametrize("target", [".", "..", "sub"])
def test_recursive_pattern_yields_each_image_once_despite_symlinks(tmp_path, pattern, target):
    root = tmp_path / "set"
    create_files(tmp_path, "set/a.jpg", "set/sub/b.jpg", "set/.cache/c.jpg", "external/d.jpg", "sibling/e.jpg")
    (root / "cycle").symlink_to(target)
    (root / "linked").symlink_to(tmp_path / "external")
    assert find_images(root / pattern).images == [root / "a.jpg", root / "linked/d.jpg", root / "sub/b.jpg"]


def test_recursive_pattern_reports_an_unreadable_directory(tmp_path, monkeypatch):
    create_files(tmp_path, "a.jpg", "private/b.jpg")
    iterdir = Path.iterdir

    def iterate_or_deny(directory):  # file modes do not restrict root
        if directory.name == "private":
            raise PermissionError(13, "Permission denied")
        return iterdir(directory)

    monkeypatch.setattr(Path, "iterdir", iterate_or_deny)
    with pytest.raises(InputError, match="private: Permission denied"):
        find_images(tmp_path / "**/*.jpg")


def test_skipped_files_and_subdirectories_are_listed(tmp_path):
    create_files(tmp_path, "a.jpg", "b.heic", "c.jxl", "d.jpg/e.jpg", ".hidden")
    listing = find_images([tmp_path, tmp_path])
    assert (listing.images, listing.unsupported) == ([tmp_path / "a.jpg"], [tmp_path / "b.heic"])
    assert listing.skipped == [tmp_path / "c.jxl", tmp_path / "d.jpg"]


@pytest.mark.parametrize(
    ("name", "options"), [("a.tif", {}), ("a.tif", {"big_tiff": True}), ("a.png", {}), ("a.webp", {}), ("a.avif", {})]
)
def test_pages_after_the_first_are_counted(tmp_path, name, options):
    first, *other_pages = (Image.fromarray(make_synthetic_image(seed, (48, 64))) for seed in range(3))
    first.save(tmp_path / name, save_all=True, append_images=other_pages, **options)
    first.save(tmp_path / f"single-{name}")
    (tmp_path / f"empty-{name}").touch()
    assert find_images(tmp_path).count_unread_pages() == {tmp_path / name: 2}


def test_tiff_overviews_are_not_pages(tmp_path):
    image = Image.fromarray(make_synthetic_image(0, (48, 64)))
    overview = image.reduce(2)
    overview.encoderinfo = {"tiffinfo": {254: 1}}
    image.save(tmp_path / "a.tif", save_all=True, append_images=[overview])
    assert find_images(tmp_path).count_unread_pages() == {}


def test_empty_list_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"list\.txt: the list is empty"):
        find_images(create_files(tmp_path, "list.txt"))
