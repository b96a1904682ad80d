"""The axial-coronal-sagittal convolution of Yang et al., on stock operators."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .timing import median_seconds

Form = Callable[[Tensor, Tensor, Tensor], Tensor]


def _planes(weight: Tensor) -> list[Tensor]:
    """`(out, in, 3, 3)` as filters of 1×3×3, 3×1×3 and 3×3×1."""
    return [filters.unsqueeze(2 + axis) for axis, filters in enumerate(weight.tensor_split(3))]


def split(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """One convolution for each plane."""
    pairs = zip(_planes(weight), bias.tensor_split(3), strict=True)
    return torch.cat([F.conv3d(x, w, b, padding=[taps // 2 for taps in w.shape[2:]]) for w, b in pairs], 1)


def folded(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """One 3×3×3 convolution: three times the arithmetic, but one pass over the input and no `cat`."""
    cubes = [F.pad(w, (0, 0) * (2 - axis) + (1, 1)) for axis, w in enumerate(_planes(weight))]
    return F.conv3d(x, torch.cat(cubes), bias, padding=1)


def faster_form(x: Tensor, weight: Tensor, bias: Tensor) -> Form:
    """Times both forms, forward and backward."""
    operands = [t.detach().requires_grad_(t.requires_grad) for t in (x, weight, bias)]

    def both_passes(form: Form) -> None:
        y = form(*operands)
        torch.autograd.grad(y, [t for t in operands if t.requires_grad], y.detach())

    return min((split, folded), key=lambda form: median_seconds(partial(both_passes, form), x.device, 3))


class ACSConv3d(nn.Module):
    """A padded 3×3 convolution of volumes, with its output channels split over the three planes.

    On a GPU, the first training call picks the faster form, as `cudnn.benchmark` picks an algorithm.
    On the CPU the form is fixed, so that results repeat.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        planar = nn.Conv2d(in_channels, out_channels, 3)
        self.weight, self.bias = planar.weight, planar.bias
        self.gpu_form: Form | None = None

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        if x.is_cuda and self.gpu_form is None and self._may_time():
            self.gpu_form = faster_form(x, self.weight, self.bias)
        # Narrow layers are bound by memory; on a CPU the two forms were level at 54 input channels.
        fixed = folded if x.shape[1] < 54 else split
        form = self.gpu_form if x.is_cuda and self.gpu_form else fixed
        return form(x, self.weight, self.bias)

    def _may_time(self) -> bool:
        training = torch.is_grad_enabled() and self.weight.requires_grad
        tuning = torch.backends.cudnn.benchmark and not torch.compiler.is_compiling()
        return training and tuning and not torch.cuda.is_current_stream_capturing()

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}"
