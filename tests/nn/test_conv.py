"""The convolution and linear layers, against the stock layers that they stand in for."""

import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qkernels
from qkernels import QConv2d, QConvTranspose2d, QLinear
from qkernels.reference import quaternion_layer

PRODUCTS = pytest.mark.parametrize("product", ["separable", "hamilton"])
CONVOLUTIONS = [f"Conv{kind}{dims}d" for kind in ("", "Transpose") for dims in (1, 2, 3)]


def through_stock(name, layer, arguments, x, **call):
    """The product over a stock layer of a quarter of the channels, which does its own padding."""
    real = getattr(nn, name)(layer.in_channels // 4, layer.out_channels // 4, bias=False, **arguments)

    def convolve(part, filters):
        return torch.func.functional_call(real, {"weight": filters}, part, call)

    return quaternion_layer(convolve, x, layer.weight, layer.bias, layer.product)


@pytest.mark.parametrize("name", [*CONVOLUTIONS, "Linear"])
def test_signature_is_the_stock_layers(name):
    def defaults(cls):
        return [(p.name, p.default) for p in inspect.signature(cls).parameters.values()]

    assert defaults(getattr(qkernels, f"Q{name}")) == [*defaults(getattr(nn, name)), ("product", "separable")]


@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
@pytest.mark.parametrize("padding", ["same", "valid", "numbers"])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_padding_modes(dims, mode, padding):
    arguments = {"kernel_size": (4, 3, 2)[:dims], "dilation": (1, 2, 3)[:dims], "groups": 2}
    arguments |= {"padding_mode": mode, "padding": (2, 0, 1)[:dims] if padding == "numbers" else padding}
    layer = getattr(qkernels, f"QConv{dims}d")(8, 16, dtype=torch.float64, **arguments)
    x = torch.randn(2, 8, *(7, 6, 5)[:dims], dtype=torch.float64)
    assert_close(layer(x), through_stock(f"Conv{dims}d", layer, arguments, x))
    assert_close(layer(x[1]), layer(x)[1])


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding_keeps_channels_last(mode):
    x = torch.randn(2, 8, 5, 6).contiguous(memory_format=torch.channels_last)
    y = QConv2d(8, 8, 3, padding=1, padding_mode=mode)(x)
    assert y.is_contiguous(memory_format=torch.channels_last)


@PRODUCTS
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_output_padding_and_output_size(dims, product):
    name = f"ConvTranspose{dims}d"
    arguments = {"kernel_size": 3, "stride": 3, "padding": 1, "output_padding": 1, "dilation": 2, "groups": 2}
    layer = getattr(qkernels, f"Q{name}")(16, 8, dtype=torch.float64, product=product, **arguments)
    x = torch.randn(2, 16, *[3] * dims, dtype=torch.float64)
    assert_close(layer(x), through_stock(name, layer, arguments, x))
    size = (11, 9, 10)[:dims]
    expected = through_stock(name, layer, arguments, x, output_size=size)
    assert_close(layer(x, output_size=list(size)), expected)
    assert_close(layer(x, output_size=expected.shape), expected)
    assert_close(layer(x[0], output_size=expected[0].shape), expected[0])


def test_output_size_out_of_reach_names_the_range():
    layer, x = QConvTranspose2d(4, 4, 3, stride=2), torch.randn(1, 4, 5, 5)
    with pytest.raises(ValueError, match=r"\(13, 11\).*\(11, 11\) to \(12, 12\)"):
        layer(x, output_size=(13, 11))
    with pytest.raises(ValueError, match="must have 2 values"):
        layer(x, output_size=(11,))


@PRODUCTS
@pytest.mark.parametrize(
    ("name", "arguments", "size"),
    [
        ("Conv2d", (128, 64, 3), (8, 8)),
        ("Conv2d", (128, 256, 3, 1, 0, 1, 4), (8, 8)),
        ("Conv3d", (32, 64, 3), (5, 5, 5)),
        ("ConvTranspose2d", (128, 64, 4, 2), (8, 8)),
        ("Linear", (512, 256), ()),
    ],
)
def test_initialisation_gives_the_stock_layers_scale(name, arguments, size, product):
    torch.manual_seed(0)
    x = torch.randn(8, arguments[0], *size)
    ours = getattr(qkernels, f"Q{name}")(*arguments, product=product)
    assert ours(x).std().item() == pytest.approx(getattr(nn, name)(*arguments)(x).std().item(), rel=0.05)


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (QConv2d(16, 24, (3, 5), groups=2), {"weight": (24, 2, 3, 5), "bias": (24,)}),
        (QConvTranspose2d(16, 24, 3, groups=2), {"weight": (16, 3, 3, 3), "bias": (24,)}),
        (QLinear(16, 24, bias=False), {"weight": (24, 4)}),
    ],
)
def test_state_dict(layer, shapes):
    assert {name: tensor.shape for name, tensor in layer.state_dict().items()} == shapes


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: QConv2d(3, 8, 3), "in_channels=3 .* multiple of 4 .* use 4$"),
        (lambda: QConv2d(8, 10, 3), "out_channels=10 .* use 8 or 12"),
        (lambda: QConv2d(8.0, 8, 3), "in_channels=8.0 .* use 8"),
        (lambda: QConv2d(16, 16, 3, groups=3), "multiple of 12 .*groups=3.* use 12 or 24"),
        (lambda: QConv2d(8, 8, 3, groups=0), "groups=0 must be a positive"),
        (lambda: QConv2d(8, 8, (3, 3, 3)), r"kernel_size=\(3, 3, 3\) .* 2 of them"),
        (lambda: QConv2d(8, 8, 3, stride=2, padding="same"), "needs stride 1"),
        (lambda: QConv2d(8, 8, 3, padding_mode="mirror"), "'mirror' .* 'reflect'"),
        (lambda: QConv2d(8, 8, 3, product="cayley"), "'cayley' .* 'hamilton'"),
        (lambda: QConvTranspose2d(8, 8, 3, padding_mode="reflect"), "use 'zeros'$"),
        (lambda: QConvTranspose2d(8, 8, 3, 2, output_padding=2), "less than stride"),
        (lambda: QLinear(8, 10), "out_features=10 .* use 8 or 12"),
    ],
)
def test_bad_arguments_fail_at_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_repr_shows_what_is_unusual():
    assert repr(QConv2d(8, 16, 3, padding=1, groups=2, bias=False)) == (
        "QConv2d(8, 16, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), groups=2, product='separable', "
        "bias=False)"
    )


def test_sizes_may_be_arrays():
    layer = qkernels.QConv2d(8, 8, torch.tensor([3, 5]).numpy())
    assert layer.kernel_size == (3, 5)
