import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from exporter.errors import InputError
from exporter.model.checkpoint import load_checkpoint
from exporter.model.native_format import serialize_checkpoint
from exporter.model.operators import apply_attention
from tests.support.anchor_free import GENERATIONS, make_random_detector, save_package_checkpoint, to_package_tree
from tests.support.checkpoints import NAMES, Model, make_foreign_class

IMAGES = np.random.default_rng(0).random((2, 3, 64, 96), np.float32)


def predict_directly(model):
    with torch.no_grad():
        return np.stack(
            model.head.decode_batch([logits.numpy() for logits in model.network(torch.from_numpy(IMAGES))])[0]
        )


@pytest.mark.parametrize("generation", GENERATIONS)
def test_pickled_and_native_checkpoints_give_the_saved_network(anchor_free_weights, generation, tmp_path):
    model, checkpoint = make_random_detector(generation), load_checkpoint(anchor_free_weights(generation))
    assert (checkpoint.head, checkpoint.names, checkpoint.imgsz) == (model.head, tuple(NAMES), (128, 128))
    (tmp_path / "native.pt").write_bytes(serialize_checkpoint(checkpoint))
    for loaded in (checkpoint, load_checkpoint(tmp_path / "native.pt")):
        np.testing.assert_array_equal(loaded.predict(IMAGES), predict_directly(model))


@pytest.mark.parametrize("generation", ["v9", "v10"])
def test_fused_checkpoint_gives_the_unfused_result(generation, tmp_path):
    model = make_random_detector(generation)
    tree = to_package_tree(Model(model.network.fuse_batch_norm(), model.head)).float()
    checkpoint = load_checkpoint(save_package_checkpoint(tmp_path / "fused.pt", tree))
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in checkpoint.network.modules())
    np.testing.assert_allclose(checkpoint.predict(IMAGES), predict_directly(model), rtol=0.02, atol=0.05)
    fused_model = Model(model.network.fuse_batch_norm(), model.head)
    np.testing.assert_allclose(predict_directly(fused_model), predict_directly(model), atol=1e-3)


def test_head_without_its_ordinary_branch_is_one_to_one(anchor_free_weights, tmp_path):
    tree = to_package_tree(make_random_detector("26"))
    tree.model[-1].cv2 = tree.model[-1].cv3 = None
    checkpoint, whole = (
        load_checkpoint(save_package_checkpoint(tmp_path / "x.pt", tree)),
        load_checkpoint(anchor_free_weights("26")),
    )
    branch = whole.head.family.select_one_to_one_branch(whole)
    assert (checkpoint.head, checkpoint.head.is_one_to_one, whole.head.is_one_to_one) == (branch.head, True, False)
    np.testing.assert_array_equal(checkpoint.predict(IMAGES), branch.predict(IMAGES))
    assert np.abs(branch.predict(IMAGES) - whole.predict(IMAGES)).max() > 1


def test_unfinished_run_of_2023_with_loss_objects_loads_its_ema(tmp_path):
    model = make_random_detector()
    tree = to_package_tree(model, old_paths=True)
    tree.args = make_foreign_class("ultralytics.yolo.utils.IterableSimpleNamespace", SimpleNamespace)(imgsz=96, box=5.0)
    tree.criterion = make_foreign_class("ultralytics.yolo.utils.loss.v8DetectionLoss", object)()
    tree.criterion.bce, tree.criterion.device = nn.BCEWithLogitsLoss(), torch.device("cpu")
    checkpoint = load_checkpoint(save_package_checkpoint(tmp_path / "x.pt", None, ema=tree, train_args=None))
    assert (checkpoint.weights, checkpoint.imgsz, checkpoint.loss.box, checkpoint.loss.dfl) == ("ema", (96, 96), 5, 1.5)
    np.testing.assert_array_equal(checkpoint.predict(IMAGES), predict_directly(model))


def set_class(module, name):
    module.__class__ = make_foreign_class(f"ultralytics.nn.modules.{name}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda layers: set_class(layers[-1], "head.RTDETRDecoder"), "an RT-DETR model: its head, RTDETRDecoder"),
        (lambda layers: set_class(layers[-1], "head.WorldDetect"), "a YOLO-World model"),
        (lambda layers: set_class(layers[-1], "head.YOLOEDetect"), "a YOLOE model"),
        (lambda layers: set_class(layers[3], "conv.CBAM"), "not supported: ultralytics.nn.modules.conv.CBAM"),
        (lambda layers: layers[3].add_module("qk", copy.deepcopy(layers[0])), "model.3 .* also has qk$"),
        (lambda layers: layers[-1].dfl.conv.weight.data.mul_(2), r"its bins have the values \[0.0, 2.0"),
        (lambda layers: setattr(layers[-1], "cv3", None), "each branch must end in a convolution"),
        (lambda layers: layers[-1].cv3[1].__setitem__(2, nn.Conv2d(16, 5, 1)), r"\[64, 64, 64, 3, 5, 3\] output"),
        (lambda layers: layers[-1].stride.mul_(2), "stores strides"),
    ],
)
def test_unsupported_model_is_rejected_with_cause(change, cause, tmp_path):
    tree = to_package_tree(make_random_detector())
    change(tree.model)
    with pytest.raises(InputError, match=cause):
        load_checkpoint(save_package_checkpoint(tmp_path / "x.pt", tree))


@pytest.mark.parametrize("area_count", [1, 4])
def test_attention_equals_its_definition(area_count):
    head_count, key_dim, value_dim, cell_count = 2, 2, 3, 12
    qkv = torch.randn(1, head_count * (2 * key_dim + value_dim), 2, 6, generator=torch.Generator().manual_seed(0))
    attended, values = (
        tensor.reshape(head_count, value_dim, -1)
        for tensor in apply_attention(qkv, head_count, key_dim, value_dim, 0.7, area_count)
    )
    for head, channels in enumerate(qkv.reshape(head_count, -1, cell_count)):
        query, key, value = channels.split([key_dim, key_dim, value_dim])
        torch.testing.assert_close(values[head], value)
        for cell in range(cell_count):
            area = [
                other
                for other in range(cell_count)
                if other * area_count // cell_count == cell * area_count // cell_count
            ]
            weights = torch.stack([0.7 * query[:, cell] @ key[:, other] for other in area]).softmax(0)
            torch.testing.assert_close(attended[head, :, cell], value[:, area] @ weights)
