from dataclasses import replace

import numpy as np
import pytest
import torch

from exporter.core.hyperparameters import Hyperparameters, LossSettings
from exporter.core.letterbox import Letterbox, to_tensor
from exporter.core.progress import ignore_progress
from exporter.data.dataset import load_dataset
from exporter.data.images import read_image
from exporter.export import export
from exporter.families.anchor_free import assignment
from exporter.families.anchor_free.assignment import ONE_TO_MANY, ONE_TO_ONE, AssignmentRule, assign_cells
from exporter.families.anchor_free.head import LOSS_GAINS, AnchorFreeHead
from exporter.families.anchor_free.loss import compute_branch_loss
from exporter.families.anchor_free.training import AnchorFreeRecipe
from exporter.model.checkpoint import load_checkpoint
from exporter.parity.case import Case
from exporter.training.image_cache import ImageCache
from exporter.training.job import resume, train
from exporter.training.loss import compute_ciou
from exporter.training.settings import Settings
from exporter.training.state import read_last_checkpoint
from exporter.training.validate import validate_network
from tests.training.test_job import CPU_OPTIONS, have_equal_weights, make_interrupting_options

HEAD = AnchorFreeHead((8, 16, 32), 3, 16)


def assign_slowly(boxes, scores, labels, points, rule):
    """Return each positive cell of one image with its label and class target, step by step as the rule is defined."""
    overlap, alignment = torch.zeros(2, len(labels), len(points))
    for index, (_, class_id, *box) in enumerate(labels.tolist()):
        box = torch.tensor(box)
        is_inside = ((points - box[:2]).abs() < box[2:].clamp(min=16) / 2).all(dim=1)
        overlap[index] = compute_ciou(box.expand_as(boxes), boxes).clamp(min=0) * is_inside
        alignment[index] = scores[:, int(class_id)] ** 0.5 * overlap[index] ** 6
    claims = {}
    for index, values in enumerate(alignment):
        for cell in values.argsort(descending=True)[: rule.cell_count].tolist():
            if values[cell] > 0:
                claims.setdefault(cell, []).append(index)
    owners = {
        cell: indices[0] if len(indices) == 1 else int(overlap[:, cell].argmax()) for cell, indices in claims.items()
    }
    targets = {}
    for index in set(owners.values()):
        cells = [cell for cell, owner in owners.items() if owner == index]
        if rule.keeps_best_only:
            cells = [max(cells, key=lambda cell: alignment[index, cell])]
        scale = overlap[index, cells].max() / (alignment[index, cells].max() + 1e-9)
        targets |= {cell: (index, float(alignment[index, cell] * scale)) for cell in cells}
    return targets


@pytest.mark.parametrize("rule", [ONE_TO_MANY, ONE_TO_ONE], ids=str)
@pytest.mark.parametrize("pairs_per_chunk", [1000, 1 << 22])
@pytest.mark.parametrize("seed", range(3))
def test_assignment_equals_the_definition(monkeypatch, rule, pairs_per_chunk, seed):
    monkeypatch.setattr(assignment, "_MAX_PAIRS_PER_CHUNK", pairs_per_chunk)
    torch.manual_seed(seed)
    points = torch.from_numpy(np.multiply(*HEAD.make_grid((64, 96))))
    boxes = torch.cat([points + 4 * torch.randn(2, *points.shape), 6 + 40 * torch.rand(2, *points.shape)], dim=2)
    scores, images = torch.rand(2, len(points), 3), torch.arange(24) // 12
    labels = torch.column_stack([images, torch.randint(3, (24,)), 60 * torch.rand(24, 2), 5 + 40 * torch.rand(24, 2)])
    cells = assign_cells(boxes, scores, labels, points, HEAD, rule)
    for image in range(2):
        expected = assign_slowly(boxes[image], scores[image], labels[images == image], points, rule)
        in_image = cells.image_index == image
        assert cells.row_index[in_image].tolist() == sorted(expected) != []
        assert (cells.label_index[in_image] - 12 * image).tolist() == [expected[cell][0] for cell in sorted(expected)]
        np.testing.assert_allclose(cells.class_target[in_image], [expected[cell][1] for cell in sorted(expected)], 1e-4)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("v8", ONE_TO_MANY),
        ("v10_one2one_top1", AssignmentRule(1)),
        ("26_one2many", ONE_TO_MANY),
        ("26_one2one", ONE_TO_ONE),
    ],
)
def test_assignment_and_loss_match_the_package(real, name, rule):
    golden = {
        key.partition(".")[2]: array
        for key, array in np.load(real / "golden/families/assignment.npz").items()
        if key.startswith(f"{name}.")
    }
    box_logits, class_logits = (torch.from_numpy(golden[key]).T[None] for key in ("box_logits", "class_logits"))
    head = replace(HEAD, num_classes=class_logits.shape[1], bin_count=box_logits.shape[1] // 4)
    labels = torch.nn.functional.pad(torch.from_numpy(golden["labels"]), (1, 0))
    terms, cells = compute_branch_loss(
        box_logits, class_logits, labels, head, (160, 256), rule, LossSettings(**LOSS_GAINS)
    )
    assert cells.row_index.tolist() == np.flatnonzero(golden["positive"]).tolist()
    assert cells.label_index.tolist() == golden["label_index"][golden["positive"]].tolist()
    np.testing.assert_allclose(cells.class_target, golden["class_target"][golden["positive"]], atol=1e-5)
    np.testing.assert_allclose(terms, golden["box_cls_dfl"], rtol=1e-4)


@pytest.mark.parametrize("label_count", [0, 1])
def test_every_parameter_gets_a_gradient_and_the_one_to_one_branch_stops_at_the_features(
    anchor_free_weights, label_count
):
    model = load_checkpoint(anchor_free_weights("v10"))
    outputs = model.network.train()(torch.rand(2, 3, 64, 64))
    stem_weight = model.network.model[0].conv.weight
    assert torch.autograd.grad(sum(map(torch.sum, outputs[6:])), stem_weight, allow_unused=True, retain_graph=True) == (
        None,
    )
    labels = torch.tensor([[1, 2, 0.5, 0.5, 0.4, 0.4]])[:label_count]
    terms = AnchorFreeRecipe().compute_loss(outputs, labels, model, 0.5)
    terms.sum().backward()
    assert (terms > 0).tolist() == [bool(label_count), True, bool(label_count)]
    assert all(parameter.grad.isfinite().all() for parameter in model.network.parameters())


def test_new_classes_keep_the_weights_of_those_with_the_same_name(anchor_free_weights):
    model, images = (
        load_checkpoint(anchor_free_weights("26")),
        np.random.default_rng(0).random((1, 3, 64, 64), np.float32),
    )

    def predict_branches(model):
        return np.concatenate(
            [model.predict(images), model.head.family.select_one_to_one_branch(model).predict(images)]
        )

    before = predict_branches(model)
    after = predict_branches(AnchorFreeRecipe().replace_classes(model, {1: 2}, ("fish", "bird")))
    np.testing.assert_allclose(after[:, [0, 1, 2, 3, 5]], before[:, [0, 1, 2, 3, 6]], atol=1e-6)
    assert after[:, 4].max() < 0.05


@pytest.mark.parametrize(
    ("given", "image_count", "expected"),
    [
        ({}, 300, ("AdamW", 0.001, 7.5, 10)),
        ({}, 100_000, ("SGD", 0.01, 7.5, 10)),
        ({"hyp": Hyperparameters(lr0=0.01, box=0.05, close_mosaic=0)}, 300, ("AdamW", 0.01, 0.05, 0)),
    ],
)
def test_family_defaults_replace_only_omitted_settings(given, image_count, expected):
    settings = AnchorFreeRecipe().apply_defaults(Settings(**given), 6, image_count)
    assert (settings.optimizer, settings.hyp.lr0, settings.hyp.box, settings.hyp.close_mosaic) == expected


@pytest.mark.parametrize("generation", ["v8", "26"])
def test_resumed_run_equals_uninterrupted_run_and_exports(anchor_free_weights, shapes, generation):
    hyp = Hyperparameters(close_mosaic=1)
    settings = Settings(weights=anchor_free_weights(generation), imgsz=64, epochs=2, batch_size=8, amp=False, hyp=hyp)
    report = train(shapes, settings, output_dir="whole", machine=CPU_OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        train(shapes, settings, output_dir="parts", machine=make_interrupting_options(1))
    resume("parts", machine=CPU_OPTIONS, hyp=hyp)
    assert have_equal_weights("whole", "parts")
    assert (report.folder / "results.csv").read_text().startswith("epoch,box_loss,cls_loss,dfl_loss,lr,")
    assert read_last_checkpoint(report.folder / "last.pt")[1].settings.optimizer == "AdamW"
    manifest = export(report.folder / "best.pt", include=["onnx"], end2end=generation == "26").manifest
    assert (manifest.names, manifest.ends_in_top_k) == (("disc", "box", "triangle"), generation == "26")


@pytest.mark.slow
@pytest.mark.parametrize("generation", ["v8", "26"])
def test_loss_teaches_every_branch_to_detect(anchor_free_weights, shapes, generation):
    samples, size = load_dataset(shapes, "train").samples[:4], (96, 96)
    images = [read_image(sample.image) for sample in samples]
    cases = (
        Case(sample, Letterbox.from_sizes(image.shape[:2], size), True)
        for sample, image in zip(samples, images, strict=True)
    )
    labels = torch.cat([case.labels.index_fill(1, torch.tensor(0), index) for index, case in enumerate(cases)])
    model, tensor = load_checkpoint(anchor_free_weights(generation)), torch.from_numpy(to_tensor(images, size))
    optimizer = torch.optim.Adam(model.network.parameters(), 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        AnchorFreeRecipe().compute_loss(model.network.train()(tensor), labels, model, 0.5).sum().backward()
        optimizer.step()
    for branch in filter(None, [model, model.head.family.select_one_to_one_branch(model)]):
        image_cache = ImageCache(samples, size[0], 0, ignore_progress)
        assert validate_network(branch.network, branch.head, image_cache, 4, ignore_progress).map50 > 0.8
