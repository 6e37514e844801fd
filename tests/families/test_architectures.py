import pytest
import torch

from exporter.families.yolov5.architectures import ARCHITECTURES
from exporter.model.checkpoint import load_checkpoint


def test_fused_yolov5n_has_published_parameter_count():
    architecture = ARCHITECTURES["yolov5n"]
    network = architecture.create_network(architecture.create_head(80)).fuse_batch_norm()
    assert sum(parameter.numel() for parameter in network.parameters()) == 1_867_405


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_level_shapes_match_strides(name):
    head = ARCHITECTURES[name].create_head(2)
    with torch.device("meta"):
        levels = ARCHITECTURES[name].create_network(head).eval()(torch.zeros(1, 3, 128, 192))
    assert [tuple(level.shape[1:]) for level in levels] == [(21, *grid) for grid in head.get_grid_sizes((128, 192))]


def test_yolov5n_matches_official_checkpoint(real):
    official = load_checkpoint(real / "weights/official/yolov5n.pt")
    network = ARCHITECTURES["yolov5n"].create_network(official.head).eval()
    network.load_state_dict(official.network.state_dict())
    images = torch.rand(1, 3, 64, 96)
    assert all(map(torch.equal, network(images), official.network(images)))
    assert official.head == ARCHITECTURES["yolov5n"].create_head(80)
