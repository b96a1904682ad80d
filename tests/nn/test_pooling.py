"""Max pooling by magnitude."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qkernels
from qkernels import QMaxPool2d


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "window",
    [{"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 2, "ceil_mode": True}],
    ids=["plain", "overlapping"],
)
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_picks_the_longest_quaternion_whole(dims, window, channels_last):
    x = torch.randn(2, 12, *(7, 6, 5)[:dims], dtype=torch.float64)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    layer = getattr(qkernels, f"QMaxPool{dims}d")(**window)
    stock = getattr(nn, f"MaxPool{dims}d")(**window, return_indices=True)
    y, indices = layer(x.requires_grad_()), stock(x.unflatten(1, (4, 3)).norm(dim=1))[1]
    parts = [part.flatten(2).take_along_dim(indices.flatten(2), 2) for part in x.chunk(4, 1)]
    expected, dy = torch.cat(parts, 1).view(2, 12, *indices.shape[2:]), torch.randn_like(y)
    assert torch.equal(y, expected)
    assert_close(torch.autograd.grad(y, x, dy), torch.autograd.grad(expected, x, dy))
    assert (y.movedim(1, -1) if channels_last and dims > 1 else y).is_contiguous()
    assert torch.equal(layer(x[1]), y[1])
    assert layer(x[:0]).shape == y[:0].shape


def test_indices_serve_stock_unpooling():
    x = torch.randn(2, 8, 4, 4)
    restored = nn.MaxUnpool2d(2)(*QMaxPool2d(2, return_indices=True)(x))
    assert torch.equal(restored, x * (restored != 0))
    assert restored.count_nonzero() == x.numel() // 4


def test_float16_squares_do_not_overflow_into_a_tie():
    x = torch.zeros(1, 4, 2, 2, dtype=torch.float16)
    x[0, 0, 0, 0], x[0, 3, 1, 1] = 300, -400
    assert QMaxPool2d(2)(x).flatten().tolist() == [0, 0, 0, -400]


def test_nan_is_not_pooled_away():
    x = torch.randn(1, 4, 2, 2)
    x[0, 2, 0, 1] = torch.nan
    assert QMaxPool2d(2)(x)[0, 2].isnan().all()


def test_bad_input():
    with pytest.raises(ValueError, match="use 4 or 8"):
        QMaxPool2d(2)(torch.zeros(1, 6, 4, 4))
    with pytest.raises(ValueError, match="takes 4 axes"):
        QMaxPool2d(2)(torch.zeros(4, 4))


def test_near_ties_fall_alike_in_any_batch():
    x = torch.nn.functional.normalize(torch.randn(64, 4, 4, 16, 16), dim=1).flatten(1, 2)
    pool = qkernels.QMaxPool2d(2)
    assert torch.equal(pool(x)[:1], pool(x[:1]))
