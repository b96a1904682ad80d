"""The fused autoencoder against the paper's network in plain PyTorch and float64, on any back end."""

import torch
import torch.nn.functional as F
from torch import nn

import qkernels
from qkernels.models import CAE3D

from ..accuracy import poisoned_buffers
from ..nn.fused_cases import assert_same


class PlainCAE3D(nn.Module):
    """Has the same state dict, and shares no code."""

    def __init__(self, depth):
        super().__init__()
        layers = []
        for length in (1, 1, 1, 3, 3)[:depth]:
            for _ in range(length):
                layers += [nn.Conv3d(27 if layers else 1, 27, 3, padding=1), nn.ReLU()]
            layers.append(nn.AvgPool3d(2))
        layers[-3:-1] = [nn.Conv3d(layers[-3].in_channels, 1, 3, padding=1)]
        self.encoder = nn.Sequential(*layers)
        sizes = [layer.in_channels for layer in layers if isinstance(layer, nn.Conv3d)]
        self.decoder_biases = nn.ParameterList(torch.zeros(size) for size in sizes)

    def forward(self, x):
        x, biases = self.encoder(x), list(self.decoder_biases)
        for layer in reversed(self.encoder):
            if isinstance(layer, nn.AvgPool3d):
                x = F.interpolate(x, scale_factor=2, mode="nearest")
            elif isinstance(layer, nn.Conv3d):
                x = F.conv3d(x, layer.weight.transpose(0, 1), biases.pop(), padding=1)
                x = x.relu() if biases else x
        return x


def build(depth, shape, background=False):
    """The model, its plain copy and an input.

    With a background, the biases stay zero too, so that most of every layer sits exactly on the ReLU's kink.
    """
    torch.manual_seed(0)
    model, x = CAE3D(depth), torch.rand(shape)
    if background:
        x = F.pad(x[..., 3:9, 2:7, 1:8], (1, shape[4] - 8, 2, shape[3] - 7, 3, shape[2] - 9))
    else:
        for name, parameter in model.named_parameters():
            if "bias" in name:
                nn.init.normal_(parameter, std=0.05)
    plain = PlainCAE3D(depth).double()
    plain.load_state_dict(model.state_dict())
    return model, plain, x


def outcome(model, x):
    """The output and the gradients. A one-channel bias sums all of `dy`, so its mean must not be zero."""
    x = x.detach().requires_grad_()
    y, leaves = model(x), {"input": x} | dict(model.named_parameters())
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)) + 0.5
    grads = zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy.to(y)), strict=True)
    return {"output": y.detach()} | {f"gradient of {name}": grad for name, grad in grads}


def check(depth, shape, backend, device="cpu", background=False):
    """Compares the output and every gradient, and returns the passes that ran."""
    model, plain, x = build(depth, shape, background)
    with qkernels.use_backend(backend), qkernels.record() as passes, poisoned_buffers():
        actual = outcome(model.to(device), x.to(device))
    assert_same(actual, outcome(plain, x.double()))
    assert {p.backend for p in passes} == {backend}
    return passes
