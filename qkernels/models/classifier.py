"""The architecture that the four models share: Table 1 of the paper."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from .pooling import GlobalAverage

_WIDTHS, _HIDDEN = (16, 32, 64, 128), 64
_SMALLEST = 4  # leaves batch norm several values after pooling, even in a batch of one


class Layers(NamedTuple):
    """What one model fills the architecture with."""

    scale: float  # the paper's λ
    parts: int  # real channels to a channel
    stem: nn.Module  # takes (N, 1, D, H, W)
    stem_channels: int
    conv: Callable[[int, int], nn.Module]
    norm: Callable[[int], nn.Module]
    pool: nn.Module
    linear: Callable[[int, int], nn.Module]
    sequence: type[nn.Sequential] = nn.Sequential  # holds the blocks


def _named(kind: type[nn.Sequential], **modules: nn.Module) -> nn.Sequential:
    return kind(OrderedDict(modules))


class Classifier(nn.Module):
    """Maps volumes `(N, 1, size, size, size)` to logits `(N, num_classes)`.

    Args:
        num_classes: the number of logits.
        size: the volumes' edge, in voxels.
        dropout: the rate in the head.
        feature_dropout: the rate before each pooling; `dropout` if None, as in the paper.
    """

    def __init__(
        self, num_classes: int, size: int = 64, *, dropout: float = 0.2, feature_dropout: float | None = None
    ) -> None:
        super().__init__()
        if num_classes < 1:
            raise ValueError(f"num_classes is {num_classes}, but must be at least 1")
        if size < _SMALLEST:
            raise ValueError(f"size is {size}, but must be at least {_SMALLEST}: resample the volumes")
        self.num_classes, self.size = num_classes, size
        feature_dropout = dropout if feature_dropout is None else feature_dropout
        layers = self.layers(size)
        a, b, c, d, hidden = (layers.parts * int(layers.scale * width) for width in (*_WIDTHS, _HIDDEN))

        def block(inputs: int, outputs: int) -> nn.Module:
            conv, norm = layers.conv(inputs, outputs), layers.norm(outputs)
            return _named(layers.sequence, conv=conv, relu=nn.ReLU(inplace=True), norm=norm)

        # These names are the keys of stored weights, so they must not change.
        self.stem = layers.stem
        self.features = _named(
            layers.sequence,
            block1=block(layers.parts * layers.stem_channels, a),
            block2=block(a, b),
            dropout1=nn.Dropout(feature_dropout),
            pool1=layers.pool,
            block3=block(b, c),
            block4=block(c, d),
            dropout2=nn.Dropout(feature_dropout),
            pool2=GlobalAverage(),
        )
        self.head = _named(
            nn.Sequential,
            hidden=layers.linear(d, hidden),
            dropout=nn.Dropout(dropout),
            relu=nn.ReLU(),
            output=layers.linear(hidden, layers.parts * num_classes),
        )

    @staticmethod
    def layers(size: int) -> Layers:
        raise NotImplementedError("use QCNN, CNN25D, CNN3D or ACSCNN, or define layers() in a subclass")

    def forward(self, volumes: Tensor) -> Tensor:
        if tuple(volumes.shape[1:]) != (1, self.size, self.size, self.size):
            raise ValueError(
                f"input has shape {tuple(volumes.shape)}, but this model takes "
                f"(N, 1, {self.size}, {self.size}, {self.size}): reshape it, or build the model with its size"
            )
        # A quaternion's real part is its first block.
        return self.head(self.embed(volumes))[:, : self.num_classes]

    def embed(self, volumes: Tensor) -> Tensor:
        """What the head gets, `(N, channels)`."""
        return self.features(self.stem(volumes))
