"""An autoencoder whose decoder deforms and shades a template, and whose encoder fits the code to the scan."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .cae_fields import EVERY_VOXEL, Lattice, along_axes, sample, spline_weights, voxel_indices

FIELDS, BRIGHTNESS = 5, 3  # a displacement along each axis, then brightness and contrast
PERCENT = 100  # codes measure the difference between images in percent of the intensity range
_GAIN, _BEND, _PIVOT = 0.1, 0.3, 0.7  # so that one unit of any field changes an image about as much
_CORNERS = ((0, 0, 0), (1, 1, 1), (0, 1, 1), (1, 0, 0), (1, 0, 1), (0, 1, 0), (1, 1, 0), (0, 0, 1))
# Whole steps reach the optimum. The shrinking ones average the lattices' slightly different optima.
_STEPS = (1,) * 10 + (1 / 2, 1 / 3, 1 / 4, 1 / 5, 1 / 6, 1 / 7)
_BRIGHTNESS_SHARE = 0.25  # at full weight, a scan with its bias field corrected is far from its original
_DAMPING = 0.5  # of the first step


class TemplateAutoencoder(nn.Module):
    """A code weights smooth modes of displacement, brightness and contrast, which act on one template.

    `qkernels cae train` learns the template and the modes from scans. The modes change the image
    orthonormally, so the distance between two codes is about the RMS difference, in percent, between
    their reconstructions. Only a scan's overall brightness, which says little of its anatomy, counts less.

    Args:
        shape: the grid, `(D, H, W)`.
        code_size: the numbers in a code.
    """

    def __init__(self, shape: Sequence[int], code_size: int = 150) -> None:
        super().__init__()
        self.shape, self.code_size = tuple(shape), code_size
        # Scaled to the grid, so that 1 mm and 2 mm scans get the same nodes and cost the same to encode.
        stride = max(1, round(max(shape) / 48))
        self.spacing = max(4, 2 * stride)
        self.lattices: list[Lattice] = [
            tuple(
                slice(min((side * stride + stride // 2) // 2, edge - 1), None, stride)
                for side, edge in zip(corner, shape, strict=True)
            )
            for corner in _CORNERS
        ]
        for axis, edge in enumerate(shape):
            self.register_buffer(f"spline{axis}", spline_weights(edge, self.spacing), persistent=False)
        nodes = [spline.shape[1] for spline in self.splines()]
        self.template = nn.Parameter(torch.zeros(self.shape))
        self.mean_fields = nn.Parameter(torch.zeros(FIELDS, *nodes), requires_grad=False)
        # Nearly all of a stored run's size, so in half precision; the arithmetic is the template's.
        modes = torch.zeros(code_size, FIELDS, *nodes, dtype=torch.float16)
        self.modes = nn.Parameter(modes, requires_grad=False)
        self.brightness_axis = nn.Parameter(torch.zeros(code_size), requires_grad=False)  # of length 1

    def splines(self, lattice: Lattice = EVERY_VOXEL) -> list[Tensor]:
        """For each axis, the matrix from the nodes to the lattice's voxels."""
        return [self.get_buffer(f"spline{axis}")[part] for axis, part in enumerate(lattice)]

    def paint(self, template: Tensor, fields: Tensor, lattice: Lattice = EVERY_VOXEL) -> Tensor:
        """`(N, d, h, w)` from `(N, FIELDS, d, h, w)`, the fields at the lattice's voxels."""
        moves, brightness, contrast = fields.split((3, 1, 1), dim=1)
        places = voxel_indices(self.shape, lattice, fields).add(moves, alpha=self.spacing / 4)
        moved = sample(template, places)
        return moved * (1 + _GAIN * brightness[:, 0] + _BEND * contrast[:, 0] * (_PIVOT - moved))

    def render(self, template: Tensor, fields: Tensor, lattice: Lattice = EVERY_VOXEL) -> Tensor:
        """The same from the fields at the nodes."""
        return self.paint(template, along_axes(fields, self.splines(lattice)), lattice)

    def encode(self, volumes: Tensor) -> Tensor:
        """`(N, 1, D, H, W)` to the `(N, code_size)` that reconstruct them best. Not differentiable.

        These are Levenberg-Marquardt steps, which need no solve since the modes are orthonormal. A step
        that would worsen the fit is not taken.
        """
        if tuple(volumes.shape[1:]) != (1, *self.shape):
            raise ValueError(
                f"the input has shape {tuple(volumes.shape)}, but this model takes "
                f"(N, 1, {', '.join(map(str, self.shape))}): resample the volumes to that grid"
            )
        full_precision = torch.autocast(volumes.device.type, enabled=False)
        with torch.inference_mode(False), torch.enable_grad(), full_precision:
            return self._stretched(self._fitted(volumes.detach()[:, 0]), _BRIGHTNESS_SHARE)

    def _fitted(self, volumes: Tensor) -> Tensor:
        template = self.template.detach()
        modes = self.modes.to(template.dtype).flatten(1)
        # A mode that needs large fields for its change of the image is soonest nonlinear, so is damped most.
        sizes = torch.linalg.vector_norm(modes, dim=1).square()
        sizes = (sizes / sizes.mean()).nan_to_num()

        def errors(fields: Tensor, lattice: Lattice) -> Tensor:
            differences = self.render(template, fields, lattice) - volumes[:, *lattice]
            return differences.square().mean((1, 2, 3))[:, None] * (PERCENT**2 / 2)

        codes = template.new_zeros(len(volumes), self.code_size)
        fields, damping = self._fields(codes, modes), torch.full_like(codes[:, :1], _DAMPING)
        for number, share in enumerate(_STEPS):
            lattice = self.lattices[number % len(self.lattices)]
            before = errors(leaf := fields.detach().requires_grad_(), lattice)
            slopes = torch.autograd.grad(before.sum(), leaf)[0].flatten(1) @ modes.T
            step = -share * slopes / (1 + damping * sizes)
            tried = self._fields(codes + step, modes)
            gain = before.detach() - errors(tried, lattice)
            promised = -(step * (slopes + step / 2)).sum(1, keepdim=True)
            damping = damping * torch.where(gain > promised / 2, 1 / 2, 4)
            # A NaN is no gain, but must not vanish.
            codes = torch.where(gain < 0, codes, codes + step)
            fields = torch.where(gain[..., None, None, None] < 0, fields, tried)
        return codes

    def decode(self, codes: Tensor) -> Tensor:
        """`(N, code_size)` to `(N, 1, D, H, W)`."""
        modes = self.modes.to(self.template.dtype).flatten(1)
        fields = self._fields(self._stretched(codes, 1 / _BRIGHTNESS_SHARE), modes)
        return self.render(self.template, fields)[:, None]

    def forward(self, volumes: Tensor) -> Tensor:
        """The code is at an optimum, so the error's gradient loses nothing by not passing through it."""
        return self.decode(self.encode(volumes))

    def _stretched(self, codes: Tensor, factor: float) -> Tensor:
        return codes + (factor - 1) * (codes @ self.brightness_axis)[:, None] * self.brightness_axis

    def _fields(self, codes: Tensor, modes: Tensor) -> Tensor:
        return self.mean_fields + (codes @ modes).unflatten(1, self.mean_fields.shape)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, code_size={self.code_size}"
