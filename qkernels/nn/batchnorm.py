"""Quaternion batch normalisation."""

from typing import Any

from torch import nn

from ..arguments import check_channels


class QBatchNorm2d(nn.BatchNorm2d):
    """Normalises each part of each quaternion channel on its own."""

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        check_channels("num_features", num_features)
        super().__init__(num_features, *args, **kwargs)
