"""Batch and group normalisation, against their definitions in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qkernels
from qkernels import QBatchNorm1d, QBatchNorm2d, QGroupNorm

MODES = pytest.mark.parametrize("mode", ["component", "variance", "whiten"])
JOINT_MODES = pytest.mark.parametrize("mode", ["variance", "whiten"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def norm_for(shape, **options):
    return getattr(qkernels, f"QBatchNorm{max(len(shape) - 2, 1)}d")(shape[1], **options)


def perturbed(layer):
    for parameter in layer.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.3)
    return layer


def correlated(*shape):
    mix = torch.eye(4) * torch.tensor([1, 2, 3, 4]) + 0.5
    return torch.einsum("pq,nq...->np...", mix, torch.randn(shape).unflatten(1, (4, -1))).flatten(1, 2) + 1


def samples(x):
    """(quaternion channel, part, value)."""
    return x.transpose(0, 1).flatten(1).unflatten(0, (4, -1)).transpose(0, 1)


def covariances(x):
    return torch.stack([channel.cov(correction=0) for channel in samples(x)])


def defined(layer, x, mean, covariance):
    """The layer's output in the form of `samples`, given statistics `(C, 4, 1)` and `(C, 4, 4)`."""
    identity = torch.eye(4, dtype=x.dtype)
    if layer.mode == "component":
        covariance = covariance * identity
    if layer.mode == "variance":
        covariance = (covariance * identity).sum((1, 2), keepdim=True) / 4 * identity
    y = torch.linalg.solve(torch.linalg.cholesky(covariance + layer.eps * identity), samples(x) - mean)
    if not layer.affine:
        return y
    gain = torch.diag_embed(layer.weight.view(4, -1).T)
    if layer.mode == "whiten":
        rows, columns = torch.triu_indices(4, 4, 1)
        gain[:, rows, columns] = gain[:, columns, rows] = layer.coupling
    return gain @ y + layer.bias.view(4, -1).T.unsqueeze(2)


def relative_error(actual, exact):
    return ((actual - exact).norm() / exact.norm()).item()


@MODES
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "shape", [(40, 8), (3, 12, 11), (1, 4, 6, 5), (2, 12, 17, 16), (2, 8, 3, 4, 5)], ids=str
)
def test_training_output_and_gradients(shape, channels_last, affine, mode):
    layer = perturbed(norm_for(shape, mode=mode, affine=affine))
    x, dy = correlated(*shape).contiguous(), torch.randn(shape)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    twin, exact_x = copy.deepcopy(layer).double(), x.double().requires_grad_()
    y = layer(x.requires_grad_())
    exact = defined(twin, exact_x, samples(exact_x).mean(2, keepdim=True), covariances(exact_x))
    assert relative_error(samples(y), exact) < 5e-6
    assert len(shape) < 4 or y.stride() == x.stride()
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], dy)
    exact_gradients = torch.autograd.grad(exact, [exact_x, *twin.parameters()], samples(dy).double())
    assert max(map(relative_error, gradients, exact_gradients)) < 1e-5


@MODES
@pytest.mark.parametrize("momentum", [0.3, None])
def test_evaluation_uses_running_statistics(momentum, mode):
    layer = perturbed(QBatchNorm2d(8, momentum=momentum, mode=mode)).double()
    mean, covariance = torch.zeros(2, 4, 1).double(), torch.eye(4).double()
    for step in (1, 2, 3):
        x, share = correlated(2, 8, 3, 4).double(), momentum or 1 / step
        layer(x)
        mean = mean + share * (samples(x).mean(2, keepdim=True) - mean)
        covariance = covariance + share * (covariances(x) * 24 / 23 - covariance)
    restored = QBatchNorm2d(8, mode=mode).double().eval()
    restored.load_state_dict(layer.state_dict())
    x = torch.randn(1, 8, 1, 1).double()
    assert_close(samples(restored(x)), defined(layer, x, mean, covariance))
    assert_close(restored.state_dict(), layer.state_dict())


@MODES
def test_without_running_statistics_evaluation_uses_the_batch(mode):
    layer, x = QBatchNorm2d(8, track_running_stats=False, mode=mode), correlated(2, 8, 4, 4)
    assert_close(layer(x), layer.eval()(x))
    assert not list(layer.buffers())


@MODES
def test_reset(mode):
    layer = perturbed(QBatchNorm2d(8, mode=mode))
    layer(correlated(2, 8, 4, 4))
    layer.reset_parameters()
    assert_close(layer.state_dict(), QBatchNorm2d(8, mode=mode).state_dict())


def test_default_is_the_stock_norm():
    ours, stock, x = QBatchNorm2d(8), nn.BatchNorm2d(8), correlated(2, 8, 4, 4)
    assert torch.equal(ours(x), stock(x))
    assert_close(ours.state_dict(), stock.state_dict())


def test_whitening_survives_initialisers_written_for_stock_norms():
    layer = QBatchNorm2d(8, mode="whiten")
    nn.init.ones_(layer.weight)
    assert_close(covariances(layer(correlated(4, 8, 8, 8))), torch.eye(4).expand(2, 4, 4), atol=1e-4, rtol=0)


def degenerate(kind):
    r, i, j, k = torch.randn(4, 3, 2, 16, 16)
    parts = {
        "zeros": (r * 0, r * 0, r * 0, r * 0),
        "constant": (r * 0 + 0.1, r * 0 - 3, r * 0 + 255, r * 0 + 7),
        "zero real part": (r * 0, i, j, k),
        "grey": (r * 0, i, i, i),
        "dependent": (r, 0.3 * r, i, 0.7 * r - 1.1 * i),
    }
    return torch.cat(parts[kind], 1)


@MODES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize("kind", ["zeros", "constant", "zero real part", "grey", "dependent"])
def test_singular_statistics_stay_bounded(kind, scale, dtype, mode):
    layer = QBatchNorm2d(8, momentum=None, mode=mode, dtype=dtype)
    x = (degenerate(kind) * (1 if kind == "constant" else scale)).to(dtype).requires_grad_()
    for y in (layer(x), layer.eval()(x)):
        assert y.dtype == dtype
        assert y.abs().max() < 10
        gradients = torch.autograd.grad(y, [x, *layer.parameters()], torch.randn_like(y))
        assert all(gradient.isfinite().all() for gradient in gradients)


@JOINT_MODES
def test_a_large_mean_does_not_spoil_the_variance(mode):
    layer, x = QBatchNorm2d(4, momentum=None, mode=mode), torch.randn(8, 4, 64, 64) + 100
    layer(x)
    exact = samples(x.double())[0].cov()
    assert relative_error(layer.running_cov[0], exact if mode == "whiten" else exact.trace() / 4) < 1e-5


@JOINT_MODES
def test_autocast_leaves_the_statistics_in_float32(mode):
    layer, x = QBatchNorm2d(8, mode=mode), (300 * correlated(2, 8, 6, 6)).half()
    with torch.autocast("cpu", torch.float16):
        y = layer(x)
    assert torch.equal(y, layer(x.float()).half())


@MODES
def test_empty_batch_and_single_value(mode):
    layer = QBatchNorm1d(8, mode=mode)
    y = layer(torch.zeros(0, 8))
    y.sum().backward()
    assert y.shape == (0, 8)
    assert not layer.running_mean.any()
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(torch.randn(1, 8))
    assert layer.eval()(torch.zeros(0, 8)).shape == (0, 8)


@JOINT_MODES
def test_sync_conversion_refuses_to_change_the_mode(mode):
    with pytest.raises(AttributeError, match="SyncBatchNorm"):
        nn.SyncBatchNorm.convert_sync_batchnorm(QBatchNorm2d(8, mode=mode))


@MODES
def test_weight_averaging_refreshes_the_statistics(mode):
    layer, x = QBatchNorm2d(8, mode=mode), correlated(2, 8, 4, 4)
    torch.optim.swa_utils.update_bn([x], layer)
    assert_close(layer.running_mean, x.mean((0, 2, 3)))


def test_group_norm_groups_quaternion_channels():
    layer, x = perturbed(QGroupNorm(3, 24)), correlated(2, 24, 5, 4)
    pieces = zip(x.chunk(4, 1), layer.weight.chunk(4), layer.bias.chunk(4), strict=True)
    assert_close(layer(x), torch.cat([nn.functional.group_norm(part, 3, w, b) for part, w, b in pieces], 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: QBatchNorm2d(10), "num_features=10 .* 8 or 12"),
        (lambda: QBatchNorm2d(8, mode="full"), "'full' .* 'whiten'"),
        (lambda: QBatchNorm2d(4, mode="whiten")(torch.zeros(2, 8, 3, 3)), "num_features=4"),
        (lambda: QBatchNorm2d(8, mode="variance")(torch.zeros(2, 8, 3)), "4D input"),
        (lambda: QGroupNorm(8, 16), "num_channels=16 .* use 32"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_16_bit_whitening_norm_evaluates_as_it_trained():
    torch.manual_seed(0)
    grey, noise = torch.randn(16, 2, 12, 12), 0.1 * torch.randn(2, 16, 2, 12, 12)
    x = torch.cat([torch.randn_like(grey), grey, grey + noise[0], grey + noise[1]], 1).bfloat16()
    layer = qkernels.QBatchNorm2d(8, mode="whiten", momentum=None).bfloat16()
    trained = layer(x).double()
    assert (layer.eval()(x).double() - trained).norm() < 8e-3 * trained.norm()


@JOINT_MODES
@pytest.mark.parametrize("shape", [(3, 4, 2, 2), (1, 4, 16, 16)], ids=str)
def test_second_derivatives_are_those_of_the_traced_form(mode, shape):
    layer = perturbed(QBatchNorm2d(4, mode=mode, track_running_stats=False)).double()
    x = correlated(*shape).double().requires_grad_()
    loss = lambda x: layer(x).sin().sum()  # noqa: E731
    slopes = torch.autograd.grad(loss(x), x, create_graph=True)[0], torch.func.grad(loss)(x)
    assert_close(*(torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()]) for slope in slopes))


@pytest.mark.parametrize("mode", ["component", "variance", "whiten"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(1, 8, 5, 4), (1, 8, 1, 6), (3, 8, 6, 1)], ids=str)
@pytest.mark.parametrize("odd", ["input", "gradient"])
def test_any_stride_on_an_axis_of_one(mode, training, shape, odd):
    def odd_strides(t):
        t = t.contiguous(memory_format=torch.channels_last)
        return t.as_strided(shape, [8 if n == 1 else step for n, step in zip(shape, t.stride(), strict=True)])

    def gradients(x, dy):
        return torch.autograd.grad(norm(x.requires_grad_()), [x, *norm.parameters()], dy)

    torch.manual_seed(0)
    norm = qkernels.QBatchNorm2d(8, mode=mode, momentum=0.0, dtype=torch.float64).train(training)
    x, dy = (torch.randn(shape, dtype=torch.float64) for _ in range(2))
    found = gradients(odd_strides(x), dy) if odd == "input" else gradients(x.clone(), odd_strides(dy))
    torch.testing.assert_close(found, gradients(x.clone(), dy))


@pytest.mark.parametrize("mode", ["variance", "whiten"])
def test_training_leaves_an_earlier_evaluations_gradient_alone(mode):
    norm, x = qkernels.QBatchNorm2d(8, mode=mode).eval(), torch.randn(4, 8, 3, 3) + 5
    expected = torch.autograd.grad(norm(x).sum(), norm.weight)
    y = norm(x)
    norm.train()(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), norm.weight), expected)
