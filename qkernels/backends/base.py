"""What every back end provides for a problem."""

import warnings
from abc import ABC, abstractmethod
from functools import cache

from torch import Tensor

from ..problem import Problem

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


@cache
def say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def channel_sums(tensor: Tensor) -> Tensor:
    return tensor.sum([0, *range(2, tensor.dim())])


class Plan(ABC):
    """The three passes of one problem. Plans are cached and shared between threads.

    Operands have the problem's shapes, dtype and device, and any strides; they are never written to.
    Results have the strides of the problem's `new_*` tensors. The batch is not empty.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def form(self, stage: str) -> str:
        """What runs "forward", "input_grad" or "weight_grad". Its first word is the back end."""

    @abstractmethod
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def forward_into(self, x: Tensor, weight: Tensor, y: Tensor, bias: Tensor | None = None) -> None:
        """`y` is a slice of a tensor's channels, in the problem's layout."""
        y.copy_(self.forward(x, weight, bias))

    @abstractmethod
    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`bias` has one value per input channel: a transposed layer's."""

    @abstractmethod
    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        """The weight's gradient and, if asked for, the bias's."""

    def channel_sums(self, tensor: Tensor) -> Tensor:
        """A bias's gradient, where `weight_grad` does not give it."""
        return channel_sums(tensor)

    def backward(self, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]) -> Gradients:
        """The gradients of input, weight and bias that `needs` asks for."""
        # The weight's scratch is gone before the input's gradient is allocated.
        if needs[1]:
            dw, db = self.weight_grad(x, dy, needs[2])
        else:
            dw, db = None, self.channel_sums(dy) if needs[2] else None
        return self.input_grad(dy, weight, None) if needs[0] else None, dw, db
