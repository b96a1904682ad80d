from copy import deepcopy

import pytest
import torch
from torch import nn

import qkernels
from qkernels.models import ACSCNN, CNN3D, CNN25D, MODELS, QCNN
from qkernels.models.acs import ACSConv3d
from qkernels.models.pooling import GlobalAverage, halve

from ..nn.fused_cases import assert_same, outcome
from ..pipelines.files import cuda


@pytest.mark.parametrize(
    ("model", "count"), [(QCNN, 309_680), (CNN25D, 305_134), (CNN3D, 300_427), (ACSCNN, 302_738)]
)
def test_parameter_counts_are_the_papers(model, count):
    assert sum(p.numel() for p in model(11).parameters()) == count


@pytest.mark.parametrize(("size", "batch"), [(4, 1), (7, 3)])
@pytest.mark.parametrize("model", MODELS.values())
def test_logits_and_a_gradient_for_every_parameter(model, size, batch):
    torch.manual_seed(0)
    network = model(5, size)
    logits = network(torch.randn(batch, 1, size, size, size))
    assert logits.shape == (batch, 5)
    logits.square().sum().backward()
    assert [name for name, p in network.named_parameters() if not p.grad.abs().sum() > 0] == []


@pytest.mark.parametrize("model", MODELS.values())
def test_evaluation_treats_each_volume_alone(model):
    network, volumes = model(2, 6).eval(), torch.randn(3, 1, 6, 6, 6)
    torch.testing.assert_close(network(volumes)[1:2], network(volumes[1:2]))


def test_qcnn_returns_the_real_part_of_six_quaternion_layers():
    network, outputs = QCNN(3, 8), []
    network.head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    with qkernels.record() as passes:
        logits = network(torch.randn(2, 1, 8, 8, 8))
    assert [p.weight_shape[0] // 4 for p in passes if p.form.endswith("fused")] == [12, 25, 51, 102]
    assert [p.weight_shape[0] // 4 for p in passes[-2:]] == [51, 3]
    assert torch.equal(logits, outputs[0].chunk(4, 1)[0])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [8, 13])
def test_qcnn_equals_its_separate_modules(size, training):
    torch.manual_seed(0)
    network, volumes = QCNN(3, size, dropout=0).train(training), torch.randn(4, 1, size, size, size)
    with qkernels.use_backend("torch"):
        exact = outcome(deepcopy(network).double(), volumes.double())
    assert_same(outcome(network, volumes), exact)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("model", [CNN25D, CNN3D, ACSCNN])
def test_baselines_stay_channels_last_in_both_directions(model, device):
    network, seen = model(2, 8).to(device), []

    def note(module, inputs, output):
        seen.append(output.stride(1))
        output.register_hook(lambda grad: seen.append(grad.stride(1)))

    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d | ACSConv3d | nn.BatchNorm2d | nn.BatchNorm3d):
            module.register_forward_hook(note)
    network(torch.randn(2, 1, 8, 8, 8, device=device)).sum().backward()
    assert seen == [1] * 16


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("size", [(4, 6, 8), (5, 4, 7)])
def test_poolings_equal_the_stock_ones(size, layout):
    x = torch.randn(2, 3, *size).contiguous(memory_format=layout)
    for by_reduction in (False, True):
        torch.testing.assert_close(halve(x, by_reduction), nn.AvgPool3d(2)(x))
    torch.testing.assert_close(GlobalAverage()(x), nn.AdaptiveAvgPool3d(1)(x).flatten(1))


def test_dropout_rates():
    def rates(network):
        return [module.p for module in network.modules() if isinstance(module, nn.Dropout)]

    assert rates(QCNN(2)) == [0.2, 0.2, 0.2]
    assert rates(QCNN(2, dropout=0.3, feature_dropout=0)) == [0, 0, 0.3]


@pytest.mark.parametrize("model", MODELS.values())
def test_bad_arguments_are_named(model):
    with pytest.raises(ValueError, match=r"\(2, 8, 8, 8\).*\(N, 1, 8, 8, 8\)"):
        model(2, 8)(torch.zeros(2, 8, 8, 8))
    with pytest.raises(ValueError, match="size is 3"):
        model(2, 3)
    with pytest.raises(ValueError, match="num_classes is 0"):
        model(0)
