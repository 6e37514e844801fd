"""Wrapper modules from PyTorch Hub and data-parallel training, which only contain a model."""

from exporter.model.rebuild import check_module_unmodified, get_children
from exporter.model.unpickler import PickledObject

WRAPPED_ATTRIBUTES = {
    "AutoShape": "model",
    "autoShape": "model",
    "DetectMultiBackend": "model",
    "DataParallel": "module",
    "DistributedDataParallel": "module",
}
"""The attribute that holds the model, by the wrapper's class name."""
_WRAPPERS = {
    *(f"models.common.{name}" for name in ("AutoShape", "autoShape", "DetectMultiBackend")),
    "torch.nn.parallel.data_parallel.DataParallel",
    "torch.nn.parallel.distributed.DistributedDataParallel",
}
WRAPPER_CLASSES = {
    *_WRAPPERS,
    # DetectMultiBackend stores its constructor's local variables, which include these functions.
    "models.experimental.attempt_load",
    "models.experimental.attempt_download",
    "utils.downloads.attempt_download",
    "torch.distributed.algorithms.join._JoinConfig",
}
"""The names that wrappers add to a pickle. Like every allowed name, each becomes an inert record."""


def unwrap_record(record: object) -> object:
    """Return the model inside any wrappers. Training and users set `names` and `hyp` on the outermost object."""
    if not isinstance(record, PickledObject) or record.kind not in _WRAPPERS:
        return record
    class_name = record.kind.rpartition(".")[2]
    check_module_unmodified(record, class_name, {WRAPPED_ATTRIBUTES[class_name]})
    model = unwrap_record(get_children(record).get(WRAPPED_ATTRIBUTES[class_name]))
    if isinstance(model, PickledObject):
        model.state |= {name: record.state[name] for name in ("names", "hyp") if record.state.get(name)}
    return model
