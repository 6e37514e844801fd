"""The processes of a torchrun job, or a single training process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import distributed

from exporter.errors import InputError
from exporter.model.device import choose_torch_device, open_torch_device
from exporter.system.gpu import choose_gpu

T = TypeVar("T")
_COLLECTIVE_TIMEOUT = timedelta(hours=3)
"""How long the other ranks may wait while rank 0 validates."""


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that validates and writes files."""
        return self.rank == 0

    def reduce_mean(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values / self.size

    def broadcast_value(self, value: T) -> T:
        objects = [value]
        if self.size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]


@contextmanager
def join_process_group(device: str | None) -> Iterator[ProcessGroup]:
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if device and "," in device and world_size == 1:
        gpu_count = device.count(",") + 1
        raise InputError(f"--device {device} needs: torchrun --nproc-per-node {gpu_count} --no-python yolo-train ...")
    torch_device = _choose_device(device, world_size)
    if torch_device.type == "cuda":
        torch.cuda.set_device(torch_device)
    if world_size == 1:
        yield ProcessGroup(torch_device)
        return
    distributed.init_process_group("nccl" if torch_device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield ProcessGroup(torch_device, distributed.get_rank(), world_size)
    finally:
        distributed.destroy_process_group()


def _choose_device(device: str | None, world_size: int) -> torch.device:
    if not device and world_size == 1:
        return choose_torch_device(choose_gpu(None))
    if device == "cpu" or (not device and not torch.cuda.is_available()):
        return torch.device("cpu")
    if world_size > 1:
        local_rank, gpu_indices = (
            int(os.environ["LOCAL_RANK"]),
            device.split(",") if device and device != "cuda" else None,
        )
        if gpu_indices and local_rank >= len(gpu_indices):
            raise InputError(f"--device {device} lists no GPU for local rank {local_rank}: list one per process")
        device = gpu_indices[local_rank] if gpu_indices else str(local_rank)
    gpu = choose_gpu(device)
    return open_torch_device(gpu) if gpu else torch.device("cpu")
