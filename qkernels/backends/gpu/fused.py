"""A fused block: the tuned convolution, and a pass over memory for each step that waits for the batch."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from ...problem import dense_strides
from ..base import Gradients
from ..blocks import Block, BlockPlan, Image, Keep, Norm
from .cards import Card
from .epilogue import Moments
from .kernel_plan import KernelPlan, dot_precision
from .launch import INTERPRETED, Launches
from .lowering import Layout, laid_out
from .norm import lower_normalise, lower_slopes
from .pointwise import Activations
from .specs import PLAIN, Epilogue
from .thin import SIDE, Thin, is_thin
from .tuned import TunedPlan


def _given(*tensors: Tensor | None) -> list[Tensor]:
    """A kernel never reads a pointer that its spec does not have, so the first tensor stands in."""
    assert tensors[0] is not None
    return [tensors[0] if tensor is None else tensor for tensor in tensors]


class TritonBlockPlan(BlockPlan):
    """Keeps `a` in the problem's layout or, from the thin kernel, its signs as uint8."""

    def __init__(self, block: Block, only_triton: bool) -> None:
        super().__init__(block)
        p = block.problem
        self.convolution, self._bound = TunedPlan(p, only_triton), Launches(p.device)
        self.activations = Activations(
            p.output_shape, p.channels_last, p.dtype, block.pool, block.slope, block.threshold, block.dropout
        )
        self._output = block.output_shape, dense_strides(block.output_shape, p.channels_last)
        self._channels, self._count = p.output_shape[1], block.pixels
        self._passes_through = not block.dropout and prod(block.pool) == 1
        self._is_thin = is_thin(block)
        self._ran_thin = self._is_thin  # only for `form`

    def compile_ahead(self) -> None:
        """Raises if Triton cannot build kernels here, while the separate modules can still take over."""
        if not INTERPRETED:
            device = self.block.problem.device
            self.activations.finish(True)[0].compile(Card.of(device).capability, device.index)

    def form(self, stage: str) -> str:
        return f"{'triton thin' if self._ran_thin else self.convolution.form(stage)} fused"

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.block.problem.device)

    def _normalised(self, x: Image) -> Tensor:
        """Lives only as long as the pass that reads it, whose loads would repeat the affine for each tap."""
        values, affine = x
        if affine is None:
            return values
        last = values.stride() != dense_strides(values.shape, False)
        (run,) = self._bound.of(
            Activations.finish, Activations(tuple(values.shape), last, values.dtype), True
        )
        strides = dense_strides(values.shape, last)
        result = values.new_empty_strided(values.shape, strides)
        run(*_given(laid_out(values, strides), affine.contiguous(), None, result))
        return result

    def _convolve(
        self, x: Image, weight: Tensor, bias: Tensor | None, epilogue: Epilogue
    ) -> tuple[Tensor, Any]:
        self._ran_thin = False
        plan = self.convolution.choose("forward")
        if isinstance(plan, KernelPlan):
            return plan.activate(self._normalised(x), weight, bias, epilogue)
        if epilogue == PLAIN:
            return plan.forward(self._normalised(x), weight, bias), None
        values = plan.forward(self._normalised(x), weight, None)
        run, pixels = self._bound.of(Activations.activate, self.activations, bias is not None, epilogue)
        moments = Moments.empty(values, pixels) if epilogue.moments else None
        run(*_given(values, None if bias is None else bias.contiguous(), moments.tiles if moments else None))
        return values, moments

    def _finished(self, values: Tensor, affine: Tensor | None, keys: Tensor | None) -> Image:
        if self.block.is_affine_only:
            return Image(values, affine)
        (run,) = self._bound.of(Activations.finish, self.activations, affine is not None)
        result = values.new_empty_strided(*self._output)
        run(*_given(values, affine, keys, result))
        return Image(result)

    def forward(
        self,
        x: Image,
        weight: Tensor,
        bias: Tensor | None,
        affine: Tensor | None,
        keys: Tensor | None,
        keep: Keep,
    ) -> tuple[Image, Tensor | None]:
        if self._is_thin and affine is None and keep != "values":
            return self._thin_forward(self._normalised(x), weight, bias, keep == "signs")
        values, _ = self._convolve(x, weight, bias, Epilogue(self.block.slope))
        kept = values if keep == "values" or (keep == "signs" and self.block.slope != 1) else None
        if kept is None and affine is None and self._passes_through:
            return Image(values), None
        return self._finished(values, affine, keys), kept

    def activate(self, x: Image, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Moments]:
        return self._convolve(x, weight, bias, Epilogue(self.block.slope, moments=True))

    def normalise(
        self, moments: Moments, norm: Norm, gain: Tensor | None, offset: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        running = (None, None) if norm.momentum is None else (norm.running_mean, norm.running_var)
        outlines = [None if t is None else (t.dtype, t.stride(0)) for t in (gain, offset, *running)]
        numbers = (self._channels, self._count, moments.pixels, norm.eps, norm.momentum)
        (run,) = self._bound.of(lower_normalise, *numbers, *outlines)
        table = self._floats(4, self._channels)
        run(*_given(moments.tiles, gain, offset, *running, table))
        return table[:3], table[3]

    def finish(self, kept: Tensor, affine: Tensor, keys: Tensor | None) -> Image:
        return self._finished(kept, affine, keys)

    def receive(self, dy: Tensor) -> Tensor:
        return laid_out(dy, self._output[1])

    def _restored(self, kept: Tensor) -> Tensor:
        """A hook on saved tensors may give them back in another layout."""
        return laid_out(kept, self.block.problem.output_strides)

    def sums(self, kept: Tensor, dy: Tensor, affine: Tensor, keys: Tensor | None) -> Tensor:
        """(channel, 2, tile)."""
        run, tiles = self._bound.of(Activations.sums, self.activations)
        partial = self._floats(self._channels, 2, tiles)
        run(*_given(self._restored(kept), affine.contiguous(), keys, dy, partial))
        return partial

    def totals(self, sums: Tensor) -> Tensor:
        return sums.transpose(0, 1).sum(2)

    def slopes(self, sums: Tensor, affine: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (run,) = self._bound.of(lower_slopes, self._channels, self._count, sums.shape[2])
        results = self._floats(4, self._channels), self._floats(self._channels), self._floats(self._channels)
        run(sums, affine.contiguous(), inverse, *results)
        return results

    def backward(
        self,
        x: Image,
        weight: Tensor,
        kept: Tensor | None,
        dy: Tensor,
        slopes: Tensor | None,
        keys: Tensor | None,
        needs: tuple[bool, ...],
    ) -> Gradients:
        self._ran_thin = kept is not None and kept.dtype == torch.uint8
        if kept is not None and kept.dtype == torch.uint8:
            return self._thin_backward(x, weight, laid_out(kept, (SIDE.value, 1)), dy, needs)
        dz = dy
        if kept is not None or not self._passes_through:
            (run,) = self._bound.of(Activations.gradient, self.activations, slopes is not None)
            dz = self.block.problem.new_output()
            run(*_given(dy if kept is None else self._restored(kept), slopes, keys, dy, dz))
        return self.convolution.backward(self._normalised(x) if needs[1] else x.values, weight, dz, needs)

    def _thin(self, x: Tensor) -> Thin:
        return Thin(self.block, Layout(tuple(x.shape), x.stride(), False), dot_precision(self.block.problem))

    def _thin_forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, keeps_signs: bool
    ) -> tuple[Image, Tensor | None]:
        self._ran_thin = True
        (run,) = self._bound.of(Thin.forward, self._thin(x), bias is not None, keeps_signs)
        y = x.new_empty_strided(*self._output)
        signs = (
            x.new_empty((y.numel() // self._channels, SIDE.value), dtype=torch.uint8) if keeps_signs else None
        )
        run(*_given(x, weight.contiguous(), None if bias is None else bias.contiguous(), y, signs))
        return Image(y), signs

    def _thin_backward(
        self, x: Image, weight: Tensor, signs: Tensor, dy: Tensor, needs: tuple[bool, ...]
    ) -> Gradients:
        p, dx, dw, db = self.block.problem, None, None, None
        if any(needs[1:]):
            # The bias's gradient alone may come without the input.
            values = self._normalised(x) if needs[1] else dy.new_zeros(()).expand(p.input_shape)
            run, slabs = self._bound.of(Thin.weight_grad, self._thin(values))
            run(values, dy, signs, partial := self._floats(slabs, SIDE.value, SIDE.value))
            total = partial.sum(0)[:, : self._channels]
            if needs[1]:
                rows = total[: prod(p.weight_shape[1:])].view(-1, p.group_inputs, self._channels)
                dw = p.new_weight()
                dw.flatten(2).copy_(rows.permute(2, 1, 0))
            db = p.new_bias().copy_(total[-1]) if needs[2] else None
        if needs[0]:
            (run,) = self._bound.of(Thin.input_grad, self._thin(dx := p.new_input()))
            run(dy, weight.contiguous(), signs, dx)
        return dx, dw, db
