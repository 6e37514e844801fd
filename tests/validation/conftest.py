from dataclasses import replace

import pytest

from exporter.demo import WEIGHTS
from exporter.demo.dataset import write_dataset
from exporter.export import export
from exporter.model.checkpoint import load_checkpoint
from exporter.model.native_format import serialize_checkpoint


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("val"), train=range(1), val=range(100, 140))


@pytest.fixture(scope="session")
def export_variant(tmp_path_factory):
    """Returns the demo model's export after `change` has edited the weights and biases of its head."""

    def export_changed(change, names=None):
        checkpoint, path = load_checkpoint(WEIGHTS), tmp_path_factory.mktemp("variant") / "variant.pt"
        for conv in checkpoint.network.model[-1].m:
            change(conv.weight.data.view(3, 8, -1), conv.bias.data.view(3, 8))
        path.write_bytes(serialize_checkpoint(replace(checkpoint, names=names or checkpoint.names)))
        return export(path, include=["onnx"]).onnx

    return export_changed
