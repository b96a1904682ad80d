"""Runs each pass in the form that is fastest on this card: one of our tiles, or cuDNN."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import _get_cudnn_deterministic, _get_deterministic_algorithms

from ...problem import Problem
from .. import stock
from ..base import Gradients, Plan, say_once
from ..stock import StockPlan
from . import stopwatch, tiles, timings_cache
from .cards import Card
from .channels import ChannelKernels
from .fallbacks import AssistedDense, AssistedGrouped
from .kernel_plan import KernelPlan, dot_precision
from .launch import INTERPRETED
from .scaling import ScalingPlan, only_scales
from .stopwatch import Timing

_MARGIN = 1.05  # by which cuDNN must win, since it takes more memory
_tuning = threading.Lock()  # two at once would spoil each other's timings


def forms(problem: Problem, stage: str, precision: str, only_triton: bool) -> dict[str, Plan]:
    """Every form that may serve a pass, by name. The first is the Triton tile to take untimed."""
    if only_scales(problem) and stage != "weight_grad":
        return {ScalingPlan.FORM: ScalingPlan(problem)}
    candidates = tiles.candidates(problem, stage, precision)
    plans: list[Plan] = [KernelPlan(problem, tile, precision) for tile in candidates]
    if not only_triton:
        parts = problem.product.parts  # with one there is nothing to fold, and the two forms are the same
        if (problem.groups == 1 and parts > 1) or problem.product.rank > parts:
            plans.append(AssistedDense(problem))
        if problem.kernel and problem.product.rank == parts:
            plans.append(AssistedGrouped(problem))
    return {plan.form(stage): plan for plan in plans}


@lru_cache(maxsize=4096)
def compile_ahead(problem: Problem, stage: str, precision: str) -> None:
    """Compiles the tiles side by side, which shortens the first call."""
    if INTERPRETED:
        return
    plans, device = forms(problem, stage, precision, only_triton=True).values(), problem.device
    card = Card.of(device)
    launches = [plan.lower(stage) for plan in plans if isinstance(plan, ScalingPlan)]
    for plan in plans:
        if isinstance(plan, KernelPlan):
            launches += plan.lower_dense(stage, card)[:2]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda launch: launch.compile(card.capability, device.index), launches))


def rehearse(plan: Plan, stage: str) -> None:
    """Runs a pass once on tensors of its own, so that all it needs is compiled, loaded and chosen."""
    getattr(plan, stage)(*stopwatch.operands(plan.problem, stage))


class _Choice(NamedTuple):
    eager: Plan
    captured: Plan  # in a CUDA graph, where the host's time does not count


class TunedPlan(Plan):
    def __init__(self, problem: Problem, only_triton: bool) -> None:
        super().__init__(problem)
        self.only_triton, self._channels = only_triton, ChannelKernels(problem)
        self._built = True
        self._chosen: dict[tuple[str, str, bool], _Choice] = {}

    def _by_rule(self, options: dict[str, Plan]) -> Plan:
        theirs = [plan for plan in options.values() if isinstance(plan, StockPlan)]
        return theirs[0] if theirs and not tiles.suits_kernels(self.problem) else next(iter(options.values()))

    def _by_timing(self, stage: str, precision: str, options: dict[str, Plan]) -> _Choice:
        key = timings_cache.bucket(self.problem, stage, precision, list(options))
        if (timings := timings_cache.load(key, list(options))) is None:
            sized = partial(forms, stage=stage, precision=precision, only_triton=self.only_triton)
            timings = stopwatch.time_forms(self.problem, stage, sized)
            timings_cache.store(key, timings)

        def best(cost: Callable[[Timing, int], float]) -> Plan:
            margins = {name: _MARGIN if isinstance(plan, StockPlan) else 1 for name, plan in options.items()}
            return options[min(options, key=lambda name: margins[name] * cost(timings[name], batch))]

        batch = self.problem.input_shape[0]
        choice = _Choice(best(Timing.eager), best(Timing.gpu))
        if choice.captured is not choice.eager:  # cuDNN must have met the shape before a capture
            rehearse(choice.captured, stage)
        return choice

    def _first_choice(self, stage: str, precision: str, fixed: bool) -> _Choice:
        options = forms(self.problem, stage, precision, self.only_triton)
        try:
            # No batch is compiled in, so one stands for all.
            compile_ahead(stopwatch.with_batch(self.problem, 2), stage, precision)
        except Exception as error:  # such as a cache that Triton cannot write, or a card it fails on
            if self.only_triton:
                raise
            say_once(
                f"qkernels runs a layer on plain PyTorch, as Triton failed to build its kernels: {error}"
            )
            self._built = False
            return _Choice(*[stock.plan(self.problem)] * 2)
        if not fixed and len(options) > 1:
            with _tuning, suppress(torch.OutOfMemoryError):
                return self._by_timing(stage, precision, options)
        return _Choice(*[self._by_rule(options)] * 2)

    def choose(self, stage: str) -> Plan:
        precision = dot_precision(self.problem)
        fixed = INTERPRETED or _get_deterministic_algorithms() or _get_cudnn_deterministic()
        if (choice := self._chosen.get((stage, precision, fixed))) is None:
            if stopwatch.is_capturing(self.problem.device):  # neither timing nor cuDNN's search may run now
                return self._by_rule(forms(self.problem, stage, precision, only_triton=True))
            choice = self._chosen[stage, precision, fixed] = self._first_choice(stage, precision, fixed)
        captured = choice.captured is not choice.eager and stopwatch.is_capturing(self.problem.device)
        return choice.captured if captured else choice.eager

    def channel_sums(self, tensor: Tensor) -> Tensor:
        return self._channels.sums(tensor) if self._built else super().channel_sums(tensor)

    def form(self, stage: str) -> str:
        return self.choose(stage).form(stage)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.choose("forward").forward(x, weight, bias)

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.choose("input_grad").input_grad(dy, weight, bias)

    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        return self.choose("weight_grad").weight_grad(x, dy, with_bias)

    def backward(self, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]) -> Gradients:
        # A stock form folds the weight, or mixes the gradient, once for both passes.
        if needs[0] and needs[1]:
            plan = self.choose("weight_grad")
            if isinstance(plan, StockPlan) and type(self.choose("input_grad")) is type(plan):
                return plan.backward(x, weight, dy, needs)
        return super().backward(x, weight, dy, needs)
