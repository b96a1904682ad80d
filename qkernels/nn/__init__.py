"""Quaternion layers, with the signatures of their `torch.nn` namesakes, and the tools around them."""

from .batchnorm import QBatchNorm1d, QBatchNorm2d, QBatchNorm3d
from .checkpoints import import_checkpoint
from .conv import QConv1d, QConv2d, QConv3d, QConvTranspose1d, QConvTranspose2d, QConvTranspose3d
from .conversion import convert
from .converter import QConverter
from .fused import FusedBlock
from .groupnorm import QGroupNorm
from .initialisation import polar_init_
from .linear import QLinear
from .parts import cat, channel_shuffle, chunk, from_rgb, magnitude, real_part, to_rgb
from .pooling import QMaxPool1d, QMaxPool2d, QMaxPool3d

__all__ = [
    "FusedBlock",
    "QBatchNorm1d",
    "QBatchNorm2d",
    "QBatchNorm3d",
    "QConv1d",
    "QConv2d",
    "QConv3d",
    "QConvTranspose1d",
    "QConvTranspose2d",
    "QConvTranspose3d",
    "QConverter",
    "QGroupNorm",
    "QLinear",
    "QMaxPool1d",
    "QMaxPool2d",
    "QMaxPool3d",
    "cat",
    "channel_shuffle",
    "chunk",
    "convert",
    "from_rgb",
    "import_checkpoint",
    "magnitude",
    "polar_init_",
    "real_part",
    "to_rgb",
]
