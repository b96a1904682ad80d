"""Quaternion layers, with the signatures of their `torch.nn` namesakes."""

from .batchnorm import QBatchNorm2d
from .conv import QConv1d, QConv2d, QConv3d, QConvTranspose1d, QConvTranspose2d, QConvTranspose3d
from .converter import QConverter
from .linear import QLinear

__all__ = [
    "QBatchNorm2d",
    "QConv1d",
    "QConv2d",
    "QConv3d",
    "QConvTranspose1d",
    "QConvTranspose2d",
    "QConvTranspose3d",
    "QConverter",
    "QLinear",
]
