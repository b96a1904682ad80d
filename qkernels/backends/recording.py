"""A plan that notes each pass it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from ..problem import Problem
from .base import Gradients, Plan


class Pass(NamedTuple):
    stage: str  # "forward", "input_grad" or "weight_grad"
    backend: str
    form: str
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]


logs: dict[object, list[Pass]] = {}


@contextmanager
def record() -> Iterator[list[Pass]]:
    """Collects the passes of the calls made inside, with the back end and form that ran each.

    >>> with qkernels.record() as passes:
    ...     layer(x).sum().backward()
    >>> {p.backend for p in passes}
    {'cpu'}
    """
    key = object()
    logs[key] = []
    try:
        yield logs[key]
    finally:
        del logs[key]


def note(problem: Problem, stage: str, form: str) -> None:
    """The first word of `form` is the back end."""
    backend, _, rest = form.partition(" ")
    for log in list(logs.values()):
        log.append(Pass(stage, backend, rest, problem.input_shape, problem.weight_shape))


class RecordingPlan(Plan):
    def __init__(self, inner: Plan) -> None:
        super().__init__(inner.problem)
        self.inner = inner

    def form(self, stage: str) -> str:
        return self.inner.form(stage)

    def channel_sums(self, tensor: Tensor) -> Tensor:
        return self.inner.channel_sums(tensor)

    def _note(self, stage: str) -> None:
        note(self.problem, stage, self.form(stage))

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = self.inner.forward(x, weight, bias)
        self._note("forward")
        return result

    def forward_into(self, x: Tensor, weight: Tensor, y: Tensor, bias: Tensor | None = None) -> None:
        self.inner.forward_into(x, weight, y, bias)
        self._note("forward")

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = self.inner.input_grad(dy, weight, bias)
        self._note("input_grad")
        return result

    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        result = self.inner.weight_grad(x, dy, with_bias)
        self._note("weight_grad")
        return result

    def backward(self, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]) -> Gradients:
        result = self.inner.backward(x, weight, dy, needs)
        for stage, needed in (("weight_grad", needs[1]), ("input_grad", needs[0])):
            if needed:
                self._note(stage)
        return result
