"""`qkernels.convert`."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torchvision import models

import qkernels
from qkernels import QConv2d, QConvTranspose2d, QLinear
from qkernels.nn.weighted import WeightedLayer


def converted(model, *arguments, **options):
    with pytest.warns(UserWarning, match="qkernels.convert swapped") as caught:
        result = qkernels.convert(model, *arguments, **options)
    return result, str(caught[-1].message)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = (
            nn.Conv2d(3, 8, 3, padding=1),
            nn.Conv2d(8, 16, 3, 2, 1, padding_mode="reflect"),
        )
        self.up, self.last = nn.ConvTranspose2d(16, 8, 3, 2, 1, 1), nn.Conv2d(16, 4, 3, padding="same")

    def forward(self, x):
        skip = self.first(x).relu()
        return self.last(torch.cat([skip, self.up(self.down(skip).relu())], 1))


@pytest.mark.parametrize(
    ("build", "product", "words"),
    [
        (models.resnet18, "hamilton", "Left conv1: 3 to 64 channels"),
        (models.regnet_x_400mf, "separable", "Left stem.0:"),
        (models.mobilenet_v3_small, "hamilton", "depthwise"),
        (lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32), "separable", "MultiheadAttention reads"),
        (lambda: models.SwinTransformer([4, 4], 16, [1, 1], [2, 2], [2, 2]), "hamilton", "attn.qkv"),
        (UNet, "hamilton", "in UNet. On the channel axis"),
    ],
    ids=["resnet", "regnet", "mobilenet", "vit", "swin", "unet"],
)
def test_whole_models_train_and_evaluate(build, product, words):
    original, x = build(), torch.randn(2, 3, 32, 32)
    before, kinds = copy.deepcopy(original.state_dict()), [type(module) for module in original.modules()]
    model, report = converted(original, product)
    assert words in report
    assert "new weights" in report
    assert {layer.product for layer in model.modules() if isinstance(layer, WeightedLayer)} == {product}
    real = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    assert all(name in report for name in real)

    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    with torch.no_grad():
        assert model.eval()(x).shape == original.eval()(x).shape
    assert_close(original.state_dict(), before, rtol=0, atol=0)
    assert [type(module) for module in original.modules()] == kinds
    assert all(parameter.grad is None for parameter in original.parameters())


def test_geometry_and_the_other_layers_carry_over():
    original = UNet()
    model, _ = converted(original)
    assert (type(model.down), type(model.up)) == (QConv2d, QConvTranspose2d)
    assert (model.down.padding_mode, model.up.output_padding, model.last.padding) == (
        "reflect",
        (1, 1),
        "same",
    )
    assert torch.equal(model.first.weight, original.first.weight)


def test_keeps_device_dtype_layout_and_each_layers_mode():
    original = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False).eval(), nn.Linear(8, 8, device="meta").half())
    model, _ = converted(original.to(memory_format=torch.channels_last))
    assert [(m.weight.device.type, m.weight.dtype, m.training, m.bias is None) for m in model] == [
        ("cpu", torch.float32, False, True),
        ("meta", torch.float16, True, False),
    ]
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_a_lone_layer():
    assert type(converted(nn.Linear(4, 8))[0]) is QLinear


def test_shared_layers_and_tied_weights_stay_so():
    shared, tied = nn.Linear(8, 8), nn.Linear(8, 8)
    tied.weight = shared.weight
    model, _ = converted(nn.Sequential(shared, shared, nn.ModuleDict({"inner": shared}), tied))
    assert type(model[0]) is type(model[3]) is QLinear
    assert model[0] is model[1] is model[2]["inner"]
    assert model[3].weight is model[0].weight
    assert model[3].bias is not model[0].bias


def test_a_head_tied_to_an_embedding_stays_real():
    original = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16))
    original[1].weight = original[0].weight
    model, report = converted(original)
    assert model[1].weight is model[0].weight
    assert "Left 1: a parameter is tied" in report


def test_transformer_still_takes_its_evaluation_path():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    model, report = converted(layer)
    x = torch.randn(2, 3, 16)
    with torch.no_grad():
        assert torch.equal(model(x), layer(x))
    assert "linear1, linear2: TransformerEncoderLayer reads the weight" in report


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(8, 8), nn.Linear(8, 8)
        self.listed = nn.ModuleList([nn.Linear(8, 8)])
        nn.init.zeros_(self.called.weight)

    def decode(self, x):
        return sum(x @ layer.weight for layer in self.listed)

    def forward(self, x):
        return self.decode(F.linear(self.called(x.to(self.called.weight.dtype)), self.read.weight))


def test_any_parent_that_reads_a_weight_is_noticed():
    model, report = converted(Reader())
    assert type(model.called) is QLinear
    assert "Left read, listed.0: Reader reads the weight" in report
    assert model(torch.randn(2, 8)).shape == (2, 8)


def _project(layer, x):
    return x @ layer.weight


def _decode(layer, x):
    return _project(layer, x)


def _tied(model, x):
    return x @ model.read.weight


class _Tools:
    @staticmethod
    def project(layer, x):
        return _project(layer, x)


class _Head(nn.Module):
    def forward(self, layer, x):
        return x @ layer.weight


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: _decode(self.read, self.called(x)),
        lambda self, x: _tied(self, self.called(x)),
        lambda self, x: _Tools.project(self.read, self.called(x)),
        lambda self, x: self.stored(self.read, self.called(x)),
        lambda self, x: self.head(self.read, self.called(x)),
        (lambda inner: lambda self, x: inner(self.read, self.called(x)))(_project),
    ],
    ids=["function", "given-the-model", "class", "attribute", "another-module", "closure"],
)
def test_a_read_outside_the_modules_methods_is_noticed(forward):
    original = type("Model", (nn.Module,), {"forward": forward})()
    original.called, original.read = nn.Linear(8, 8), nn.Linear(8, 8)
    original.stored, original.head = partial(_project), _Head()
    model, _ = converted(original)
    assert (type(model.called), type(model.read)) == (QLinear, nn.Linear)
    assert model(torch.randn(2, 8)).shape == (2, 8)


def test_a_helpers_read_of_one_weight_spares_the_layers_in_a_list():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return _project(self.read, x)

    original = type("Model", (nn.Module,), {"forward": forward})()
    original.layers, original.read = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]), nn.Linear(8, 8)
    model, _ = converted(original)
    assert [type(layer) for layer in (*model.layers, model.read)] == [QLinear, QLinear, nn.Linear]


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (parametrizations.spectral_norm, "subclass"),
        (lambda _: nn.LazyLinear(8), "subclass"),
        (lambda layer: prune.identity(layer, "weight"), "hooks"),
        (lambda layer: layer.requires_grad_(False), "frozen"),
    ],
)
def test_layers_that_would_lose_something_are_left(prepare, words):
    model, report = converted(nn.Sequential(prepare(nn.Linear(8, 8)), nn.Linear(8, 4)))
    assert [isinstance(layer, QLinear) for layer in model] == [False, True]
    assert words in report
    assert model(torch.randn(2, 8)).shape == (2, 4)


def test_skip():
    original = nn.Sequential(nn.Sequential(nn.Linear(8, 8)), nn.Linear(8, 8))
    model, report = converted(original, skip=["0"])
    assert (type(model[0][0]), type(model[1])) == (nn.Linear, QLinear)
    assert "Left 0.0: named in skip" in report
    with pytest.raises(AttributeError, match="head"):
        qkernels.convert(original, skip="head")


def test_what_users_added_to_a_layer_is_kept():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].bias.requires_grad_(False)
    model[0].no_decay = True
    model[1].register_buffer("mask", torch.ones(8))
    model.taps = [model(torch.ones(1, 8))]
    with pytest.warns(UserWarning, match="Left 1: its mask would be lost"):
        converted = qkernels.convert(model)
    assert isinstance(converted[0], qkernels.QLinear)
    assert converted[0].no_decay and not converted[0].bias.requires_grad
    assert torch.equal(converted.taps[0], model.taps[0])
