"""Recording which checkpoint an export was made from, and checking that record."""

import hashlib

from exporter.core.manifest import Origin
from exporter.model.checkpoint import Checkpoint


def hash_weights(checkpoint: Checkpoint) -> str | None:
    """Return the SHA-256 of the network's float tensors, or None for a fork, whose tensors are in another process."""
    tensors = [tensor for tensor in checkpoint.network.state_dict().values() if tensor.is_floating_point()]
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest() if tensors else None


def record_origin(checkpoint: Checkpoint, file_name: str) -> Origin:
    file_name = file_name.encode(errors="replace").decode()
    return Origin(file_name, checkpoint.sha256, checkpoint.weights, hash_weights(checkpoint))


def is_same_origin(checkpoint: Checkpoint, origin: Origin) -> bool:
    """Return whether `checkpoint` is the recorded file, or another file with the same weights."""
    if origin.sha256 == checkpoint.sha256:
        return True
    return origin.weights_sha256 is not None and origin.weights_sha256 == hash_weights(checkpoint)
