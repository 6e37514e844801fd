"""The reports with few and many classes, and with markup in the names."""

import base64
import json
from xml.etree import ElementTree

import cv2
import pytest

from exporter.export import export
from exporter.validation import Requirements, validate_models
from tests.support.anchor_free import make_random_detector, save_package_checkpoint, to_package_tree
from tests.support.browser import PageParser, run_browser

MARKUP = "<b>$\\x$|_猫&<script>"


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [1, 80, 1000])
def test_page_shows_every_class_as_text(class_count, sample_images, tmp_path):
    names = [MARKUP, *(f"class {index}" for index in range(1, class_count))]
    weights = save_package_checkpoint(
        tmp_path / "<i>.pt", to_package_tree(make_random_detector("v8", class_count), names)
    )
    (tmp_path / "images").mkdir()
    for index, image in enumerate(sample_images[:2]):
        cv2.imwrite(str(tmp_path / f"images/<u>{index}.png"), image)
        (tmp_path / f"images/<u>{index}.txt").write_text(
            "".join(f"{class_id} 0.5 0.5 0.3 0.3\n" for class_id in range(class_count))
        )
    (tmp_path / "data.yaml").write_text(json.dumps({"val": "images", "names": names}))
    model, requirements = export(weights, include=["onnx"]).onnx, Requirements(min_class_map=100)
    validate_models(model, tmp_path / "data.yaml", requirements=requirements, output_dir=tmp_path)

    page = PageParser(run_browser(tmp_path / "val.html", "--dump-dom"))
    assert set(names) <= set(page.text) and any("<u>0.png" in text for text in page.text)
    assert not {"b", "i", "u", "script"} & set(page.tags)
    assert all(source.startswith(("data:image/", "#")) for source in page.sources)
    plots = [base64.b64decode(source.partition(",")[2]) for source in page.sources if "svg" in source[:20]]
    assert len(plots) == 3 and page.tags.count("img") == 3 + 2 * 2
    texts = [text.strip() for plot in plots for text in ElementTree.fromstring(plot).itertext()]
    assert class_count > 1 or MARKUP in texts
    assert ElementTree.parse(tmp_path / "val.xml").getroot().get("failures") == "1"
    assert "<b>" not in (markdown := (tmp_path / "val.md").read_text("utf-8")) and len(markdown) < 65_536
