"""An epoch of training or validation, for any task. It needs only PyTorch and NumPy."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import devices, team
from .graphs import Replayed
from .muon import Muon
from .task import Task


class _Loss(nn.Module):
    """DistributedDataParallel watches one `forward`, while a task may call its model in any way."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, indices: Tensor) -> Tensor:
        with devices.autocast(self.task.device, self.task.autocast):
            return self.task.loss(self.model, indices)


def _shared(loss: _Loss) -> nn.Module:
    """The loss under DistributedDataParallel, with every process holding the leader's weights."""
    shared = DistributedDataParallel(loss)
    # The first backward pass regroups the gradients, which changes how three or more processes round
    # their sum. Done here, it cannot make a resumed run's first step differ from an unbroken run's.
    before = [buffer.clone() for buffer in loss.buffers()]
    shared(torch.arange(1, device=loss.task.device)).backward()
    loss.zero_grad()
    for buffer, value in zip(loss.buffers(), before, strict=True):
        buffer.copy_(value)
    return shared


class Step:
    """One update. The rate and the running loss are tensors on the device, so the host never waits."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        device = task.device
        self.loss = _Loss(model, task) if team.size() == 1 else _shared(_Loss(model, task))
        self.rate, self.loss_sum = torch.zeros((), device=device), torch.zeros((), device=device)
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        filters = task.filters(model) if task.recipe.muon else {}
        self.muon = Muon(filters, self.rate, task.recipe.muon, task.recipe.weight_decay)
        kinds: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.parameters.items():
            if parameter in filters:
                continue
            decay = task.recipe.weight_decay if parameter.dim() > 1 else 0.0  # not of biases and gains
            kinds.setdefault((task.rate_factor(name), decay), []).append(parameter)
        self.scaled_rates = {factor: self.rate.clone() for factor, _ in kinds if factor != 1}
        groups: list[dict[str, Any]] = [
            {"params": parameters, "lr": self.scaled_rates.get(factor, self.rate), "weight_decay": decay}
            for (factor, decay), parameters in kinds.items()
        ]
        self.optimiser = torch.optim.AdamW(groups, lr=self.rate, fused=True, capturable=device.type == "cuda")

    def __call__(self, indices: Tensor) -> None:
        """Every process is given the whole batch, and takes its part."""
        own = indices[team.rank() :: team.size()]
        # A process left with nothing must still join the exchange of gradients, at a weight of zero.
        loss = self.loss(own if len(own) else indices[:1])
        (loss if team.size() == 1 else loss * (team.size() * len(own) / len(indices))).backward()
        for factor, rate in self.scaled_rates.items():
            torch.mul(self.rate, factor, out=rate)
        self.muon.step()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.loss_sum.add_(loss.detach(), alpha=len(own))

    def state(self) -> dict[str, Tensor]:
        state = {}
        for name, parameter in self.parameters.items():
            if parameter in self.muon.momenta:
                state[f"{name}.momentum"] = self.muon.momenta[parameter]
            state |= {f"{name}.{key}": t for key, t in self.optimiser.state.get(parameter, {}).items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for entry, value in state.items():
            name, _, key = entry.rpartition(".")
            parameter = self.parameters[name]
            if key == "momentum":
                self.muon.momenta[parameter].copy_(value)
            else:
                # The fused update pairs values by their place in memory, so moments take the weight's layout.
                slot = torch.empty_like(self.rate if key == "step" else parameter)
                self.optimiser.state[parameter][key] = slot.copy_(value)


class Trainer:
    """A task's model with its optimiser. Seeds PyTorch's generators.

    `result` is the model to validate and keep: the average of the weights, if the recipe takes one.
    `state` is what an earlier trainer's `state()` gave at the end of an epoch.
    """

    def __init__(self, task: Task, seed: int, state: dict[str, dict[str, Tensor]] | None = None) -> None:
        self.task, self.recipe, self.device, self.seed = task, task.recipe, task.device, seed
        torch.manual_seed(seed)
        self.model = task.build().to(self.device)
        if state:
            self.model.load_state_dict(state["model"])
        else:
            team.share(lambda: task.initialise(self.model))
        self.step = Step(self.model, task)  # gives every process the leader's weights
        self.result = copy.deepcopy(self.model) if self.recipe.averaging else self.model
        if state:
            self.step.restore(state.get("optimiser", {}))
            self.result.load_state_dict(state["average" if self.recipe.averaging else "model"])
        replay = self.device.type == "cuda" and task.capturable and team.size() == 1
        self.run_step: Callable[[Tensor], None] = Replayed(self.step) if replay else self.step
        self.steps_per_epoch = math.ceil(task.train_count / self.recipe.batch_size)
        rates = self.recipe.learning_rates(self.steps_per_epoch)
        self.rates = torch.tensor(rates, device=self.device).view(self.recipe.epochs, -1)

    def state(self) -> dict[str, dict[str, Tensor]]:
        average = {"average": self.result.state_dict()} if self.recipe.averaging else {}
        return {"model": self.model.state_dict(), "optimiser": self.step.state(), **average}

    def train_epoch(self, epoch: int, after_step: Callable[[], object] | None = None) -> float:
        """Runs an epoch, counted from 0, and returns its mean loss."""
        self.model.train()
        self.step.loss_sum.zero_()
        self._reseed(epoch)
        batches = self.task.order().to(self.device).split(self.recipe.batch_size)
        self._reseed(epoch, team.rank())
        average = self._averager()
        for number, (indices, rate) in enumerate(zip(batches, self.rates[epoch], strict=True)):
            self.step.rate.copy_(rate)
            self.run_step(indices)
            if self.recipe.averaging:
                average(self.recipe.averaging_weight(epoch * self.steps_per_epoch + number))
            if after_step:
                after_step()
        team.follow(self.result.buffers())  # each process has its own running statistics
        return sum(team.gather(self.step.loss_sum.item())) / self.task.train_count

    @torch.no_grad()
    def validate(self) -> np.ndarray:
        """The task's row for each validation volume, in float64. One process computes each."""
        self.result.eval()
        own = torch.arange(self.task.val_count, device=self.device).tensor_split(team.size())[team.rank()]
        with devices.autocast(self.device, self.task.autocast):
            rows = [self.task.evaluate(self.result, i) for i in own.split(self.recipe.batch_size) if len(i)]
        parts = team.gather([row.double().cpu().numpy() for row in rows])
        return np.concatenate([row for part in parts for row in part])

    def _reseed(self, *key: int) -> None:
        """Each epoch has its own seeds, so a checkpoint needs no generator's state."""
        torch.manual_seed(int(np.random.SeedSequence(self.seed, spawn_key=key).generate_state(1)[0]))

    def _averager(self) -> Callable[[float], object]:
        means, values = (
            [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
            for model in (self.result, self.model)
        )
        return lambda weight: torch._foreach_lerp_(means, values, weight)
