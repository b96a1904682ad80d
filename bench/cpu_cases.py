"""The CPU calls behind each speed target."""

from tests.shapes import QCNN_LAYERS, Case

HAMILTON = {"product": "hamilton"}
POINTWISE = {"kernel": 1, "padding": 0}

# No tiling rule or constant was chosen with these.
HELD_BACK = [
    Case("7x7-batch-64", 64, 308, 372, (7, 7)),
    Case("13x17-batch-5", 5, 180, 116, (13, 17)),
    Case("27x27-batch-1", 1, 212, 268, (27, 27)),
    Case("35x45-batch-24", 24, 76, 92, (35, 45)),
    Case("57x75-batch-3", 3, 148, 44, (57, 75)),
    Case("111x111-batch-8", 8, 28, 60, (111, 111)),
    Case("240x320-batch-1", 1, 68, 84, (240, 320)),
    Case("240x320-batch-4", 4, 12, 36, (240, 320)),
]

HAMILTON_3X3 = [
    Case(f"hamilton-{channels}", 32, channels, channels, (size, size), **HAMILTON)
    for channels, size in [(64, 56), (128, 28), (256, 14)]
]

VOLUMES = [
    Case(f"{product}-volume-{inputs}", batch, inputs, outputs, (size,) * 3, product=product)
    for product in ("separable", "hamilton")
    for batch, inputs, outputs, size in [(2, 32, 64, 32), (4, 108, 108, 16)]
]

LARGE_HAMILTON = [
    Case("hamilton-signal", 16, 256, 256, (1000,), kernel=5, padding=2, **HAMILTON),
    Case("hamilton-1x1", 32, 256, 512, (14, 14), **POINTWISE, **HAMILTON),
    Case("hamilton-strided", 32, 128, 256, (28, 28), stride=2, **HAMILTON),
    Case("hamilton-transposed", 16, 256, 128, (16, 16), kernel=4, stride=2, transposed=True, **HAMILTON),
    Case("hamilton-linear", 1024, 1024, 2048, (), **HAMILTON),
]

OTHERS = [
    Case("tiny", 1, 4, 4, (8, 8)),
    Case("tiny-hamilton", 2, 16, 16, (8, 8), **HAMILTON),
    Case("tiny-linear", 4, 32, 16, ()),
    Case("linear", 256, 1024, 1024, ()),
    Case("linear-batch-1", 1, 2048, 2048, (), **HAMILTON),
    Case("signal", 8, 64, 128, (4000,), kernel=9, padding=4),
    Case("1x1", 16, 256, 64, (28, 28), **POINTWISE),
    Case("1x1-one-quaternion", 4, 4, 4, (256, 256), **POINTWISE),
    Case("1x1-strided", 32, 128, 256, (28, 28), stride=2, **POINTWISE, **HAMILTON),
    Case("5x5", 8, 64, 96, (32, 32), kernel=5, padding=2),
    Case("7x7-kernel", 4, 128, 128, (28, 28), kernel=7, padding=3),
    Case("7x7-stem", 8, 4, 64, (112, 112), kernel=7, stride=2, padding=3),
    Case("strided", 16, 128, 256, (28, 28), stride=2),
    Case("dilated", 4, 128, 128, (33, 33), dilation=4, padding=4),
    Case("dilated-24", 1, 256, 256, (65, 65), dilation=24, padding=24),
    Case("transposed", 8, 128, 64, (32, 32), kernel=2, stride=2, padding=0, transposed=True),
    Case("groups", 16, 256, 256, (14, 14), groups=8),
    Case("depthwise", 16, 128, 128, (28, 28), groups=32),
]

ROWS: dict[str, list[Case]] = {
    "Q-CNN layers": QCNN_LAYERS,
    "Held-back 3×3": HELD_BACK,
    "Hamilton 3×3": HAMILTON_3X3,
    "3×3×3": VOLUMES,
    "Other large Hamilton calls": LARGE_HAMILTON,
    "Every other call": OTHERS,
}

# Sizes and options at the edges of what people run.
EDGES = [
    Case("batch-1", 1, 64, 64, (56, 56)),
    Case("batch-1-small", 1, 128, 128, (14, 14)),
    Case("batch-1-1x1", 1, 256, 256, (14, 14), **POINTWISE),
    Case("one-quaternion", 8, 4, 4, (200, 200)),
    Case("one-quaternion-in", 8, 4, 32, (150, 150)),
    Case("one-quaternion-out", 8, 32, 4, (150, 150)),
    Case("one-quaternion-volume", 1, 4, 4, (60, 60, 60)),
    Case("two-quaternions", 16, 8, 8, (90, 90)),
    Case("1024-channels", 8, 1024, 1024, (10, 10)),
    Case("1024-channels-batch-1", 1, 1024, 1024, (7, 7)),
    Case("1024-channels-1x1", 4, 1024, 1024, (12, 12), **POINTWISE),
    Case("2048-image", 1, 4, 8, (2048, 2048)),
    Case("16-channels", 1, 16, 16, (700, 700)),
    Case("5x5-wide", 2, 192, 192, (30, 30), kernel=5, padding=2),
    Case("5x5-one-quaternion", 4, 4, 4, (180, 180), kernel=5, padding=2),
    Case("7x7-wide", 1, 160, 160, (40, 40), kernel=7, padding=3),
    Case("stride-2-one-quaternion", 8, 4, 8, (128, 128), stride=2, **HAMILTON),
    Case("stride-2-narrow", 8, 16, 32, (120, 120), stride=2),
    Case("stride-2-wide", 4, 512, 512, (18, 18), stride=2),
    Case("stride-2-volume", 1, 32, 64, (30, 30, 30), stride=2),
    Case("patches", 8, 4, 192, (224, 224), kernel=16, stride=16, padding=0),
    Case("depthwise-3x3", 8, 192, 192, (40, 40), groups=48),
    Case("depthwise-7x7", 8, 96, 96, (40, 40), kernel=7, padding=3, groups=24),
    Case("depthwise-stride-2", 8, 96, 96, (60, 60), stride=2, groups=24),
    Case("small-groups", 8, 256, 256, (28, 28), groups=32),
    Case("long-signal", 1, 32, 32, (200_000,)),
    Case("long-signal-one-quaternion", 1, 4, 4, (500_000,), kernel=15, padding=7),
    Case("long-signal-dilated", 1, 64, 64, (50_000,), dilation=512, padding=512),
    Case("long-signal-stride-5", 2, 4, 128, (160_000,), kernel=10, stride=5, padding=0),
    Case("long-signal-depthwise", 2, 128, 128, (10_000,), kernel=31, padding=15, groups=32),
    Case("narrow-linear", 100_000, 8, 8, ()),
]

_IN_SIXTEEN_BITS = {"tiny", "qcnn-3", "batch-1", "one-quaternion", "1024-channels", "1x1", "5x5", "7x7-wide"}
_IN_SIXTEEN_BITS |= {"strided", "depthwise-3x3", "signal", "linear", "hamilton-128", "hamilton-1x1"}
SIXTEEN_BITS = [case for cases in (*ROWS.values(), EDGES) for case in cases if case.name in _IN_SIXTEEN_BITS]
