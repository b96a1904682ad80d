"""The quaternion network."""

from functools import partial

from torch import Tensor, nn

from ..nn import FusedBlock, QBatchNorm2d, QConv2d, QConverter, QLinear
from ..nn.fused import run_fused
from .classifier import Classifier, Layers


class QCNN(Classifier):
    """Projects a volume along its three axes into one quaternion image, and convolves that in 2D.

    >>> QCNN(num_classes=3, size=16)(torch.randn(2, 1, 16, 16, 16)).shape
    torch.Size([2, 3])
    """

    @staticmethod
    def layers(size: int) -> Layers:
        conv = partial(QConv2d, kernel_size=3, padding=1)
        return Layers(
            0.8, 4, QConverter(size), size, conv, QBatchNorm2d, nn.AvgPool2d(2), QLinear, FusedBlock
        )

    def embed(self, volumes: Tensor) -> Tensor:
        return run_fused([self.stem, self.features], volumes)
