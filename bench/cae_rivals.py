"""The autoencoder in stock PyTorch, in each form that may be the fastest, and the calls that are timed."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn

from qkernels.models import CAE3D
from qkernels.models.cae import BLOCK_LENGTHS
from qkernels.models.cae_layers import corner_filters, folded_filters, shuffled_corners

FULL_SIZE = (160, 192, 160)


class StockCAE3D(nn.Module):
    """A copy of `model` on stock operators. `folded` unpools as we do, which needs no kernel of ours."""

    def __init__(self, model, folded=False):
        super().__init__()
        model, self.folded = deepcopy(model), folded
        self.encoder, self.decoder_biases = nn.Sequential(*model.encoder), model.decoder_biases
        self.unpools = [place == n - 1 for n in BLOCK_LENGTHS[: model.depth] for place in range(n)]

    def forward(self, volumes):
        x, weights = self.encoder(volumes), [m.weight for m in self.encoder if isinstance(m, nn.Conv3d)]
        for n in reversed(range(len(weights))):
            weight, bias = weights[n], self.decoder_biases[n]
            if not (self.unpools[n] and self.folded):
                x = F.interpolate(x, scale_factor=2) if self.unpools[n] else x
                x = F.conv3d(x, weight.transpose(0, 1), bias, padding=1)
            elif n:
                x = F.conv_transpose3d(x, folded_filters(weight), bias, stride=2, padding=1)
            else:
                x = shuffled_corners(F.conv3d(x, corner_filters(weight), bias.expand(8), padding=1))
            x = x.relu_() if n else x
        return x


def networks(device="cpu", depth=5):
    """Our network and the stock ones, by name, all with the same weights."""
    ours, stock = CAE3D(depth).to(device), {}
    for folded in (False, True):
        for last, layout in enumerate((torch.contiguous_format, torch.channels_last_3d)):
            model = StockCAE3D(ours, folded).to(memory_format=layout)
            model.encoder = nn.Sequential(
                *(nn.ReLU(True) if type(m) is nn.ReLU else m for m in model.encoder)
            )
            stock[f"{'folded' if folded else 'plain'}{' channels-last' * last}"] = model
    return {"ours": ours}, stock


def with_compiled(stock):
    """Adds compiled copies. Inductor chooses its own layouts, so one of each form suffices."""
    torch.compiler.reset()
    chosen = [name for name in stock if "channels-last" in name]
    return stock | {
        f"{name} compiled": torch.compile(deepcopy(stock[name]), dynamic=False) for name in chosen
    }


def training_step(model, volumes, autocast=None):
    """Forward, loss, backward and Adam. It can be captured in a CUDA graph."""
    optimiser = torch.optim.Adam(model.parameters(), 1e-4, fused=True, capturable=volumes.is_cuda)

    def step():
        with torch.autocast(volumes.device.type, autocast, enabled=autocast is not None, cache_enabled=False):
            reconstructions = model(volumes)
        F.mse_loss(reconstructions.float(), volumes).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step
