import pytest
import torch
import torch.nn.functional as F

from qkernels.models import acs


@pytest.mark.parametrize("form", [acs.split, acs.folded])
def test_each_third_of_the_filters_convolves_the_slices_of_one_axis(form):
    x, weight, bias = (torch.randn(*s, dtype=torch.float64) for s in [(1, 2, 4, 5, 6), (7, 2, 3, 3), (7,)])
    y = form(x, weight, bias)
    for axis, filters in zip((1, 2, 3), (slice(0, 3), slice(3, 5), slice(5, 7)), strict=True):
        slices = F.conv2d(x[0].movedim(axis, 0), weight[filters], bias[filters], padding=1)
        torch.testing.assert_close(y[0, filters], slices.movedim(0, axis))


@pytest.mark.parametrize("input_grad", [False, True])
def test_timing_the_forms_leaves_no_trace(input_grad):
    layer = acs.ACSConv3d(2, 6)
    x = torch.randn(1, 2, 4, 4, 4, requires_grad=input_grad)
    with torch.autocast("cpu", torch.bfloat16):
        assert acs.faster_form(x, layer.weight, layer.bias) in (acs.split, acs.folded)
    assert (x.grad, layer.weight.grad) == (None, None)
