import pytest
import torch

import qkernels
from bench.cae_rivals import networks
from qkernels.models import CAE3D

from ..nn.fused_cases import assert_same
from .cae_cases import build, check

SHAPES = {
    1: (2, 1, 10, 14, 18),
    2: (2, 1, 12, 20, 16),
    3: (1, 1, 16, 24, 16),
    4: (1, 1, 16, 16, 32),
    5: (1, 1, 32, 32, 32),
}


@pytest.mark.parametrize("background", [False, True], ids=["dense", "zero-background"])
@pytest.mark.parametrize("depth", SHAPES)
def test_kernels_equal_plain_pytorch(depth, background):
    passes = check(depth, SHAPES[depth], "cpu", background=background)
    forward = [p for p in passes if p.stage == "forward"]
    assert sum(p.form.endswith("fused") for p in forward) == len(CAE3D(depth).convolutions)


def test_stock_back_end_equals_plain_pytorch():
    check(3, SHAPES[3], "torch")


def test_no_wide_tensor_is_stored_at_full_size():
    x, sizes = torch.rand(1, 1, 32, 32, 32), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.nbytes), t)[1], lambda t: t)
    with qkernels.use_backend("cpu"), hooks:
        CAE3D(3)(x)
    assert x.nbytes <= max(sizes) <= 32 / 8 * x.nbytes


@pytest.mark.parametrize(("depth", "numbers"), list(enumerate([614_400, 76_800, 9_600, 1_200, 150], 1)))
def test_code_sizes_are_those_of_table_1(depth, numbers):
    model, x = CAE3D(depth).to("meta"), torch.empty(1, 1, 160, 192, 160, device="meta")
    code = model.encode(x)
    assert (model.depth, code.numel(), model.decode(code).shape) == (depth, numbers, x.shape)


def test_default_is_the_papers_and_2_mm_takes_a_block_fewer():
    assert CAE3D().depth == 5
    assert CAE3D(4).to("meta").encode(torch.empty(3, 1, 80, 96, 80, device="meta")).shape == (3, 1, 5, 6, 5)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"depth=6 .* 1 to 5"):
        CAE3D(6)
    with pytest.raises(ValueError, match=r"\(1, 1, 80, 96, 80\).*multiple of 32.*smaller depth"):
        CAE3D()(torch.zeros(1, 1, 80, 96, 80))
    with pytest.raises(ValueError, match=r"\(1, 150\).*reshape"):
        CAE3D().decode(torch.zeros(1, 150))


def test_empty_batch():
    assert CAE3D(2)(torch.zeros(0, 1, 8, 8, 8)).shape == (0, 1, 8, 8, 8)


def test_exports_to_stock_operators():
    model, plain, x = build(2, (1, 1, 8, 8, 8))
    program = torch.export.export(model, (x,))
    assert "qkernels" not in program.graph_module.code
    assert_same({"output": program.module()(x)}, {"output": plain(x.double())})


def test_benchmark_rivals_are_the_same_network():
    torch.manual_seed(0)
    (ours, stock), x = networks(depth=4), torch.rand(1, 1, 16, 16, 16)
    for model in stock.values():
        with qkernels.record() as passes:
            output = model(x)
        assert not passes
        assert_same({"output": output}, {"output": ours["ours"](x)})
