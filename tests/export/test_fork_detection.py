"""A block whose forward pass differs from the trained one is simulated by patching ours."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from exporter.demo import WEIGHTS
from exporter.errors import InputError
from exporter.export import Int8, export
from exporter.export.batch_norm_check import check_batch_norm_statistics
from exporter.export.fitness_check import check_recorded_fitness
from exporter.model import blocks
from exporter.model.checkpoint import load_checkpoint
from exporter.parity.job import check_parity
from tests.parity.test_false_passes import make_matches
from tests.support.checkpoints import make_random_model, save_checkpoint, to_upstream
from tests.test_real_models import RANDOM_VARIANTS, TRAINED_CHECKPOINTS


def swap_c3_branches(block, x):
    return block.cv3(torch.cat([block.cv2(x), block.m(block.cv1(x))], 1))


def omit_shortcut(block, x):
    return block.cv2(block.cv1(x))


def list_images(directory, count):
    return sorted(path for path in directory.rglob("*") if path.suffix in (".jpg", ".png"))[:count]


def test_every_command_stops_at_the_first_mismatched_layer(tmp_path, shapes):
    """The fork's C3 divides its concatenation by 4, so its trained kernel is 4 times as large."""
    model, images = make_random_model(), shapes.parent / "images/train"
    model.network.model[2].cv3.conv.weight.data *= 4
    weights = save_checkpoint(tmp_path / "fork.pt", to_upstream(model))
    unchecked = export(weights, include=["onnx"]).onnx
    for run_command in (
        lambda: export(weights, source=images, include=["onnx"], output_dir="out"),
        lambda: export(weights, int8=Int8(calib=images), include=["onnx"], output_dir="out"),
        lambda: check_parity(weights, unchecked, source=images),
    ):
        with pytest.raises(InputError, match=r"from model\.2\.cv3\.bn on.*--trust-repo"):
            run_command()


@pytest.mark.slow
@pytest.mark.parametrize(("block", "forward"), [(blocks.C3, swap_c3_branches), (blocks.Bottleneck, omit_shortcut)])
@pytest.mark.parametrize(("name", "data"), [("official/yolov5n", "coco128"), ("user/crops_6cls", "crops")])
def test_changed_block_of_a_real_checkpoint_is_stopped(real, monkeypatch, name, data, block, forward):
    checkpoint = load_checkpoint(real / f"weights/{name}.pt")
    monkeypatch.setattr(block, "forward", forward)
    with pytest.raises(InputError, match=r"from model\.2\.cv3\.bn on"):
        check_batch_norm_statistics(checkpoint, list_images(real / data, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *TRAINED_CHECKPOINTS,
        "user/armposes_cls",
        "variants/seg_coco128",
        *(f"variants/{name}" for name in RANDOM_VARIANTS),
    ],
)
def test_no_unmodified_checkpoint_is_stopped_in_any_domain(real, shapes, name):
    """One image is the hardest case, since each further image can only lower a layer's deviation."""
    checkpoint, stopped = load_checkpoint(real / f"weights/{name}.pt"), []
    for directory in (*(real / data for data in ("coco128", "crops", "cornpest", "dota")), shapes.parent):
        (image,) = list_images(directory, 1)
        try:
            check_batch_norm_statistics(checkpoint, [image])
        except InputError as error:
            stopped.append(f"{image}: {error}")
    assert stopped == []


def test_only_a_gross_shortfall_of_the_recorded_fitness_stops():
    checkpoint = replace(load_checkpoint(WEIGHTS), fitness=0.8)
    with pytest.raises(InputError, match=r"fitness of 0\.800, but reaches 0\.0.*--trust-repo"):
        check_recorded_fitness(checkpoint, make_matches(40, 38), checkpoint.imgsz)
    check_recorded_fitness(checkpoint, make_matches(40, 25), checkpoint.imgsz)
    check_recorded_fitness(checkpoint, make_matches(4, 4), checkpoint.imgsz)
    check_recorded_fitness(checkpoint, make_matches(40, 38), (32, 32))


@pytest.mark.slow
@pytest.mark.parametrize("fitness", [0.75, np.float32(0.75), np.array([0.75])])
def test_gate_stops_a_checkpoint_far_below_its_recorded_fitness(tmp_path, shapes, fitness):
    tree = to_upstream(make_random_model(), load_checkpoint(WEIGHTS).names)
    weights = save_checkpoint(tmp_path / "last.pt", tree, best_fitness=fitness)
    with pytest.raises(InputError, match=r"records a fitness of 0\.750"):
        check_parity(weights, export(weights, include=["onnx"]).onnx, data=shapes)
