import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

from exporter.cli.train import main
from exporter.core.hyperparameters import Hyperparameters
from exporter.demo import WEIGHTS
from exporter.demo.dataset import write_dataset
from exporter.errors import CheckError, InputError
from exporter.export import export
from exporter.families.yolov5 import training
from exporter.model.checkpoint import load_checkpoint
from exporter.runtime import Detector
from exporter.training.initial_model import create_initial_model
from exporter.training.job import ExecutionOptions, resume, train
from exporter.training.settings import Settings, read_hyperparameters
from exporter.training.state import read_last_checkpoint
from tests.support.checks import read_directory, run_command

TINY_SETTINGS = Settings(cfg="yolov5n", width=0.03, imgsz=64, epochs=3, batch_size=8, amp=False)
TINY_FLAGS = [
    "--cfg",
    "yolov5n",
    "--width",
    "0.03",
    "--imgsz",
    "64",
    "--batch-size",
    "8",
    "--no-amp",
    "--device",
    "cpu",
]
CPU_OPTIONS = ExecutionOptions(device="cpu")
FORMAT_1_CHECKPOINT = Path(__file__).parents[1] / "fixtures" / "checkpoint-1" / "last.pt"


def invoke_train_command(*arguments):
    """Run yolo-train in this process, without its process-wide allocator settings."""
    with mock.patch("exporter.training.memory.retain_freed_memory"):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def have_equal_weights(first, second):
    a, b = (torch.load(Path(directory) / "last.pt", weights_only=True) for directory in (first, second))
    pairs = [(a["weights"], b["weights"]), (a["training"]["learner"]["network"], b["training"]["learner"]["network"])]
    return all(
        torch.equal(first_state[name], second_state[name])
        for first_state, second_state in pairs
        for name in first_state
    )


def make_interrupting_options(epoch_number):
    def on_epoch(row):
        if row.epoch == epoch_number:
            raise KeyboardInterrupt

    return replace(CPU_OPTIONS, on_epoch=on_epoch)


@pytest.mark.slow
@pytest.mark.parametrize("amp", [False, True])
def test_training_learns_new_labels(shapes, tmp_path, amp):
    """Permute the class ids, so that the demo model must relearn them."""
    rotated = shutil.copytree(shapes.parent, tmp_path / "rotated")
    for path in rotated.glob("labels/*/*.txt"):
        path.write_text("".join(f"{(int(line[0]) + 1) % 3}{line[1:]}\n" for line in path.read_text().splitlines()))
    fast_settings = {"optimizer": "Adam", "hyp": Hyperparameters(lr0=0.1, lrf=1, warmup_bias_lr=0), "freeze": 24}
    settings = Settings(weights=str(WEIGHTS), imgsz=128, epochs=20, batch_size=4, amp=amp, **fast_settings)
    history = train(rotated / "data.yaml", settings, output_dir=tmp_path / "run", machine=CPU_OPTIONS).history
    assert history[-1].cls_loss < history[0].cls_loss / 2
    assert history[-1].map50 > history[0].map50 + 0.15


@pytest.mark.slow
def test_command_trains_model_that_exports_and_runs(shapes, tmp_path):
    result = run_command("yolo-train", "--data", shapes, "--weights", WEIGHTS, "--epochs", 2, "--output-dir", tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(map(str, read_directory(tmp_path))) == ["best.pt", "last.pt", "results.csv", "results.png"]
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 3
    for name in ("best.pt", "last.pt"):
        assert torch.load(tmp_path / name, weights_only=True)["format_version"] == 2
        report = export(tmp_path / name, include=["onnx"])
        assert (report.manifest.names, report.manifest.imgsz) == (("disc", "box", "triangle"), (160, 160))
        assert len(Detector(report.onnx)(shapes.parent / "images/val/100.png"))


def test_weights_depend_on_seed_but_not_on_worker_count(shapes):
    for name, seed, workers in (("a", 0, 0), ("b", 0, 2), ("c", 1, 0)):
        train(
            shapes,
            replace(TINY_SETTINGS, seed=seed, epochs=1),
            output_dir=name,
            machine=replace(CPU_OPTIONS, workers=workers),
        )
    assert have_equal_weights("a", "b")
    assert not have_equal_weights("a", "c")


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_resumed_run_equals_uninterrupted_run(shapes, optimizer):
    settings = replace(TINY_SETTINGS, optimizer=optimizer, batch_size=2)
    uninterrupted = train(shapes, settings, output_dir="uninterrupted", machine=CPU_OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        train(shapes, settings, machine=make_interrupting_options(1))
    resumed = resume(machine=CPU_OPTIONS)
    assert have_equal_weights("uninterrupted", resumed.folder)
    assert [replace(row, seconds=0) for row in resumed.history] == [
        replace(row, seconds=0) for row in uninterrupted.history
    ]


def test_interrupted_format_1_run_resumes_to_same_result_as_release_0_1_0(monkeypatch):
    """The expected values come from resuming the same file with release 0.1.0 (c5c8218) in FP32."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # the stored run has amp=None
    write_dataset(Path("shapes"), train=range(16), val=range(100, 104))
    Path("run").mkdir()
    shutil.copyfile(FORMAT_1_CHECKPOINT, "run/last.pt")
    _, initial_run, initial_state = read_last_checkpoint(FORMAT_1_CHECKPOINT)

    first, second = resume("run", machine=CPU_OPTIONS).history

    assert first == initial_run.history[0]
    assert [second.box_loss, second.obj_loss, second.cls_loss, second.lr] == pytest.approx(
        [0.0865999, 0.00983793, 0.0260148, 0.0001515], rel=0.01
    )
    _, final_run, final_state = read_last_checkpoint(Path("run/last.pt"))
    assert (final_run.finished, final_state["updates"]) == (True, 4)
    bias_change = final_state["network"]["model.24.m.0.bias"] - initial_state["network"]["model.24.m.0.bias"]
    assert float(bias_change.norm()) == pytest.approx(0.0224829, rel=0.01)  # depends on the stored momentum
    assert sorted(map(str, read_directory(Path("run")))) == ["best.pt", "last.pt", "results.csv", "results.png"]


@pytest.mark.slow
def test_killed_command_resumes_to_identical_weights(shapes):
    flags = ["--data", str(shapes), *TINY_FLAGS, "--epochs", "8", "--noval"]
    train(shapes, replace(TINY_SETTINGS, epochs=8, noval=True), output_dir="uninterrupted", machine=CPU_OPTIONS)
    with subprocess.Popen([Path(sys.executable).with_name("yolo-train"), *flags, "--output-dir", "killed"]) as process:
        while process.poll() is None and not Path("killed/last.pt").exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    result = invoke_train_command(*flags, "--output-dir", "killed", "--resume")
    assert "Epoch 8" in result.stdout
    assert have_equal_weights("uninterrupted", "killed")
    assert set(read_directory(Path("killed"))) == set(read_directory(Path("uninterrupted")))


def test_existing_run_rejects_new_run_and_mismatched_resume(shapes, tmp_path):
    moved = shutil.copytree(shapes.parent, tmp_path / "moved") / "data.yaml"
    with pytest.raises(KeyboardInterrupt):
        train(shapes, TINY_SETTINGS, output_dir="run", machine=make_interrupting_options(1))
    before = read_directory(Path("run"))
    (moved.parent / "labels/train/0.txt").write_text("0 0.5 0.5 0.2 0.2")
    for call, message in [
        (lambda: train(shapes, TINY_SETTINGS, output_dir="run"), "already holds a run"),
        (lambda: resume("run", epochs=9), "epochs was 3"),
        (lambda: resume("run", data=moved), "have changed"),
        (lambda: resume("run/best.pt"), "use --weights"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert read_directory(Path("run")) == before


def test_nan_loss_raises_and_keeps_resumable_checkpoint(shapes, monkeypatch):
    def inject_nan(row):
        original = training.by_slot
        monkeypatch.setattr(training, "by_slot", lambda *args: [level * torch.nan for level in original(*args)])

    with pytest.raises(CheckError, match=r"NaN.*epoch 2.*holds epoch 1"):
        train(shapes, TINY_SETTINGS, output_dir="run", machine=replace(CPU_OPTIONS, on_epoch=inject_nan))
    monkeypatch.setattr(training, "by_slot", sys.modules["exporter.training.loss"].by_slot)
    assert len(resume("run", machine=CPU_OPTIONS).history) == 3


@pytest.mark.slow
@pytest.mark.parametrize("generation", [None, "26"], ids=["yolov5", "two branches"])
def test_distributed_training_approximates_single_process(shapes, monkeypatch, anchor_free_weights, generation):
    weights = anchor_free_weights(generation) if generation else WEIGHTS
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch_flags = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--no-python"]
    flags = [
        "--data",
        shapes,
        "--weights",
        weights,
        "--optimizer",
        "SGD",
        "--epochs",
        2,
        "--batch-size",
        20,
        "--no-amp",
        "--device",
        "cpu",
    ]
    result = run_command("torchrun", *launch_flags, Path(sys.executable).with_name("yolo-train"), *flags)
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("Epoch 2"), result.stdout.count("2 x cpu")) == (1, 1)
    train(
        shapes,
        Settings(weights=weights, optimizer="SGD", epochs=2, batch_size=20, amp=False),
        output_dir="single",
        machine=CPU_OPTIONS,
    )
    initial, distributed, single_process = (
        torch.cat([parameter.flatten() for parameter in load_checkpoint(path).network.parameters()]).detach()
        for path in (weights, "runs/train/exp/last.pt", "single/last.pt")
    )
    # Only BatchNorm's statistics differ, so the weight updates must have similar direction and norm.
    assert torch.cosine_similarity(distributed - initial, single_process - initial, dim=0) > 0.8
    assert (distributed - initial).norm() / (single_process - initial).norm() == pytest.approx(1, abs=0.25)


def test_corrupt_image_is_skipped_and_invalid_label_exits_2(shapes, tmp_path):
    directory = shutil.copytree(shapes.parent, tmp_path / "data")
    (directory / "images/train/3.png").write_bytes(b"damaged")
    report = train(directory / "data.yaml", replace(TINY_SETTINGS, epochs=1), machine=CPU_OPTIONS)
    assert ["3.png" in failure for failure in report.failures] == [True]
    (directory / "labels/val/101.txt").write_text("0 0.5 0.5 0.1 0.1\n3 0.5 0.5 0.1 0.1\n")
    result = invoke_train_command("--data", directory / "data.yaml", "--output-dir", "refused")
    assert (result.exit_code, Path("refused").exists()) == (2, False)
    assert "101.txt:2: class 3" in result.stderr


def test_frozen_blocks_keep_their_weights(shapes):
    train(shapes, Settings(weights=str(WEIGHTS), epochs=1, freeze=10), output_dir="run", machine=CPU_OPTIONS)
    before, after = (load_checkpoint(path).network.model for path in (WEIGHTS, "run/last.pt"))
    assert torch.equal(before[9].cv1.conv.weight, after[9].cv1.conv.weight)
    assert not torch.equal(before[10].conv.weight, after[10].conv.weight)


def test_early_stopping_after_patience_epochs(shapes):
    diverging_hyperparameters = Hyperparameters(lr0=0.5, warmup_bias_lr=2)
    report = train(
        shapes,
        Settings(weights=str(WEIGHTS), epochs=30, patience=2, hyp=diverging_hyperparameters),
        machine=CPU_OPTIONS,
    )
    assert len(report.history) == report.best_epoch + 2 < 30


def test_new_head_keeps_box_objectness_and_same_name_class_weights():
    old = load_checkpoint(WEIGHTS).network.model[-1].m[1].weight.view(3, 8, -1)
    new = (
        create_initial_model(Settings(weights=str(WEIGHTS)), ("star", "disc"))[0]
        .network.model[-1]
        .m[1]
        .weight.view(3, 7, -1)
    )
    assert torch.equal(new[:, [0, 1, 2, 3, 4, 6]], old[:, :6])
    assert not any(torch.equal(new[:, 5], old[:, column]) for column in range(8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ghost", "transformer", "v3.1_bottleneckcsp", "v5.0_focus_spp", "p6", "ema_4anchors_unicode"]
)
def test_checkpoint_variant_fine_tunes_and_exports(real, shapes, name):
    settings = Settings(weights=str(real / f"weights/variants/{name}.pt"), imgsz=128, epochs=1, amp=False)
    report = train(shapes, settings, machine=CPU_OPTIONS)
    assert export(report.folder / "best.pt", include=["onnx"]).manifest.head.num_classes == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 0.1", "not a known"),
        ("lr0: fast", "must be a number"),
        ("mosaic: 2", "between 0"),
        ("copy_paste: 0.1", "not supp"),
    ],
)
def test_invalid_hyperparameter_error_names_file_and_problem(tmp_path, text, message):
    (tmp_path / "hyp.yaml").write_text("lr0: 1e-3\niou_t: 0.2\nperspective: 0.0")
    assert read_hyperparameters(tmp_path / "hyp.yaml") == Hyperparameters(lr0=0.001)
    (tmp_path / "hyp.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"hyp\.yaml: .*{message}"):
        read_hyperparameters(tmp_path / "hyp.yaml")


def test_fine_tuning_prints_the_starting_score_only_for_the_same_classes(shapes, tmp_path):
    other = tmp_path / "other.yaml"
    other.write_text(f"path: {shapes.parent}\ntrain: images/train\nval: images/val\nnames: [a, b, c]")
    for data, expected_count in ((shapes, 1), (other, 0)):
        messages = []
        machine = ExecutionOptions(on_message=lambda *message, messages=messages: messages.append(message))
        train(data, Settings(weights=str(WEIGHTS), epochs=1), machine=machine)
        scores = [float(text.rpartition(" ")[2]) for topic, text in messages if topic == "Start"]
        assert len(scores) == expected_count and all(score > 0.5 for score in scores)
