"""Load the pickled module tree that the `ultralytics` package saves as a checkpoint."""

from dataclasses import replace
from typing import Any

from exporter.core.class_names import parse_stored_names
from exporter.core.input_spec import ANTIALIASED_CROP
from exporter.families.anchor_free.classes import BODY_BLOCKS, MODEL_CLASSES
from exporter.families.anchor_free.head import LOSS_GAINS, AnchorFreeHead
from exporter.families.anchor_free.head_layer import Detect
from exporter.families.anchor_free.head_loading import infer_head, rebuild_head
from exporter.model.input_channels import adapt_to_rgb, check_channel_normalization
from exporter.model.network import Network
from exporter.model.rebuild import (
    ModifiedModelError,
    UnsupportedModelError,
    check_module_unmodified,
    check_size,
    get_children,
    rebuild_module,
    resolve_sources,
)
from exporter.model.trained import Checkpoint
from exporter.model.training_metadata import TrainingMetadata, make_checkpoint, read_transforms, select_weights
from exporter.model.unpickler import PickledObject


def load_package_checkpoint(content: object, sha256: str, ema: bool) -> Checkpoint | None:
    """Build the model from the unpickled `content`, or return None if it holds no model of the package."""
    entries, weights = select_weights(content, ema)
    model = entries.get(weights)
    if not isinstance(model, PickledObject) or model.kind not in MODEL_CLASSES:
        return None
    try:
        network, head_record = _rebuild_network(model)
        remarks = adapt_to_rgb(network)
        head = infer_head(network, head_record)
    except ModifiedModelError as error:  # without the advice to use --trust-repo, which takes YOLOv5 forks only
        raise UnsupportedModelError(str(error)) from None
    options, transforms = (
        _read_options(model.state.get("args")) | _read_options(entries.get("train_args")),
        read_transforms(model),
    )
    metadata = TrainingMetadata(
        weights, parse_stored_names(model.state.get("names")), options, LOSS_GAINS | options, transforms
    )
    checkpoint = make_checkpoint(network, head, metadata, sha256, remarks)
    if not head.strides and not any("h" in transform for transform in transforms):  # early releases crop as YOLOv5 does
        input_spec = (
            replace(checkpoint.preprocessing, resize=ANTIALIASED_CROP.resize) if transforms else ANTIALIASED_CROP
        )
        checkpoint = replace(checkpoint, preprocessing=input_spec)
    check_channel_normalization(checkpoint.preprocessing, remarks)
    if entries.get("modelopt"):
        checkpoint.notes.append("The checkpoint's ranges from quantization-aware training are not used")
    return checkpoint


def select_one_to_one_branch(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return a model that shares the layers of `checkpoint` and has only its one-to-one branch, if there is one."""
    layers: list[Any] = list(checkpoint.network.model)
    if not checkpoint.head.strides or not (branches := layers[-1].get_branches(one_to_one=True)):
        return None
    assert isinstance(checkpoint.head, AnchorFreeHead)
    network = Network([*layers[:-1], Detect(**branches, proto=layers[-1].proto)], checkpoint.network.sources).eval()
    return replace(checkpoint, network=network, head=replace(checkpoint.head, is_one_to_one=True))


def _read_options(stored: object) -> dict[str, Any]:
    return stored.state if isinstance(stored, PickledObject) else stored if isinstance(stored, dict) else {}


def _rebuild_network(model: PickledObject) -> tuple[Network, PickledObject]:
    """Return the network, and the record of its head."""
    check_module_unmodified(model, "the model", {"model"})
    check_size(model)
    *body, last_layer = get_children(get_children(model)["model"]).values()
    layers = [rebuild_module(layer, f"model.{index}", BODY_BLOCKS) for index, layer in enumerate(body)]
    layers.append(rebuild_head(last_layer, f"model.{len(body)}"))
    return Network(layers, resolve_sources([*body, last_layer])).eval(), last_layer
