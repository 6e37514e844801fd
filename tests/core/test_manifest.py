import json
from pathlib import Path

import pytest

from exporter.core.manifest import Manifest
from exporter.errors import InputError
from tests.support.checks import assert_contains

STORED = Path(__file__).parents[1] / "fixtures" / "manifest-1"


def test_stored_format_1_manifest_opens_whole():
    text = (STORED / "tiny.rtx.engine.json").read_text()
    assert_contains(json.loads(Manifest.from_json(text, "stored").to_json()), json.loads(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format_version": 99}', "Upgrade"), ('{"format_version": 1}', "damaged"), ('{"format_', "damaged")],
)
def test_unusable_manifest_is_named(text, message):
    with pytest.raises(InputError, match=rf"x\.json.*{message}"):
        Manifest.from_json(text, "x.json")
