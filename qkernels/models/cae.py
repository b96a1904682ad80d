"""The 3D convolutional autoencoder of Arai, Chayama, Iyatomi and Oishi (2018)."""

import torch
from torch import Tensor, nn

from ..nn import FusedBlock
from .cae_layers import tied_conv, unpool_tied_conv

KERNELS = 27
# The convolutions in each block, outermost first. The paper leaves the last two open.
BLOCK_LENGTHS = (1, 1, 1, 3, 3)


class CAE3D(nn.Module):
    """The paper's autoencoder: `depth` blocks that each halve the grid, and their mirror image.

    A decoder layer has its own bias, and its encoder layer's weight with the channel axes swapped. A ReLU
    follows every convolution but the two that give the code and the reconstruction.

    Args:
        depth: 1 to 5. The code has 150 numbers at depth 5 on 160×192×160, and at depth 4 on 80×96×80.

    >>> CAE3D(depth=4).encode(torch.rand(2, 1, 80, 96, 80)).shape
    torch.Size([2, 1, 5, 6, 5])
    """

    def __init__(self, depth: int = 5) -> None:
        super().__init__()
        if not isinstance(depth, int) or not 1 <= depth <= len(BLOCK_LENGTHS):
            raise ValueError(f"depth={depth!r} must be a whole number from 1 to {len(BLOCK_LENGTHS)}")
        self.depth = depth
        count = sum(BLOCK_LENGTHS[:depth])
        layers: list[nn.Module] = []
        for length in BLOCK_LENGTHS[:depth]:
            for _ in range(length):
                count -= 1
                layers.append(nn.Conv3d(KERNELS if layers else 1, KERNELS if count else 1, 3, padding=1))
                if count:
                    layers.append(nn.ReLU())
            layers.append(nn.AvgPool3d(2))
        self.encoder = FusedBlock(*layers)
        self.decoder_biases = nn.ParameterList(torch.empty(conv.in_channels) for conv in self.convolutions)
        self.reset_parameters()

    @property
    def convolutions(self) -> list[nn.Conv3d]:
        """The encoder's convolutions, outermost first, in the order of `decoder_biases`."""
        return [layer for layer in self.encoder if isinstance(layer, nn.Conv3d)]

    def reset_parameters(self) -> None:
        for conv, bias in zip(self.convolutions, self.decoder_biases, strict=True):
            assert conv.bias is not None
            nn.init.xavier_uniform_(conv.weight)
            nn.init.zeros_(conv.bias)
            nn.init.zeros_(bias)

    def encode(self, volumes: Tensor) -> Tensor:
        """`(N, 1, D, H, W)` to a code of one channel, with each edge divided by `2 ** depth`."""
        step = 2**self.depth
        if volumes.dim() != 5 or volumes.shape[1] != 1 or any(edge % step for edge in volumes.shape[2:]):
            raise ValueError(
                f"the input has shape {tuple(volumes.shape)}, but depth {self.depth} takes (N, 1, D, H, W) "
                f"with each edge a multiple of {step}: pad the volumes, or use a smaller depth"
            )
        return self.encoder(volumes)

    def decode(self, code: Tensor) -> Tensor:
        """The volumes for a code shaped as `encode` gives it."""
        if code.dim() != 5 or code.shape[1] != 1:
            raise ValueError(
                f"the code has shape {tuple(code.shape)}, but must be (N, 1, d, h, w) as encode gives it: "
                "reshape it, for example with .view(-1, 1, 5, 6, 5)"
            )
        x, layers = code, list(zip(self.convolutions, self.decoder_biases, strict=True))
        for length in reversed(BLOCK_LENGTHS[: self.depth]):
            for place in range(length):
                conv, bias = layers.pop()
                x = (tied_conv if place else unpool_tied_conv)(x, conv.weight, bias)
                if layers:
                    x = x.relu_()
        return x

    def forward(self, volumes: Tensor) -> Tensor:
        return self.decode(self.encode(volumes))

    def extra_repr(self) -> str:
        return f"depth={self.depth}"
