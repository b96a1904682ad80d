"""A depthwise 1×1 layer only scales each channel and mixes the parts: one pass, and no matrix product."""

from math import prod

from torch import Tensor

from ...problem import Problem
from ..base import Plan
from ..stock import is_identity
from .channels import ChannelKernels, lower_mix
from .launch import Launch


def only_scales(p: Problem) -> bool:
    in_place = set(p.stride) == {1} and not any(p.padding) and p.input_shape == p.output_shape
    unmixed = is_identity(p.product.input_mix) and is_identity(p.product.weight_mix)
    return in_place and unmixed and prod(p.weight_shape[1:]) == 1


class ScalingPlan(Plan):
    """For the forward pass and the input gradient."""

    FORM = "triton scaling"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.channels = ChannelKernels(problem)

    def form(self, stage: str) -> str:
        return self.FORM

    def lower(self, stage: str) -> Launch:
        """The launch of a call without a bias."""
        p, forward = self.problem, stage == "forward"
        matrix = p.product.output_mix if forward else p.product.adjoint.input_mix
        return lower_mix(matrix, p.input_shape, p.channels_last, p.dtype, False, forward, not forward)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.channels.mix(self.problem.product.output_mix, x, bias, before=weight)

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.channels.mix(self.problem.product.adjoint.input_mix, dy, bias, after=weight)

    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError("the tuner offers this form for the other two passes only")
