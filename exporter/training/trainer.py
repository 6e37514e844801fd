"""A network being trained, with its optimizer and the exponential moving average (EMA) of its weights."""

import copy
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from exporter.model.checkpoint import Checkpoint
from exporter.training.process_group import ProcessGroup
from exporter.training.recipe import get_training_recipe
from exporter.training.schedule import NOMINAL_BATCH_SIZE, ScheduleState
from exporter.training.settings import Settings

_CLIP_NORM = 10.0
_EMA_DECAY, _EMA_WARMUP_UPDATES = 0.9999, 2000


class Trainer:
    def __init__(self, model: Checkpoint, settings: Settings, process_group: ProcessGroup) -> None:
        self._model, self._process_group = model, process_group
        self._recipe = get_training_recipe(model.head)
        self.loss_names = self._recipe.loss_names
        self._network = model.network.to(process_group.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self._network.model[: settings.freeze].requires_grad_(False)
        self.ema_network = copy.deepcopy(self._network).eval().requires_grad_(False)
        self._update_count = 0
        self._ema_pairs = list(
            zip(self.ema_network.state_dict().values(), self._network.state_dict().values(), strict=True)
        )
        self._optimizer = _build_optimizer(self._network, settings)
        self.dtype = _choose_autocast_dtype(settings.amp, process_group.device)
        self._scaler = torch.amp.GradScaler(process_group.device.type, enabled=self.dtype == torch.float16)
        self._ddp_network = DistributedDataParallel(self._network) if process_group.size > 1 else None

    def train_step(self, images: Tensor, labels: Tensor, schedule: ScheduleState, update: bool) -> Tensor:
        """Accumulate one batch's gradient, and apply the sum if `update`. Return the three loss terms."""
        device = self._process_group.device
        tensor = images.to(device, non_blocking=True).permute(0, 3, 1, 2) / 255
        with self._ddp_network.no_sync() if self._ddp_network and not update else nullcontext():
            with torch.autocast(device.type, self.dtype, enabled=self.dtype is not None):
                logits = (self._ddp_network or self._network)(tensor)
            terms = self._recipe.compute_loss(logits, labels.to(device), self._model, schedule.run_fraction)
            self._scaler.scale(terms.sum() * len(images) * self._process_group.size).backward()  # type: ignore[no-untyped-call]
        if update:
            self._update_weights(schedule)
        return self._process_group.reduce_mean(terms.detach())

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for pair in self._ema_pairs for tensor in pair)

    def get_state(self) -> dict[str, Any]:
        """Return the state to serialize. It omits the EMA, which is stored as the checkpoint's weights."""
        components = {"network": self._network, "optimizer": self._optimizer, "scaler": self._scaler}
        return {"updates": self._update_count} | {
            name: component.state_dict() for name, component in components.items()
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._update_count = state["updates"]
        self._network.load_state_dict(state["network"])
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _update_weights(self, schedule: ScheduleState) -> None:
        for index, group in enumerate(self._optimizer.param_groups):
            group["lr"] = schedule.lr if index else schedule.bias_lr
            if "momentum" in group:
                group["momentum"] = schedule.momentum
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._network.parameters(), _CLIP_NORM, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._update_count += 1
        decay = _EMA_DECAY * (1 - math.exp(-self._update_count / _EMA_WARMUP_UPDATES))
        ema_tensors, network_tensors = zip(
            *(pair for pair in self._ema_pairs if pair[0].is_floating_point()), strict=True
        )
        torch._foreach_lerp_(ema_tensors, network_tensors, 1 - decay)


def _build_optimizer(network: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    """Build an optimizer with three parameter groups: biases, normalization scales and kernels.

    Only kernels have weight decay, which is scaled by the number of images per update.
    """
    hyp, batch_size = settings.hyp, settings.batch_size
    groups: list[dict[str, Any]] = [{"params": [], "weight_decay": 0.0} for _ in range(3)]
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            groups[0 if name.endswith("bias") else 1 if parameter.ndim == 1 else 2]["params"].append(parameter)
    groups[2]["weight_decay"] = (
        hyp.weight_decay * batch_size * max(1, round(NOMINAL_BATCH_SIZE / batch_size)) / NOMINAL_BATCH_SIZE
    )
    if settings.optimizer == "SGD":
        return torch.optim.SGD(groups, hyp.lr0, hyp.momentum, nesterov=hyp.momentum > 0, foreach=True)
    optimizer_type = torch.optim.AdamW if settings.optimizer == "AdamW" else torch.optim.Adam
    return optimizer_type(groups, hyp.lr0, (hyp.momentum, 0.999), foreach=True)


def _choose_autocast_dtype(amp: bool | None, device: torch.device) -> torch.dtype | None:
    if device.type == "cuda":
        return None if amp is False else torch.float16
    return torch.bfloat16 if (torch.cpu._is_avx512_bf16_supported() if amp is None else amp) else None
