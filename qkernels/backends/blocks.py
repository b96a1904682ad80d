"""What a back end provides for a fused block: a convolution, and the pointwise layers after it.

    a = activation(convolution(x) + bias)
    y = pool(dropout((a - centre) * scale + shift))

An *affine* is float32 `(3, C)`: centre, scale and shift. The gradient goes back as

    g = dropout(unpool(dy) / the window's size)
    dz = activation'(a) * (g * scale + constant + (a - centre) * bend)

where *slopes* is float32 `(4, C)`: centre, scale, constant and bend. None stands for the identity.
"""

from abc import ABC, abstractmethod
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..problem import Problem, Sizes
from .base import Gradients

POOL_WINDOWS = (1, 2, 4)
# Dropout keeps a value if the top 24 bits of a hash reach `Block.threshold`. The hash is Chris Wellons's
# lowbias32, of the pixel's number (through the batch) times SPREAD, xor the channel's key.
SPREAD, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B9, 0x7FEB352D, 0x846CA68B

Keep = Literal["nothing", "signs", "values"]


class Block(NamedTuple):
    problem: Problem
    slope: float  # of the activation below zero, never negative: 0 is a ReLU, and 1 is none
    dropout: float  # below 1
    pool: Sizes  # an average's window and stride on each axis; pixels past the last window are left out
    # A private image passes between two blocks, as does its gradient, in any layout that the back end likes.
    private_input: bool
    private_output: bool
    normed: bool = False

    @property
    def output_shape(self) -> Sizes:
        shape = self.problem.output_shape
        return (*shape[:2], *(size // window for size, window in zip(shape[2:], self.pool, strict=True)))

    @property
    def pixels(self) -> int:
        """The values in one channel of `a`."""
        return prod(self.problem.output_shape) // self.problem.output_shape[1]

    @property
    def threshold(self) -> int:
        return round(self.dropout * 2**24)

    @property
    def is_affine_only(self) -> bool:
        """Whether the next block can read `a` in place of `y`."""
        return self.private_output and not self.dropout and prod(self.pool) == 1

    def new_keys(self) -> Tensor | None:
        """int32 `(C,)`, from PyTorch's generator."""
        if not self.dropout:
            return None
        p = self.problem
        return torch.randint(-(2**31), 2**31, p.output_shape[1:2], dtype=torch.int32, device=p.device)

    def survivors(self, keys: Tensor) -> Tensor:
        """What dropout keeps, in plain PyTorch."""
        (batch, channels, *size), low = self.problem.output_shape, 2**32 - 1
        pixels = torch.arange(batch * prod(size), device=keys.device).view(batch, 1, -1)
        bits = (pixels * SPREAD ^ keys[:, None]) & low
        bits = (bits ^ bits >> 16) * FIRST_FACTOR & low
        bits = (bits ^ bits >> 15) * SECOND_FACTOR & low
        return (bits >> 8 >= self.threshold).view(batch, channels, *size)


class Image(NamedTuple):
    """Values with an affine that their reader must still apply, leaving the padding zero."""

    values: Tensor
    affine: Tensor | None = None  # only on a private image


class Norm(NamedTuple):
    eps: float
    from_batch: bool
    momentum: float | None  # the batch's share in the running statistics; None leaves them alone
    running_mean: Tensor | None
    running_var: Tensor | None


def affine_of(
    mean: Tensor, variance: Tensor, eps: float, gain: Tensor | None, offset: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A batch norm's affine, and the inverse of its deviation."""
    inverse = (variance.float() + eps).rsqrt_()
    scale = inverse if gain is None else inverse * gain.float()
    shift = torch.zeros_like(scale) if offset is None else offset.float()
    return torch.stack([mean.float(), scale, shift]), inverse


class BlockPlan(ABC):
    """The passes of one block, under the rules of `Plan`.

    `kept` is what the backward pass needs of `a`, in a form of the back end's choice. An output that is not
    private has `dense_strides`, and is not `kept` itself, since the caller may write to it.
    """

    def __init__(self, block: Block) -> None:
        self.block = block

    @abstractmethod
    def form(self, stage: str) -> str:
        """As `Plan.form`."""

    @abstractmethod
    def forward(
        self,
        x: Image,
        weight: Tensor,
        bias: Tensor | None,
        affine: Tensor | None,
        keys: Tensor | None,
        keep: Keep,
    ) -> tuple[Image, Tensor | None]:
        """`y` and `kept`, where the affine is known. Without slopes, backward needs only the signs of `a`."""

    @abstractmethod
    def activate(self, x: Image, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Any]:
        """`kept`, with the values, and the moments for `normalise`."""

    def normalise(
        self, moments: Any, norm: Norm, gain: Tensor | None, offset: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`affine_of` the batch, which also moves the running statistics.

        Unless overridden, it takes float32 `(2, C)`: each channel's mean and biased variance.
        """
        (mean, variance), count = moments, self.block.pixels
        if norm.momentum is not None:
            assert norm.running_mean is not None and norm.running_var is not None
            unbiased = variance * (count / (count - 1))
            for running, seen in ((norm.running_mean, mean), (norm.running_var, unbiased)):
                # As in the stock norm, an earlier call's backward pass must not notice.
                running.data.lerp_(seen.to(running.dtype), norm.momentum)
        return affine_of(mean, variance, norm.eps, gain, offset)

    @abstractmethod
    def finish(self, kept: Tensor, affine: Tensor, keys: Tensor | None) -> Image:
        """`y`, after `activate`."""

    def receive(self, dy: Tensor) -> Tensor:
        """The output's gradient as the two passes below take it."""
        return dy

    @abstractmethod
    def sums(self, kept: Tensor, dy: Tensor, affine: Tensor, keys: Tensor | None) -> Tensor:
        """Each channel's sums of `g` and of `g * (a - centre)`, for the next two methods."""

    def totals(self, sums: Tensor) -> Tensor:
        """As float32 `(2, C)`."""
        return sums

    def slopes(self, sums: Tensor, affine: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The slopes of a norm by the batch's statistics, and the gradients of its gain and offset."""
        offset_grad, moment = self.totals(sums)
        gain_grad = moment * inverse
        through_statistics = torch.stack([offset_grad, gain_grad * inverse]) * (
            affine[1] / -self.block.pixels
        )
        return torch.cat([affine[:2], through_statistics]), gain_grad, offset_grad

    @abstractmethod
    def backward(
        self,
        x: Image,
        weight: Tensor,
        kept: Tensor,
        dy: Tensor,
        slopes: Tensor | None,
        keys: Tensor | None,
        needs: tuple[bool, ...],
    ) -> Gradients:
        """As `Plan.backward` of `dz`. The input's gradient is that of `x` after its affine."""
