import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from itertools import pairwise
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import qkernels
from qkernels import FusedBlock, QBatchNorm2d, QConv2d
from qkernels.backends import cpu
from qkernels.nn.fused import _FEWEST_VALUES

from .fused_cases import CASES, Case, assert_same, block, build, check, outcome, separate

pytestmark = pytest.mark.usefixtures("fused_at_any_size")


def fused_passes(model, x):
    with qkernels.record() as passes:
        model(x)
    return sum(p.form.endswith("fused") for p in passes)


def test_small_images_are_fused_only_when_forced_or_for_a_stock_convolution(monkeypatch):
    monkeypatch.setattr("qkernels.nn.fused._FEWEST_VALUES", _FEWEST_VALUES)
    model, small = FusedBlock(QConv2d(4, 64, 3, padding=1), nn.ReLU()), torch.randn(1, 4, 8, 8)
    assert (fused_passes(model, small), fused_passes(model, torch.randn(1, 4, 48, 48))) == (0, 1)
    assert fused_passes(FusedBlock(nn.Conv2d(4, 8, 3), nn.ReLU()), small) == 1
    with qkernels.use_backend("cpu"):
        assert fused_passes(model, small) == 1


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_equals_the_separate_modules(name, training, instruction_set):
    with cpu.use_instruction_set(instruction_set):
        check(CASES[name], "cpu", training=training)
        check(CASES[name], "cpu", training=training, channels_last=True)


@pytest.mark.parametrize("product", ["separable", "hamilton"])
def test_images_of_many_boxes(product):
    # No ReLU: among this many values, one would fall on the other side of zero in float64.
    first = QConv2d(20, 72, 3, padding=1, bias=False, product=product)
    second = QConv2d(72, 36, 3, padding=1, product=product)
    check(Case(lambda: [first, QBatchNorm2d(72), nn.AvgPool2d(2), second], (3, 20, 70, 133)), "cpu")


@st.composite
def random_cases(draw):
    dims, real, training = draw(st.integers(1, 3)), draw(st.booleans()), draw(st.booleans())
    shape = size = [draw(st.integers(1, (150, 21, 9)[dims - 1])) for _ in range(dims)]
    most_groups = draw(st.sampled_from([1, 2]))
    widths = [most_groups * (1 if real else 4) * draw(st.integers(1, 9)) for _ in range(3)]
    product = {} if real else {"product": draw(st.sampled_from(["separable", "hamilton"]))}
    conv = getattr(nn, f"Conv{dims}d") if real else getattr(qkernels, f"QConv{dims}d")
    makers = []
    for last, (inputs, outputs) in enumerate(pairwise(widths)):
        kernel, stride = draw(st.sampled_from([1, 2, 3, 3, 3])), draw(st.sampled_from([1, 1, 1, 2]))
        size = [(n + kernel // 2 * 2 - kernel) // stride + 1 for n in size]
        # Batch statistics may cancel an earlier bias, and leave its gradient nothing but rounding.
        normed = draw(st.booleans()) and (not training or (last and prod(size) > 8))
        options = {"groups": draw(st.sampled_from([1, most_groups])), "bias": not normed, **product}
        makers.append(partial(conv, inputs, outputs, kernel, stride, kernel // 2, **options))
        makers.append(partial(nn.LeakyReLU, draw(st.sampled_from([0.0, 0.1, 1.0]))))
        makers += [partial(getattr(nn, f"BatchNorm{dims}d"), outputs)] * normed
        window = tuple(draw(st.sampled_from([w for w in (1, 2, 4) if w <= n])) for n in size)
        makers.append(partial(getattr(nn, f"AvgPool{dims}d"), window))
        size = [n // w for n, w in zip(size, window, strict=True)]
    return Case(lambda: [make() for make in makers], (draw(st.integers(2, 3)), widths[0], *shape)), training


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(random_cases(), st.booleans(), st.sampled_from(list(cpu.instruction_sets())), st.integers(1, 3))
def test_random_chains(drawn, channels_last, instruction_set, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with cpu.use_instruction_set(instruction_set):
            check(drawn[0], "cpu", training=drawn[1], channels_last=channels_last)
    finally:
        torch.set_num_threads(before)


def test_loads_the_separate_modules_state_dict():
    stock, fused = nn.Sequential(*block(8, 8)), FusedBlock(*block(8, 8))
    stock(x := torch.randn(2, 8, 5, 5))
    fused.load_state_dict(stock.state_dict())
    torch.testing.assert_close(pickle.loads(pickle.dumps(fused)).eval()(x), stock.eval()(x))


def test_variance_survives_a_large_mean():
    fused, x = build(Case(lambda: block(4, 8), (4, 4, 32, 32)))
    nn.init.constant_(fused[0].bias, 100.0)
    fused[2].momentum, exact = 1.0, separate(fused)
    exact[2].momentum = 1.0
    fused(x), exact(x.double())
    torch.testing.assert_close(fused[2].running_var.double(), exact[2].running_var, rtol=2e-6, atol=0)


def test_a_zero_background_passes_no_gradient():
    fused, x = build(Case(lambda: [*block(16, 32)[:2], nn.AvgPool2d(2), *block(32, 16)[:2]], (2, 16, 32, 32)))
    for conv in (fused[0], fused[3]):
        nn.init.zeros_(conv.bias)
    x[:, :, :, 13:] = 0
    with qkernels.record() as passes:
        assert_same(outcome(fused, x), outcome(separate(fused), x.double()))
    assert "winograd" in passes[0].form


def test_a_nan_stays_in_its_sample():
    fused, x = build(CASES["pooled-odd"], training=False)
    x[1, 0, 4, 4] = torch.nan
    assert fused(x).isnan().flatten(1).any(1).tolist() == [False, True]


@pytest.mark.parametrize("pool", [1, 2])
def test_dropout_is_the_same_in_both_directions_and_in_plain_pytorch(pool):
    case = Case(lambda: [*block(8, 24), nn.Dropout(0.3), nn.AvgPool2d(pool), *block(24, 8)], (3, 8, 13, 12))
    fused, x = build(case)
    y, leaves = fused(x.requires_grad_()), [x, *fused.parameters()]
    dy = torch.randn_like(y)
    by_kernels = torch.autograd.grad(y, leaves, dy, retain_graph=True)
    # This way redraws the masks with stock operators.
    by_operators = torch.autograd.grad(y, leaves, dy, create_graph=True)
    assert_same(*({f"gradient {n}": g for n, g in enumerate(found)} for found in (by_kernels, by_operators)))


def test_dropout_is_fair_independent_and_seeded():
    fused, x = FusedBlock(QConv2d(4, 64, 1), nn.Dropout(0.25)), torch.zeros(8, 4, 32, 32)
    nn.init.ones_(fused[0].bias)
    torch.manual_seed(0)
    y, other = fused(x).detach(), fused(x).detach()
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert y.mean().item() == pytest.approx(1, abs=0.003)
    for neighbour in (other, *(y.roll(1, axis) for axis in range(4))):
        assert abs(((y - 1) * (neighbour - 1)).mean()) < 0.002
    torch.manual_seed(0)
    assert torch.equal(fused(x), y)
    assert torch.equal(fused.eval()(x), torch.ones_like(y))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["pooled-odd", "converter"])
def test_gradient_penalty(name, training):
    def penalty_gradients(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        names, leaves = zip(*model.named_parameters(), strict=True)
        grads = torch.autograd.grad(slope.square().sum(), leaves)
        return {f"gradient of {name}": grad for name, grad in zip(names, grads, strict=True)}

    fused, x = build(CASES[name], training)
    assert_same(penalty_gradients(fused, x), penalty_gradients(separate(fused), x.detach().double()), 5e-5)


def test_a_shared_convolution_gets_each_gradient_once():
    conv, x = QConv2d(4, 4, 3, padding=1), torch.randn(2, 4, 5, 5)
    (want,) = torch.autograd.grad(conv(conv(x).relu()).sum(), conv.weight)
    for create_graph in (False, True):
        y = FusedBlock(conv, nn.ReLU(), conv)(x)
        torch.testing.assert_close(
            torch.autograd.grad(y.sum(), conv.weight, create_graph=create_graph)[0], want
        )


def test_backward_repeats_and_the_output_may_be_overwritten():
    fused, x = build(CASES["hamilton"])
    y = fused(x).relu_()
    first, second = (torch.autograd.grad(y.sum(), fused[0].weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("trained", ["0.bias", "2.weight", "4.weight", "6.bias"])
def test_frozen_parameters(trained):
    fused, x = build(CASES["pooled-odd"])
    for name, parameter in fused.named_parameters():
        parameter.requires_grad_(name == trained)
    exact = separate(fused)
    fused(x).sin().sum().backward(), exact(x.double()).sin().sum().backward()
    assert_same(*({"gradient": model.get_parameter(trained).grad} for model in (fused, exact)))


def saved_values(model, x):
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        model(x)
    return sum(t.untyped_storage().nbytes() for t in saved.values()) / x.itemsize


def test_only_the_activations_are_saved():
    fused, x = build(Case(lambda: [*block(16, 16), *block(16, 16), nn.AdaptiveAvgPool2d(1)], (2, 16, 32, 32)))
    assert saved_values(fused, x) < 3.2 * x.numel()


def test_a_folded_converter_saves_only_the_volumes_and_the_activations():
    fused, x = build(Case(lambda: [qkernels.QConverter(32), *block(128, 32)], (8, 1, 32, 32, 32)))
    assert saved_values(fused, x) < 2.3 * x.numel()


def test_frozen_stages_at_the_start_save_nothing():
    fused, x = build(Case(lambda: [m for _ in range(5) for m in block(16, 16)], (2, 16, 32, 32)))
    fused[:-3].requires_grad_(False)
    assert saved_values(fused, x) < 2.2 * x.numel()


def test_narrow_groups_are_not_saved_with_their_padding():
    fused = FusedBlock(nn.Conv2d(8, 8, 3, padding=1, groups=4), nn.ReLU(), nn.BatchNorm2d(8))
    x = torch.randn(2, 8, 32, 32)
    assert saved_values(fused, x) < 3.1 * x.numel()


def test_running_statistics_move_unseen_by_an_earlier_call():
    fused, x = build(Case(lambda: block(8, 8), (2, 8, 5, 5)))
    exact = separate(fused)
    for model, inputs in ((fused, x), (exact, x.double())):
        (model[2](inputs).sin().sum() + model(inputs).sin().sum()).backward()
    assert_same(*({"gradient": model[2].weight.grad} for model in (fused, exact)))


def test_a_lazy_tensor_in_the_middle_is_not_read_as_memory():
    class Negate(nn.Module):
        def forward(self, x):
            return torch._neg_view(x)

    fused, x = build(CASES["converter"], training=False)
    torch.testing.assert_close(FusedBlock(Negate(), fused)(x), fused(-x))


def test_a_folded_converter_keeps_the_weights_layout():
    fused, x = build(CASES["converter"])
    assert fused[:4].to(memory_format=torch.channels_last)(x).stride(1) == 1


def test_distributed_data_parallel(tmp_path):
    fused, x = build(CASES["converter"])
    (want,) = torch.autograd.grad(fused(x).sin().sum(), fused[0].weight)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(fused)(x).sin().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(fused[0].weight.grad, want)


def test_saved_tensors_may_come_back_as_copies():
    def unaligned(t):
        return torch.empty(t.numel() + 1, dtype=t.dtype)[1:].view(t.shape).copy_(t)

    fused, x = build(CASES["hamilton"])
    exact = outcome(separate(fused), x.double())
    with torch.autograd.graph.saved_tensors_hooks(unaligned, lambda t: t):
        assert_same(outcome(fused, x), exact)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    fused, x = build(Case(lambda: [*block(8, 8), nn.Dropout(0.5)], (2, 8, 6, 6)))
    grads = []
    for call in (fused, lambda x: checkpoint(fused, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        call(leaf := x.clone().requires_grad_()).sin().sum().backward()
        grads.append(leaf.grad)
    assert torch.equal(*grads)


def test_compile_export_and_function_transforms():
    fused, x = build(CASES["pooled-odd"], training=False)
    want = fused(x)
    torch.testing.assert_close(torch.compile(fused, fullgraph=True, backend="aot_eager")(x), want)
    torch.testing.assert_close(torch.export.export(fused, (x,)).module()(x), want)
    torch.testing.assert_close(torch.fx.symbolic_trace(fused[:2])(x), fused[:2](x))
    torch.testing.assert_close(torch.func.vmap(fused)(x.unsqueeze(1)).squeeze(1), want)
    small = lambda x: fused(x).sum((0, 2, 3))  # noqa: E731
    vectorised = torch.autograd.functional.jacobian(small, x, vectorize=True)
    torch.testing.assert_close(vectorised, torch.func.jacrev(small)(x))


def test_other_types_run_separately():
    fused, x = build(CASES["converter"])
    with torch.autocast("cpu", torch.bfloat16):
        assert fused(x).dtype == torch.bfloat16
    assert fused.double()(x.double()).dtype == torch.float64
    assert fused.to("meta")(x.double().to("meta")).shape == (3, 8, 6, 6)


@pytest.mark.parametrize("watched", range(3))
def test_hooks_see_their_modules_outputs(watched):
    (fused, x), seen = build(CASES["one"]), []
    want = nn.Sequential(*deepcopy(fused))[: watched + 1](x)
    fused[watched].register_forward_hook(lambda module, inputs, output: seen.append(output))
    fused(x)
    torch.testing.assert_close(seen, [want])


def test_pruned_and_parametrised_weights_are_used():
    fused, x = build(CASES["hamilton"])
    prune.l1_unstructured(fused[0], "weight", 0.5)
    parametrize.register_parametrization(fused[3], "weight", nn.Tanh())
    with torch.no_grad():
        fused[0].weight_orig.mul_(-2)
    torch.testing.assert_close(fused(x), nn.Sequential(*fused)(x))


@pytest.mark.parametrize(
    "other",
    [
        nn.GELU(),
        nn.LeakyReLU(-1),
        QBatchNorm2d(8, mode="whiten"),
        nn.AvgPool2d(3),
        nn.AvgPool2d(2, 1),
        nn.Dropout(1),
        nn.AvgPool2d(2, padding=1),
        nn.AvgPool2d(2, ceil_mode=True),
        QConv2d(8, 8, 3, 1, 1, padding_mode="reflect"),
    ],
    ids=repr,
)
def test_other_modules_run_between_the_fused_ones(other):
    fused, x = (
        FusedBlock(QConv2d(8, 8, 3), other, FusedBlock(QConv2d(8, 8, 1), nn.ReLU())),
        torch.randn(2, 8, 9, 9),
    )
    assert fused_passes(fused, x) == 2
    torch.testing.assert_close(fused(x), nn.Sequential(*fused[:2], *fused[2])(x))


def test_unbatched_empty_and_bad_inputs_behave_as_in_the_separate_modules():
    assert FusedBlock(*block(8, 4)[:2])(torch.randn(8, 5, 5)).shape == (4, 5, 5)
    fused = FusedBlock(*block(8, 4))
    assert fused(torch.randn(0, 8, 5, 5)).shape == (0, 4, 5, 5)
    with pytest.raises(ValueError, match="input has 12 channels"):
        fused(torch.randn(2, 12, 5, 5))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        fused(torch.randn(1, 8, 1, 1))
    with pytest.raises(RuntimeError, match="should contain 4 elements"):
        FusedBlock(QConv2d(8, 4, 1), QBatchNorm2d(8))(torch.randn(2, 8, 5, 5))


def test_threads_give_the_same_bits():
    fused, x = build(Case(lambda: [*block(32, 32), nn.AvgPool2d(2)], (4, 32, 40, 40)))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(outcome, [deepcopy(fused) for _ in range(3)], [x] * 3))
    torch.testing.assert_close(results[1:], results[:2], rtol=0, atol=0)
