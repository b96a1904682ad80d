"""Checkpoints of other libraries, whose layers are modelled here from the quaternion algebra."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import qkernels
from qkernels import QBatchNorm2d, QConv2d, QLinear, import_checkpoint

HAMILTON = {"product": "hamilton", "dtype": torch.float64}
# Left multiplication by 1, i, j and k, where k = ij.
ONE, ROTATE, MIRROR = torch.eye(2), torch.tensor([[0.0, -1], [1, 0]]), torch.tensor([[1.0, 0], [0, -1]])
UNITS = [torch.eye(4), torch.kron(ONE, ROTATE), torch.kron(ROTATE, MIRROR)]
UNITS = torch.stack([*UNITS, UNITS[1] @ UNITS[2]]).double()


def saved(*shape):
    return {f"{part}_weight": torch.randn(shape, dtype=torch.float64) for part in "rijk"}


def block_matrix(state, swap):
    """What those libraries hand to the real operator, the transposed ones included."""
    parts = torch.stack([state[f"{part}_weight"] for part in "rijk"])
    blocks = torch.einsum("upq,uab...->paqb...", UNITS, parts.transpose(1, 2) if swap else parts)
    return blocks.flatten(2, 3).flatten(0, 1)


@pytest.mark.parametrize("htorch", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_convolutions_give_the_same_outputs(dims, transposed, htorch):
    channels = (2, 3) if transposed != htorch else (3, 2)
    state = saved(*channels, *(3, 2, 1)[:dims]) | {"bias": torch.randn(12).double()}
    layer = getattr(qkernels, f"QConv{'Transpose' * transposed}{dims}d")(
        8, 12, (3, 2, 1)[:dims], 2, **HAMILTON
    )
    import_checkpoint(layer, state, "htorch" if htorch else "parcollet")
    x, real = torch.randn(2, 8, *[5] * dims).double(), getattr(F, f"conv{'_transpose' * transposed}{dims}d")
    assert_close(layer(x), real(x, block_matrix(state, htorch), state["bias"], 2))
    assert "r_weight" in state


@pytest.mark.parametrize(
    ("source", "bias"), [("parcollet", "bias"), ("htorch", "bias"), ("speechbrain", "b")]
)
@pytest.mark.parametrize("outputs", [2, 3])
def test_linear_layers_give_the_same_outputs(outputs, source, bias):
    state = saved(2, outputs) | {bias: torch.randn(4 * outputs).double()}
    layer, x = QLinear(8, 4 * outputs, **HAMILTON), torch.randn(5, 8).double()
    import_checkpoint(layer, state, source)
    assert_close(layer(x), F.linear(x, block_matrix(state, True), state[bias]))


def test_a_linear_layer_that_multiplies_on_the_right_loads_as_a_real_one():
    state, x, source = saved(2, 3), torch.randn(5, 8).double(), "quaternion-neural-networks"
    layer = nn.Linear(8, 12, bias=False).double()
    import_checkpoint(layer, state, source)
    expected = torch.einsum("upq,nua,qab->npb", UNITS, x.view(5, 4, 2), torch.stack([*state.values()]))
    assert_close(layer(x), expected.flatten(1))
    with pytest.raises(ValueError, match=r"input ⊗ weight: use an nn\.Linear"):
        import_checkpoint(QLinear(8, 12, bias=False, **HAMILTON), state, source)


def test_unknown_source():
    with pytest.raises(ValueError, match=r"'keras' .* 'parcollet'"):
        import_checkpoint(QLinear(4, 4), {}, "keras")


def test_stock_and_shared_layers_load_too():
    shared = QLinear(8, 8, bias=False, **HAMILTON)
    model, head = nn.Sequential(shared, nn.Sequential(shared), nn.Linear(8, 3)), nn.Linear(8, 3)
    state = {prefix + key: part for key, part in saved(2, 2).items() for prefix in ("0.", "1.0.")}
    import_checkpoint(model, state | head.state_dict(prefix="2."), "parcollet")
    assert torch.equal(model[2].weight, head.weight)
    assert torch.equal(shared.weight[2:4], state["0.i_weight"].T)


def test_batch_norm_with_one_variance_per_quaternion():
    state = {"weight": torch.randn(1, 8, 1, 1), "bias": torch.randn(1, 8, 1, 1)}
    state |= {"running_mean": torch.randn(1, 4, 2, 1, 1), "running_var": torch.rand(1, 1, 2, 1, 1) + 1}
    layer, x = QBatchNorm2d(8, mode="variance").eval(), torch.randn(2, 8, 3, 3)
    import_checkpoint(layer, state, "quaternion-neural-networks")
    scaled = (x.unflatten(1, (4, 2)) - state["running_mean"]) / (state["running_var"] + 1e-5).sqrt()
    assert_close(layer(x), scaled.flatten(1, 2) * state["weight"] + state["bias"])
    with pytest.raises(ValueError, match="mode='variance'"):
        import_checkpoint(QBatchNorm2d(8), state, "quaternion-neural-networks")


@pytest.mark.parametrize(
    ("layer", "state", "message"),
    [
        (QConv2d(8, 4, 1), saved(1, 2, 1, 1), "product='hamilton'"),
        (QConv2d(8, 8, 1, groups=2, **HAMILTON), saved(2, 1, 1, 1), "groups=2"),
        (QLinear(8, 4, **HAMILTON), saved(2, 1) | {"zero_kernel": torch.zeros(2, 1)}, "rotation"),
        (QLinear(8, 4, **HAMILTON), {"r_weight": torch.zeros(2, 1)}, "lacks i_weight"),
        (nn.Linear(8, 4), saved(2, 1), "use a qkernels layer"),
    ],
)
def test_refuses_what_would_give_other_outputs(layer, state, message):
    with pytest.raises(ValueError, match=message):
        import_checkpoint(layer, state, "parcollet")
