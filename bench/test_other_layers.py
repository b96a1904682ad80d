"""What is not a plain convolution, tiny and large, against the best ways to write it in eager PyTorch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qkernels
from qkernels.rivals import stock_forms

SHAPES = {"tiny": (2, 16, 8, 8), "large": (8, 64, 40, 40)}
EPS = 1e-5


class Written(nn.Module):
    """A stock form as a user would wrap it, holding the same tensors as our layer."""

    def __init__(self, function, layer):
        super().__init__()
        self.function, self.training = function, layer.training
        for name, parameter in layer.named_parameters():
            self.register_parameter(name, parameter)
        for name, buffer in layer.named_buffers():
            self.register_buffer(name, buffer.clone())

    def forward(self, x):
        return self.function(self, x)


def parts(x):
    return x.unflatten(1, (4, -1))


def track(norm, mean, covariance, count):
    with torch.no_grad():
        norm.num_batches_tracked.add_(1)
        norm.running_mean.lerp_(mean, 0.1)
        norm.running_cov.lerp_(covariance * (count / (count - 1)), 0.1)


def shared_variance(norm, x):
    if not norm.training:
        return F.batch_norm(x, norm.running_mean, norm.running_cov.repeat(4), norm.weight, norm.bias)
    mean = x.mean((0, 2, 3), keepdim=True)
    z = x - mean
    variance = parts(z * z).mean((0, 1, 3, 4))
    track(norm, mean.flatten(), variance, x.numel() // x.shape[1])
    scale = norm.weight.view(4, -1) * (variance + EPS).rsqrt()
    return torch.addcmul(norm.bias.view(-1, 1, 1), z, scale.view(-1, 1, 1))


_SYMMETRIC = torch.tensor([0, 4, 5, 6, 4, 1, 7, 8, 5, 7, 2, 9, 6, 8, 9, 3])


def whitened(norm, x):
    rows = parts(x).permute(2, 1, 0, 3, 4).flatten(2)
    mean = rows.mean(2, keepdim=True) if norm.training else norm.running_mean.view(4, -1).T.unsqueeze(2)
    z, covariance = rows - mean, norm.running_cov
    if norm.training:
        covariance = z @ z.mT / z.shape[2]
        track(norm, mean.squeeze(2).T.flatten(), covariance, z.shape[2])
    factor = torch.linalg.cholesky(covariance + EPS * torch.eye(4))
    gains = torch.cat([norm.weight.view(4, -1).T, norm.coupling], 1)[:, _SYMMETRIC].view(-1, 4, 4)
    matrices = torch.linalg.solve_triangular(factor, gains, upper=False, left=False)
    y = torch.baddbmm(norm.bias.view(4, -1).T.unsqueeze(2), matrices, z)
    return y.view(-1, 4, len(x), *x.shape[2:]).permute(2, 1, 0, 3, 4).flatten(1, 2)


def longest(_, x):
    indices = F.max_pool2d(parts(x.detach()).square().sum(1), 2, return_indices=True)[1]
    places = indices.flatten(2).unsqueeze(1).expand(-1, 4, -1, -1)
    return parts(x).flatten(3).gather(3, places).view(*x.shape[:2], *indices.shape[2:])


def projected(layer, x):
    images = [F.linear(x[:, 0].movedim(n + 1, 3), layer.weight[n], layer.bias[n]) for n in range(3)]
    return torch.cat([torch.zeros_like(images[0]), *images], 3).movedim(3, 1)


def projected_by_bmm(layer, x):
    maps = zip(layer.weight, layer.bias, strict=True)
    images = [w @ x[:, 0].movedim(n + 1, 1).flatten(2) + b[:, None] for n, (w, b) in enumerate(maps)]
    return torch.cat([torch.zeros_like(images[0]), *images], 1).unflatten(2, x.shape[3:])


def written(layer, *functions):
    return layer, {function.__name__: Written(function, layer) for function in functions}


def convolution(layer, x, before=lambda x: x):
    real = F.linear if isinstance(layer, qkernels.QLinear) else F.conv2d
    forms = stock_forms(
        lambda x, w, bias, groups: real(x, w, bias, *(1, 0, 1, groups) * (w.dim() > 2)), "separable", x
    )
    return layer, {
        name: Written(lambda m, x, form=form: form(before(x), m.weight, m.bias), layer)
        for name, form in forms.items()
    }


def padded(mode, x):
    layer = qkernels.QConv2d(x.shape[1], x.shape[1], 3, padding=1, padding_mode=mode)
    return convolution(layer, x, partial(F.pad, pad=(1, 1, 1, 1), mode=mode))


def fused(x):
    conv, forms = convolution(qkernels.QConv2d(x.shape[1], x.shape[1], 3), x)
    rest = nn.ReLU(), nn.BatchNorm2d(x.shape[1]), nn.AvgPool2d(2)
    return qkernels.FusedBlock(conv, *rest), {name: nn.Sequential(m, *rest) for name, m in forms.items()}


def by_parts(x):
    r, i, j, k = x.chunk(4, 1)
    return (r * r + i * i + j * j + k * k).sqrt()


# Each takes the input, and gives our callable and the stock ones.
CONTESTS = {
    "batch norm": lambda x: (qkernels.QBatchNorm2d(x.shape[1]), {"stock": nn.BatchNorm2d(x.shape[1])}),
    "variance norm": lambda x: written(qkernels.QBatchNorm2d(x.shape[1], mode="variance"), shared_variance),
    "whitening norm": lambda x: written(qkernels.QBatchNorm2d(x.shape[1], mode="whiten"), whitened),
    "group norm": lambda x: (qkernels.QGroupNorm(2, x.shape[1]), {"stock": nn.GroupNorm(8, x.shape[1])}),
    "max pooling": lambda x: written(qkernels.QMaxPool2d(2), longest),
    "converter": lambda x: written(qkernels.QConverter(x.shape[2]), projected, projected_by_bmm),
    "cat": lambda x: (
        lambda x: qkernels.cat([x, x]),
        {
            "views": lambda x: torch.cat([parts(x), parts(x)], 2).flatten(1, 2),
            "pieces": lambda x: torch.cat(
                [t for pair in zip(x.chunk(4, 1), x.chunk(4, 1), strict=True) for t in pair], 1
            ),
        },
    ),
    "chunk": lambda x: (
        lambda x: qkernels.chunk(x, 2),
        {
            "views": lambda x: tuple(share.flatten(1, 2) for share in parts(x).chunk(2, 2)),
            "pieces": lambda x: (torch.cat((pieces := x.chunk(8, 1))[::2], 1), torch.cat(pieces[1::2], 1)),
        },
    ),
    "magnitude": lambda x: (
        qkernels.magnitude,
        {
            "norm": lambda x: torch.linalg.vector_norm(parts(x), dim=1),
            "sum": lambda x: parts(x * x).sum(1).sqrt(),
            "pieces": by_parts,
        },
    ),
    **{f"{mode} padding": partial(padded, mode) for mode in ("reflect", "replicate", "circular")},
    "linear layer": lambda x: convolution(qkernels.QLinear(x.shape[1], x.shape[1]), x),
    "fused block": fused,
}


def input_for(name, shape):
    batch, channels, edge, _ = shape
    special = {"converter": (batch, 1, edge, edge, edge), "linear layer": (batch * edge, channels)}
    return torch.randn(special.get(name, shape))


def call(layer, x, training):
    """Forward plus backward, or inference."""
    if isinstance(layer, nn.Module):
        layer.train(training)
    if not training:
        return torch.no_grad()(lambda: layer(x))
    leaves = [x.requires_grad_(), *(layer.parameters() if isinstance(layer, nn.Module) else ())]
    y = layer(x)
    dy = [torch.ones_like(each) for each in y] if isinstance(y, tuple) else torch.ones_like(y)
    return lambda: torch.autograd.grad(layer(x), leaves, dy)


def contenders(name, size, training):
    torch.manual_seed(0)
    x = input_for(name, SHAPES[size])
    ours, stock = CONTESTS[name](x)
    steps = {form: call(layer, x, training) for form, layer in {"ours": ours, **stock}.items()}
    for layer in stock.values():
        torch.testing.assert_close(layer(x), ours(x), rtol=1e-3, atol=1e-3)
    return {"ours": steps.pop("ours")}, steps


@pytest.mark.parametrize("name", CONTESTS)
@pytest.mark.parametrize("size", SHAPES)
@pytest.mark.parametrize("training", [True, False], ids=["step", "inference"])
def test_other_layer(compete, name, size, training):
    title = f"Other layers, {size}, {'forward plus backward' if training else 'inference'}"
    compete(title, name, 0, *contenders(name, size, training), burst=0.003)  # there are many rows
