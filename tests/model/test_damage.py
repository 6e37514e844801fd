"""Damaged and oversized checkpoints raise `InputError`: never another exception, a hang or code execution."""

import contextlib
import io
import pickle
import pickletools
import re
import struct
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from exporter.errors import InputError
from exporter.evaluation.known_answer import make_probe_input
from exporter.families.yolov5.head import Yolov5Head
from exporter.model import limits
from exporter.model.checkpoint import load_checkpoint
from exporter.model.network import Detect, Network
from tests.support.checkpoints import NAMES, Model, save_checkpoint, to_upstream

HEAD = Yolov5Head((8,), (((9, 9),),), 3)


def make_minimal_tree(*layers):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.SiLU(), *layers)
    network = Network([body, Detect(nn.ModuleList([nn.Conv2d(4, 8, 1)]))], [-1, [0]])
    return to_upstream(Model(network, HEAD))


@pytest.fixture(scope="module")
def valid_path(tmp_path_factory):
    path = save_checkpoint(tmp_path_factory.mktemp("damage") / "valid.pt", make_minimal_tree())
    assert_equals_original(load_checkpoint(path))
    return path


def rewrite_pickle(valid_path, change):
    """Apply `change` to the pickle and rewrite the archive, so that its checksums are valid."""
    file = io.BytesIO()
    with zipfile.ZipFile(valid_path) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(source.read(name)) if name.endswith("data.pkl") else source.read(name))
    valid_path.with_name("changed.pt").write_bytes(file.getvalue())
    return valid_path.with_name("changed.pt")


def apply_edits(data, edits):
    for position, length, replacement in edits:
        start = int(position * len(data))
        data = data[:start] + replacement + data[start + length :]
    return data


def load_or_check_error(path):
    """Return a self-consistent checkpoint, or None after checking that the error names the file and a cause."""
    try:
        checkpoint = load_checkpoint(path)
    except InputError as error:
        assert re.fullmatch(rf"{re.escape(str(path))}: \S.{{10,4000}}", str(error), re.DOTALL)
        return None
    assert len(checkpoint.names) == checkpoint.head.num_classes == 3
    assert all(tensor.isfinite().all() for tensor in checkpoint.network.state_dict().values())
    outputs = checkpoint.compute_outputs(make_probe_input((256, 256)))
    assert [output.shape[1:] for output in outputs] == checkpoint.head.get_output_shapes((256, 256))
    return checkpoint


def get_stored_tensors():
    return {name: tensor for name, tensor in make_minimal_tree().float().state_dict().items() if "anchors" not in name}


def assert_equals_original(checkpoint):
    assert (checkpoint.head, checkpoint.names, checkpoint.imgsz) == (HEAD, tuple(NAMES), (128, 128))
    torch.testing.assert_close(dict(checkpoint.network.state_dict()), get_stored_tensors(), rtol=0, atol=0)


EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=3)
VALUES = st.sampled_from([None, -1, 0, 2**31, 2**70, 1e30, float("nan"), "", "x", (), (0, 0), (10**6,) * 2, [], {}])


@given(EDITS)
def test_damaged_file_is_rejected_or_loads_unchanged(valid_path, edits):
    valid_path.with_name("changed.pt").write_bytes(apply_edits(valid_path.read_bytes(), edits))
    if checkpoint := load_or_check_error(valid_path.with_name("changed.pt")):
        assert_equals_original(checkpoint)


def test_flipped_weight_bit_is_rejected(valid_path):
    data = bytearray(valid_path.read_bytes())
    data[data.index(make_minimal_tree().model[0][0].weight.detach().numpy().tobytes())] ^= 1
    valid_path.with_name("changed.pt").write_bytes(data)
    with pytest.raises(InputError, match=r"damaged.*Bad CRC-32"):
        load_checkpoint(valid_path.with_name("changed.pt"))


@given(EDITS)
def test_damaged_pickle_is_rejected_or_loads_consistently(valid_path, edits):
    load_or_check_error(rewrite_pickle(valid_path, lambda data: apply_edits(data, edits)))


@settings(max_examples=300)
@given(st.integers(0, 10**6), VALUES)
def test_replaced_number_is_rejected_or_loads_stored_weights(valid_path, selector, value):
    def change(data):
        operations = list(pickletools.genops(data))
        number_indices = [
            index
            for index, (opcode, *_) in enumerate(operations)
            if opcode.name.startswith(("BININT", "BINFLOAT", "NONE"))
        ]
        index = number_indices[selector % len(number_indices)]
        return (
            data[: operations[index][2]]
            + pickletools.optimize(pickle.dumps(value, 2))[2:-1]
            + data[operations[index + 1][2] :]
        )

    if checkpoint := load_or_check_error(rewrite_pickle(valid_path, change)):
        # A changed offset, shape or stride selects other elements of the same storage.
        stored_tensors = get_stored_tensors()
        for name, tensor in checkpoint.network.state_dict().items():
            assert np.isin(tensor, stored_tensors[name]).all(), name


@given(
    st.sampled_from(["os\nmkdir", "posix\nmkdir", "os\nmakedirs"]),
    st.sampled_from([b"c%b\n(%btR", b"(c%b\n%bo"]),
    EDITS,
)
def test_disallowed_call_is_never_executed(valid_path, name, template, edits):
    marker = valid_path.with_name("executed")
    call = template % (name.encode(), b"V%b\n" % bytes(marker))
    with pytest.raises(InputError, match=name.replace("\n", r"\.")):
        load_checkpoint(rewrite_pickle(valid_path, lambda data: data[:2] + call + b"0" + data[2:]))
    with contextlib.suppress(InputError):
        load_checkpoint(rewrite_pickle(valid_path, lambda data: data[:2] + call + b"0" + apply_edits(data[2:], edits)))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (b"})" + b"\x85" * 200_000 + b"Ns.", "nested more than 100 deep"),
        (b"})" + b"2\x86" * 60 + b"Ns.", "more than 2,000,000 values"),
        (b"]2a.", "nested more than 100 deep"),
        (b"]r" + struct.pack("<I", 2**31) + b".", "out of range"),
        (b"\x8e" + struct.pack("<Q", 2**40) + b".", "damaged"),
    ],
    ids=["deep key", "key that doubles 60 times", "list in itself", "enormous memo", "enormous bytes"],
)
def test_small_pickle_with_unbounded_cost_is_rejected(valid_path, pickled, cause):
    with pytest.raises(InputError, match=cause):
        load_checkpoint(rewrite_pickle(valid_path, lambda _: b"\x80\x02" + pickled))


def test_oversized_file_is_rejected_before_reading(valid_path, tmp_path):
    with (tmp_path / "sparse.pt").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 4,294,967,296"):
        load_checkpoint(tmp_path / "sparse.pt")
    with zipfile.ZipFile(tmp_path / "packed.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"")
        archive.filelist[0].file_size = 2**40
    with pytest.raises(InputError, match="unpacks to 1,099,511,627,776 bytes"):
        load_checkpoint(tmp_path / "packed.pt")


def test_oversized_weights_and_feature_maps_are_rejected(tmp_path):
    tree, large_conv = make_minimal_tree(), nn.Conv2d(1, 1, 1)
    large_conv.weight.data = torch.zeros(1).expand(4096, 4096, 1, 1)
    tree.model[0].extend([large_conv] * 100)
    for model, cause in [
        (tree, "1,073,741,824 weights"),
        (make_minimal_tree(nn.Upsample(scale_factor=1000)), "scale_factor is more than 8"),
        (make_minimal_tree(*[nn.Upsample(scale_factor=3)] * 20), "a layer outputs"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_checkpoint(save_checkpoint(tmp_path / "a.pt", model))
