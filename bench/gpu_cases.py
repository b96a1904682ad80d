"""The calls behind each GPU target, with their dtypes."""

from torch import bfloat16, float16, float32

from tests.shapes import QCNN_LAYERS, RESNET_LAYERS, Case

TARGETS = {
    "Q-CNN layers": [(case, bfloat16) for case in QCNN_LAYERS],
    "ResNet layers": [(case, bfloat16) for case in RESNET_LAYERS],
}
ROWS = TARGETS | {
    "Other calls": [
        (QCNN_LAYERS[2].but("float16"), float16),
        (QCNN_LAYERS[0].but("float32"), float32),
        (QCNN_LAYERS[3].but("float32"), float32),
        (RESNET_LAYERS[1].but("batch-512", batch=512), bfloat16),
        (RESNET_LAYERS[3].but("batch-512", batch=512), bfloat16),
        (RESNET_LAYERS[2].but("hamilton", product="hamilton"), bfloat16),
        (Case("tiny", 1, 4, 4, (8, 8)), float32),
        (Case("large-image", 8, 36, 76, (240, 320)), bfloat16),
        (Case("pointwise", 64, 256, 512, (28, 28), kernel=1, padding=0), bfloat16),
        (Case("five-by-five", 32, 96, 96, (48, 48), kernel=5, padding=2), bfloat16),
        (Case("strided", 64, 128, 256, (56, 56), stride=2), bfloat16),
        (Case("depthwise", 32, 256, 256, (56, 56), groups=64), bfloat16),
        (Case("transposed", 32, 256, 128, (32, 32), kernel=4, stride=2, transposed=True), bfloat16),
        (Case("signal", 16, 128, 128, (16000,), kernel=7, padding=3), bfloat16),
        (Case("volume", 4, 48, 48, (48, 48, 48)), bfloat16),
        (Case("linear", 8192, 2048, 2048, ()), bfloat16),
    ],
}
