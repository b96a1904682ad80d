"""Joining, splitting and reading quaternion tensors without mixing up their parts."""

import pytest
import torch
from torch.testing import assert_close

import qkernels
from qkernels import functional


def labelled(quaternions, *size):
    """Every value is the number of its part."""
    return torch.arange(4.0).repeat_interleave(quaternions).view(1, -1, *[1] * len(size)).repeat(2, 1, *size)


def test_cat_chunk_shuffle_and_flatten_keep_the_blocks():
    assert torch.equal(qkernels.cat([labelled(1, 3, 3), labelled(5, 3, 3)]), labelled(6, 3, 3))
    assert all(torch.equal(share, labelled(2, 3)) for share in qkernels.chunk(labelled(6, 3), 3))
    assert torch.equal(qkernels.channel_shuffle(labelled(6, 3), 2), labelled(6, 3))
    assert torch.equal(
        labelled(2, 3, 3).contiguous(memory_format=torch.channels_last).flatten(1), labelled(18)
    )


@pytest.mark.parametrize("product", ["separable", "hamilton"])
def test_convolving_a_skip_connection_sums_over_its_sources(product):
    xs, weights = [torch.randn(2, n, 5) for n in (4, 12)], [torch.randn(8, n, 3) for n in (1, 3)]
    apart = sum(functional.qconv1d(x, w, product=product) for x, w in zip(xs, weights, strict=True))
    assert_close(functional.qconv1d(qkernels.cat(xs), torch.cat(weights, 1), product=product), apart)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_chunk_undoes_cat(dim):
    tensors = tuple(torch.randn(3, 8, 8, 8))
    assert_close(qkernels.chunk(qkernels.cat(tensors, dim), 3, dim), tensors)


def test_cat_keeps_channels_last():
    x = torch.randn(2, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    assert qkernels.cat([x, x]).is_contiguous(memory_format=torch.channels_last)


def test_shuffle_is_the_stock_one_on_each_part():
    x = torch.randn(2, 24, 3, 3)
    expected = torch.cat([torch.channel_shuffle(part, 3) for part in x.chunk(4, 1)], 1)
    assert torch.equal(qkernels.channel_shuffle(x, 3), expected)


@pytest.mark.parametrize(("shape", "dim"), [((2, 3, 4, 5), 1), ((3, 4, 5), 0), ((4, 5, 3), -1)])
def test_rgb_round_trip(shape, dim):
    image = torch.rand(shape)
    pure = qkernels.from_rgb(image, dim)
    assert not qkernels.real_part(pure, dim).any()
    assert torch.equal(qkernels.to_rgb(pure, dim), image)
    assert_close(qkernels.magnitude(pure, dim), image.norm(dim=dim, keepdim=True))


def test_magnitude_has_a_zero_gradient_at_zero():
    x = torch.tensor([[0.0, 1, 0, 2, 0, 2, 0, 4]], requires_grad=True)
    assert qkernels.magnitude(x).tolist() == [[0, 5]]
    assert_close(torch.autograd.grad(qkernels.magnitude(x).sum(), x)[0], x / 5)
    assert_close(torch.func.grad(lambda x: qkernels.magnitude(x).sum())(x), x / 5)


def test_magnitude_does_not_overflow_in_float16():
    assert qkernels.magnitude(torch.full((1, 4), 300, dtype=torch.float16)).item() == 600


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: qkernels.cat([x, x]), r"shape\[1\]=6 .* 4 or 8"),
        (lambda x: qkernels.chunk(x, 2), "use 8"),
        (qkernels.magnitude, "4 or 8"),
        (qkernels.from_rgb, "3 colours"),
        (qkernels.to_rgb, "one quaternion"),
    ],
)
def test_wrong_channel_counts(function, message):
    with pytest.raises(ValueError, match=message):
        function(torch.zeros(2, 6, 3))


@pytest.mark.parametrize(("channels", "chunks"), [(8, 1), (8, 2), (16, 2)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_shares_are_copies_in_the_inputs_layout(channels, chunks, layout):
    x = torch.ones(2, channels, 3, 3).contiguous(memory_format=layout)
    shares = [share.zero_() for share in qkernels.chunk(x, chunks)]
    assert x.all()
    assert all(share.is_contiguous(memory_format=layout) for share in shares)


def test_magnitude_of_a_large_tensor():
    x = torch.randn(2, 8, 40, 40)
    assert_close(qkernels.magnitude(x), x.unflatten(1, (4, 2)).norm(dim=1))
