"""The three real networks that the Q-CNN is compared with, all channels-last."""

import torch
from torch import Tensor, nn

from .acs import ACSConv3d
from .classifier import Classifier, Layers
from .pooling import Halve3d


class _SlicesAsChannels(nn.Module):
    def forward(self, volumes: Tensor) -> Tensor:
        return volumes.squeeze(1).contiguous(memory_format=torch.channels_last)


class _ChannelsLast3d(nn.Module):
    def forward(self, volumes: Tensor) -> Tensor:
        # With one channel both layouts hold the same bytes; convolutions tell them apart by the strides.
        return volumes.contiguous().view(-1, *volumes.shape[2:], 1).movedim(-1, 1)


def _conv2d(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.utils.convert_conv2d_weight_memory_format(conv, torch.channels_last)


def _conv3d(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv3d(inputs, outputs, 3, padding=1)
    return nn.utils.convert_conv3d_weight_memory_format(conv, torch.channels_last_3d)


class CNN25D(Classifier):
    """2D convolutions, with the slices along the first axis as channels."""

    @staticmethod
    def layers(size: int) -> Layers:
        return Layers(1.66, 1, _SlicesAsChannels(), size, _conv2d, nn.BatchNorm2d, nn.AvgPool2d(2), nn.Linear)


class CNN3D(Classifier):
    """3×3×3 convolutions."""

    @staticmethod
    def layers(size: int) -> Layers:
        return Layers(1.0, 1, _ChannelsLast3d(), 1, _conv3d, nn.BatchNorm3d, Halve3d(), nn.Linear)


class ACSCNN(Classifier):
    """3×3 filters, a third of them in each of the axial, coronal and sagittal planes."""

    @staticmethod
    def layers(size: int) -> Layers:
        return Layers(1.7, 1, _ChannelsLast3d(), 1, ACSConv3d, nn.BatchNorm3d, Halve3d(), nn.Linear)
