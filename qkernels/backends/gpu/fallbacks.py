"""cuDNN's forms, with the work around the convolution done by our one-pass kernels.

PyTorch's own bias pass and bias gradient can each take as long as the convolution, and folding a weight
with its operators takes the host as long as calling cuDNN.
"""

from torch import Tensor

from ...problem import Problem, dense_strides
from ...products import REAL, Matrix
from ..base import Gradients
from ..stock import DensePlan, GroupedPlan, StockPlan
from .channels import ChannelKernels
from .folding import lower_fold
from .launch import Launches
from .lowering import Layout, evenly_tapped

_CUDNN_ALIGNMENT = 32  # bytes; PyTorch keeps a search of its own for each lesser alignment


class _Assisted(StockPlan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.channels = ChannelKernels(problem)

    def _biased(self, result: Tensor, bias: Tensor | None) -> Tensor:
        return result if bias is None else self.channels.mix(REAL.input_mix, result, bias, in_place=True)

    def _as_rehearsed(self, x: Tensor, *others: Tensor) -> list[Tensor]:
        """Another layout or alignment would send cuDNN on a new search, which a capture cannot hold."""
        if x.dim() > 3 and x.stride(1) == 1 and not self.problem.channels_last:
            x = x.contiguous()
        return [t.clone() if t.data_ptr() % _CUDNN_ALIGNMENT else t for t in (x, *others)]

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight = self._as_rehearsed(x, weight)
        return super().forward(x, weight, bias)

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._biased(super().input_grad(dy, weight, None), bias)

    def backward(self, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]) -> Gradients:
        x, weight, dy = self._as_rehearsed(x, weight, dy)
        dx, dw, _ = super().backward(x, weight, dy, (*needs[:2], False))
        return dx, dw, self.channels.sums(dy) if needs[2] else None


class AssistedDense(_Assisted, DensePlan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        shape = (problem.weight_shape[0], problem.product.parts * problem.group_inputs, *problem.kernel)
        self._dense = shape, dense_strides(shape, problem.channels_last)
        self._bound = Launches(problem.device)

    def _launch(self, weight: Tensor, dense: Tensor, unfold: bool) -> None:
        key = (weight.stride(), dense.stride(), unfold)
        if (bound := self._bound.get(key)) is None:
            bound = self._bound.add(
                key, lower_fold(self.problem, Layout.of(weight), Layout.of(dense), unfold)
            )
        bound[0](weight, dense)

    def _fold(self, weight: Tensor) -> Tensor:
        dense = weight.new_empty_strided(*self._dense)
        self._launch(evenly_tapped(weight), dense, False)
        return dense

    def _unfold(self, dense: Tensor) -> Tensor:
        weight = self.problem.new_weight()
        self._launch(weight, evenly_tapped(dense), True)
        return weight

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.problem.kernel:  # cuBLAS adds the bias in its epilogue
            return super().forward(x, weight, bias)
        return self._biased(super().forward(x, weight, None), bias)


class AssistedGrouped(_Assisted, GroupedPlan):
    """For products that mix only activations, with as many real convolutions as parts."""

    def mix(self, matrix: Matrix, tensor: Tensor, bias: Tensor | None = None, axis: int = 1) -> Tensor:
        return self.channels.mix(matrix, tensor, bias)
