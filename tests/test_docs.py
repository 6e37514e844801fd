"""The manual's links lead somewhere, and its commands and Python examples run, among stand-ins for the user's files."""

import functools
import http.server
import importlib
import os
import re
import shlex
import shutil
import threading
from importlib.util import find_spec
from pathlib import Path

import cv2
import pytest
from click.testing import CliRunner

from exporter.demo import WEIGHTS
from exporter.demo.dataset import write_dataset
from exporter.demo.shapes import draw_scene
from exporter.export import export
from exporter.runtime import Detector
from exporter.training.job import ExecutionOptions, train
from exporter.training.settings import Settings
from tests.support.checks import run_python
from tests.support.videos import write_video

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "tests/fixtures/release-0.1.0/examples.md"]
COMMAND_PATTERN = r"yolo-(?:export|info|run|parity|train|val) "

NOT_RUN = {
    r"\bdocker ": "needs Docker",
    r"--self-test": "is run by tests/cli/test_info.py",
    r"://": "names a server or a camera",
    r"--source (\d|/dev/)": "needs a camera",
    r"^yolo-.*\.engine\b|^torchrun |\"cuda\"": "needs a GPU",
}
"""What matches is skipped, with this reason. Everything else must succeed."""
if not find_spec("tensorrt_rtx"):
    NOT_RUN[r"--include [a-z ]*engine"] = "needs TensorRT-RTX"

SAVE_FORK = """
import sys, torch
from unittest import mock
sys.modules["a_plotting_package_that_is_not_installed"] = mock.Mock()
from models.yolo import Model
torch.manual_seed(0)
torch.save(dict(model=Model().half(), opt=dict(imgsz=64)), "../best.pt")
"""


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def find_code_spans(page, pattern):
    return re.findall(rf"`({pattern}[^`\n]*)`", page.read_text(encoding="utf-8"))


def find_commands(page):
    """Yield groups that run in order: each shell block, and each inline command that names its weights."""
    for block in find_code_blocks(page, "sh"):
        lines = [" ".join(line.partition(" #")[0].split()) for line in block.replace("\\\n", "").splitlines()]
        yield [line for line in lines if re.search(rf"(^|\s){COMMAND_PATTERN}|\bdocker ", line)]
    yield from ([span] for span in find_code_spans(page, f"{COMMAND_PATTERN}--weights "))


def find_python_examples(page):
    """Yield each Python block, and each inline call that names a file."""
    yield from ([block] for block in find_code_blocks(page, "python"))
    for span in find_code_spans(page, r"exporter[\w.]+\(\""):
        yield [f"import {span.partition('(')[0].rpartition('.')[0]}; assert {span}"]


def make_cases(find_groups):
    """Return each group once. A line that cannot run here becomes a skipped case of its own."""
    unique_groups = {}
    for page in PAGES:
        for group in find_groups(page):
            reasons = {item: [reason for rule, reason in NOT_RUN.items() if re.search(rule, item)] for item in group}
            for item in filter(reasons.get, group):
                unique_groups.setdefault(
                    (item,), (page, [pytest.mark.skip(f"{reasons[item][0]}: {item.splitlines()[0]}")])
                )
            if rest := tuple(item for item in group if not reasons[item]):
                unique_groups.setdefault(rest, (page, []))
    return [
        pytest.param(group, marks=marks, id=f"{page.name}: {group[0].splitlines()[0]}")
        for group, (page, marks) in unique_groups.items()
    ]


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def import_command(name):
    return importlib.import_module(f"exporter.cli.{name.removeprefix('yolo-')}").main


@pytest.fixture(scope="session")
def example_files(tmp_path_factory):
    """Small files under the names that the pages use."""
    directory = tmp_path_factory.mktemp("manual")
    write_dataset(directory, train=range(2), val=range(100, 102))
    write_dataset(directory / "shapes", train=range(2), val=range(100, 102))
    for name in ("best.pt", "yolov5n.pt"):
        shutil.copy(WEIGHTS, directory / name)
    export(directory / "best.pt", include=["deepstream"])
    for seed, name in enumerate(["a.jpg", "b.jpg", *(f"images/{number}.jpg" for number in range(16))], 200):
        cv2.imwrite(str(directory / name), draw_scene(seed)[0])
    shutil.copy(directory / "best.onnx", directory / "deployed.onnx")
    for precision in ("fp16", "int8"):
        shutil.copy(WEIGHTS.with_name(f"demo-{precision}.onnx"), directory / f"best-{precision}.onnx")
    write_video(directory / "clip.mp4", 5, movflags="faststart")
    return directory


@pytest.fixture
def home(example_files, tmp_path, monkeypatch):
    """A copy of the stand-ins, as the working and home directory. The test process keeps its own allocator settings."""
    directory = shutil.copytree(example_files, tmp_path / "home")
    monkeypatch.chdir(directory)
    monkeypatch.setattr("exporter.training.memory.retain_freed_memory", lambda: None)
    monkeypatch.setenv("HOME", str(directory))
    return directory


@pytest.fixture
def url(home):
    """Of the clip, on a server of this test's own."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=home)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/clip.mp4"
        server.shutdown()


def create_fork(home):
    repo = shutil.copytree(ROOT / "tests/fork/repo", home / "my-yolov5")
    assert run_python(SAVE_FORK, cwd=repo).stderr == ""
    (home / "data.yaml").write_text("val: images/val\nnames: [plate, face]")
    for path in home.glob("labels/val/*.txt"):
        path.write_text(re.sub("(?m)^2", "1", path.read_text()))


def create_interrupted_run():
    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("data.yaml", Settings(weights="yolov5n.pt", epochs=2), machine=ExecutionOptions(on_epoch=stop))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in find_anchors(target)


def test_every_command_is_found_and_parses_even_if_it_cannot_run_here():
    lines = [line for page in PAGES for group in find_commands(page) for line in group]
    calls = [
        shlex.split(match[1])
        for line in lines
        if (match := re.search(rf"(^{COMMAND_PATTERN}.*|(?<= ){COMMAND_PATTERN}-.*)", line))
    ]
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert len(calls) >= len(re.findall(f"^{COMMAND_PATTERN}", text, re.MULTILINE)) > 20
    for name, *arguments in calls:
        import_command(name).make_context(name, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("lines", make_cases(find_commands))
def test_commands(lines, home):
    """As they are written, except that training lasts one epoch and INT8's mAP budget suits four held-out images."""
    if "--trust-repo" in lines[0]:
        create_fork(home)
    for line in lines:
        name, *arguments = map(os.path.expanduser, shlex.split(line))
        if "--int8" in arguments:
            write_dataset(home, train=range(16), val=[])
            arguments += ["--max-map-drop", "10"] if "--data" in arguments else []
        if "--resume" in arguments:
            create_interrupted_run()
        elif name == "yolo-train":
            arguments += ["--epochs", "1"]
        result = CliRunner().invoke(import_command(name), arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.mark.slow
@pytest.mark.parametrize("snippets", make_cases(find_python_examples))
def test_python_examples(snippets, url):
    """They may go on from a `detector` and a `url`."""
    exec(snippets[0], {"detector": Detector("best.onnx"), "url": url})
