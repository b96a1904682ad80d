"""Chooses the template model's modes: the changes of its fields that explain most of the images' variance.

With C the fields' covariance and G the metric that says how much a change of the fields changes the image,
the modes are the leading eigenvectors of C G. Neither matrix is ever formed.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models import TemplateAutoencoder
from ...models.cae_fields import along_axes
from ...models.cae_template import BRIGHTNESS, PERCENT

Operator = Callable[[Tensor], Tensor]  # from and to `(K, FIELDS, *nodes)`

_TAPER = 4.0  # nodes: 32 mm on either of `prepare`'s grids
_UNTAPERED = 0.3  # the share of the covariance that keeps its long reach
_PRIOR_REACH, _PRIOR_VARIANCE = 2.5, 0.1  # random smooth fields, which count as much as one scan
_GAIN_VARIANCE = 1.0  # of the whole scan's brightness, which may vary though the training scans' does not
# These keep both matrices of full rank, however few the scans and however plain the template.
_COVARIANCE_FLOOR, _METRIC_FLOOR = 1e-3, 5e-3
_SPARE, _ITERATIONS = 50, 4
_TOGETHER = 4  # vectors in one product, which bounds its memory


def choose(model: TemplateAutoencoder, fields: Tensor) -> None:
    """Sets the model's mean fields and modes from the training scans' fields. Its template must be set."""
    mean = fields.mean(0)
    model.mean_fields.copy_(mean)
    covariance, metric = _covariance(fields - mean), _metric(model)
    count = min(model.code_size + _SPARE, mean.numel())
    vectors = covariance(torch.randn(count, *mean.shape).to(mean))
    for _ in range(_ITERATIONS):
        _, weighted = _orthonormal(vectors, metric)
        vectors = covariance(weighted)
    _, axes = torch.linalg.eigh(_products(weighted, vectors))
    modes, _ = _orthonormal(_combined(axes.flip(1).T[: model.code_size], vectors), metric)
    model.modes.copy_(modes)
    average = model.decode(mean.new_zeros(1, model.code_size))
    model.brightness_axis.copy_(F.normalize(model.encode(1.1 * average))[0])


def _covariance(deviations: Tensor) -> Operator:
    """A hundred scans correlate distant places by chance, so the covariance is tapered with distance.

    Its rank is then far above the number of scans: each region may vary as it does in a different scan.
    """
    mirrored = deviations.flip(2)  # the grid is in RAS order, so this swaps left and right
    mirrored[:, 0] *= -1
    samples, nodes = torch.cat([deviations, mirrored]), deviations.shape[2:]
    by_node, flat = samples.flatten(2).permute(2, 0, 1).contiguous(), samples.flatten(1)
    taper, prior = ([_bell(n, reach).to(samples) for n in nodes] for reach in (_TAPER, _PRIOR_REACH))

    def apply(vectors: Tensor) -> Tensor:
        scores = by_node @ vectors.flatten(2).permute(2, 1, 0).contiguous()  # (node, sample, vector)
        for axis, bell in enumerate(taper):
            scores = bell @ scores.view(nodes[:axis].numel(), len(bell), -1)
        near = by_node.mT @ scores.view(len(by_node), len(samples), -1)
        far = vectors.flatten(1) @ flat.T @ flat
        seen = torch.lerp(near.permute(2, 1, 0).flatten(1), far, _UNTAPERED).view_as(vectors)
        guessed = _PRIOR_VARIANCE * along_axes(vectors, prior) + _COVARIANCE_FLOOR * len(samples) * vectors
        result = (seen + guessed) / len(samples)
        result[:, BRIGHTNESS] += _GAIN_VARIANCE * vectors[:, BRIGHTNESS].sum((1, 2, 3), keepdim=True)
        return result

    return _in_parts(apply)


def _metric(model: TemplateAutoencoder) -> Operator:
    """`v · metric(v)` is the mean squared change of the image, in percent, for a small change v."""
    lattice = model.lattices[0]
    splines = model.splines(lattice)
    at_voxels = along_axes(model.mean_fields[None], splines).requires_grad_()
    # Each voxel depends on its own fields alone, so one gradient holds the whole Jacobian.
    (slopes,) = torch.autograd.grad(model.paint(model.template.detach(), at_voxels, lattice).sum(), at_voxels)
    floor = _METRIC_FLOOR * slopes.square().mean() / model.mean_fields[0].numel()

    def apply(vectors: Tensor) -> Tensor:
        changes = (along_axes(vectors, splines) * slopes).sum(1, keepdim=True)
        pulled = along_axes(changes * slopes, [spline.T for spline in splines]) / slopes[0, 0].numel()
        return PERCENT**2 * (pulled + floor * vectors)

    return _in_parts(apply)


def _in_parts(operator: Operator) -> Operator:
    return lambda vectors: torch.cat([operator(part) for part in vectors.split(_TOGETHER)])


def _bell(nodes: int, reach: float) -> Tensor:
    places = torch.arange(nodes) / reach
    return torch.exp(-((places[:, None] - places) ** 2) / 2)


def _products(left: Tensor, right: Tensor) -> Tensor:
    return left.flatten(1).double() @ right.flatten(1).double().T


def _combined(weights: Tensor, vectors: Tensor) -> Tensor:
    return torch.tensordot(weights.to(vectors), vectors, 1)


def _orthonormal(vectors: Tensor, metric: Operator) -> tuple[Tensor, Tensor]:
    """Gram-Schmidt under the metric, which keeps the order. Returns the vectors, and the metric of them."""
    # Their plain orthonormal basis first: float32 cannot hold the range of the eigenvalues squared.
    vectors = torch.linalg.qr(vectors.flatten(1).T).Q.T.reshape(vectors.shape)
    weighted = metric(vectors)
    inverse = torch.linalg.inv(torch.linalg.cholesky(_products(vectors, weighted)))
    return _combined(inverse, vectors), _combined(inverse, weighted)
