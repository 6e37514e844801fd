import dataclasses
import json
import re
from xml.etree import ElementTree

import cv2
import pytest

from exporter.demo import WEIGHTS
from exporter.model.checkpoint import load_checkpoint
from exporter.model.native_format import serialize_checkpoint
from exporter.parity.job import check_parity
from exporter.system.ownership import hash_file
from tests.support.browser import PageParser, run_browser

NAMES = ("=1+1 | `x`", 'café, "noir" & ../x', "<b>\x1b<script>document.title='ran'</script>")
ESCAPED_NAMES = [name.replace("\x1b", r"\x1b") for name in NAMES]


@pytest.fixture(scope="module")
def reports(demo_onnx, shapes, tmp_path_factory):
    """The reports of a failed run, for a checkpoint whose class names need escaping."""
    directory = tmp_path_factory.mktemp("reports")
    (directory / "named.pt").write_bytes(
        serialize_checkpoint(dataclasses.replace(load_checkpoint(WEIGHTS), names=NAMES))
    )
    check_parity(directory / "named.pt", demo_onnx, data=shapes, output_dir=directory, cache=False)
    return directory


def test_json_contains_every_stage_and_unescaped_names(reports):
    content = json.loads((reports / "parity.json").read_text())
    assert (content["passed"], content["culprit"]) == (False, "Contract")
    assert [stage["status"] for stage in content["stages"]] == ["failed"] + ["passed"] * 5
    assert tuple(row[0] for row in content["stages"][5]["tables"][2]["rows"]) == NAMES


def test_junit_has_a_case_per_stage(reports, demo_onnx, tmp_path):
    suite = ElementTree.parse(reports / "parity.xml").getroot()
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("6", "1", "0")
    assert NAMES[1] in suite.find("testcase/failure").text
    check_parity(WEIGHTS, demo_onnx, output_dir=tmp_path)
    skipped = ElementTree.parse(tmp_path / "parity.xml").findall("testcase[skipped]")
    assert {"Training loss", "mAP"} <= {case.get("name") for case in skipped}


def test_markdown_table_escapes_names(reports):
    rows = [line for line in (reports / "parity.md").read_text().splitlines() if line.startswith("|")]
    assert [len(re.findall(r"(?<!\\)\|", row)) for row in rows] == [4] * 8
    assert r"\<b\>" in rows[2]


def test_html_is_self_contained_starts_with_verdict_and_escapes_names(reports, tmp_path):
    page = PageParser(run_browser(reports / "parity.html", "--dump-dom"))
    assert page.text.count("FAILED at stage 1: Contract") == 2
    assert page.tags.index("h1") < page.tags.index("table")
    assert not {"b", "script"} & set(page.tags)
    assert set(ESCAPED_NAMES) <= set(page.text)
    assert page.tags.count("img") == 2 + 3 * 6
    assert all(source.startswith(("data:image/", "#")) for source in page.sources)
    run_browser(reports / "parity.html", f"--screenshot={tmp_path}/page.png", "--window-size=1100,400")
    is_red = (cv2.imread(str(tmp_path / "page.png")) == (0x1E, 0x26, 0xB3)).all(axis=2)
    assert is_red[:120].sum() > 1000


@pytest.mark.parametrize("suffix", ["json", "xml", "md", "html"])
def test_report_identifies_the_run(reports, suffix):
    text = (reports / f"parity.{suffix}").read_text()
    provenance = json.loads((reports / "parity.json").read_text())["provenance"]
    assert hash_file(reports / "named.pt") in text and provenance["Date"] in text
    assert re.search(r"\d+ images, \d+ labels", text) and "confidence 0.25, NMS at IoU 0.45" in text
