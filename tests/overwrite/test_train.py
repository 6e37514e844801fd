import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from exporter.demo import WEIGHTS
from exporter.errors import InputError
from exporter.training.job import resume, train
from tests.support.checks import read_directory
from tests.support.outputs import append_text, assert_refused, list_names
from tests.training.test_job import (
    CPU_OPTIONS,
    TINY_FLAGS,
    TINY_SETTINGS,
    invoke_train_command,
    make_interrupting_options,
)

ONE_EPOCH = replace(TINY_SETTINGS, epochs=1)


@pytest.fixture(scope="module")
def interrupted_run(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stopped")
    with pytest.raises(KeyboardInterrupt):
        train(shapes, replace(TINY_SETTINGS, epochs=2), output_dir=directory, machine=make_interrupting_options(1))
    return directory


@pytest.fixture
def run_directory(interrupted_run):
    return shutil.copytree(interrupted_run, Path("out"))


@pytest.mark.parametrize("name", ["results.csv", "results.png"])
def test_upstream_results_file_is_not_overwritten(shapes, tmp_path, name):
    (tmp_path / name).write_text("epoch, train/box_loss\n0, 0.1\n")
    assert_refused(partial(train, shapes, ONE_EPOCH, output_dir=tmp_path, machine=CPU_OPTIONS), tmp_path, name)


def test_command_replaces_run_with_overwrite(shapes, run_directory):
    before = (run_directory / "last.pt").read_bytes()
    result = invoke_train_command(
        "--data", shapes, *TINY_FLAGS, "--epochs", 1, "--output-dir", run_directory, "--overwrite"
    )
    assert result.exit_code == 0, result.stderr
    assert (run_directory / "last.pt").read_bytes() != before


def test_overwrite_leaves_no_file_of_the_earlier_run(shapes, run_directory):
    (run_directory / "results.png").touch()
    with pytest.raises(KeyboardInterrupt):
        train(
            shapes,
            replace(TINY_SETTINGS, noval=True),
            output_dir=run_directory,
            machine=make_interrupting_options(1),
            overwrite=True,
        )
    assert list_names(run_directory) == ["last.pt", "results.csv"]


def test_two_trainings_cannot_share_a_directory(shapes):
    messages = []

    def start_second_training(topic, text):
        if topic == "Model":
            with pytest.raises(InputError) as error:
                train(shapes, ONE_EPOCH, output_dir="out", machine=CPU_OPTIONS)
            messages.append(str(error.value))

    train(shapes, ONE_EPOCH, output_dir="out", machine=replace(CPU_OPTIONS, on_message=start_second_training))
    assert ["another training" in message for message in messages] == [True]
    assert len(read_directory(Path("out"))) == 4


@pytest.mark.parametrize("name", ["results.csv", "best.pt"])
def test_resuming_over_an_edited_file_needs_overwrite(run_directory, name):
    if name == "best.pt":
        shutil.copy(WEIGHTS, run_directory / name)
    else:
        append_text(run_directory / name)
    assert_refused(partial(resume, run_directory, machine=CPU_OPTIONS), run_directory, name)
    assert len(resume(run_directory, machine=CPU_OPTIONS, overwrite=True).history) == 2


def test_resuming_a_copy_does_not_replace_a_later_last_pt(run_directory):
    shutil.copy(run_directory / "last.pt", run_directory / "epoch1.pt")
    resume(run_directory, machine=CPU_OPTIONS)
    assert_refused(partial(resume, run_directory / "epoch1.pt", machine=CPU_OPTIONS), run_directory, "last.pt")
