"""Checks of the Triton kernels that only a real GPU can settle. The report and the tests both run them.

Each raises if it fails, and returns its largest relative error.
"""

from functools import partial
from itertools import cycle, product

import torch

import qkernels
from tests.accuracy import assert_close, check, expected, float32_precision, results, run_pass
from tests.gpu import blocks
from tests.shapes import AWKWARD, QCNN_LAYERS, Case

ARITHMETIC = {
    "float32": torch.float32,
    "tf32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
_ODD = Case("odd-widths", 5, 100, 204, (24, 32))


def accuracy(case, arithmetic, channels_last, device):
    """Against float64, into buffers full of NaN."""
    with float32_precision(arithmetic == "tf32"):
        tensors = case.tensors(ARITHMETIC[arithmetic], device, channels_last)
        return check(case, "triton", tensors, tf32=arithmetic == "tf32")


def every_form(case, dtype, channels_last, device):
    """Also the forms that lose the timing on this card."""
    from qkernels.backends.gpu.kernel_plan import STAGES, dot_precision
    from qkernels.backends.gpu.tuned import forms

    tensors = case.tensors(dtype, device, channels_last)
    problem, exact, errors = (
        case.problem(dtype, tensors[0].device, channels_last),
        expected(case, *tensors),
        [],
    )
    for stage in STAGES:
        for plan in forms(problem, stage, dot_precision(problem), only_triton=False).values():
            actual, place = run_pass(plan, stage, *tensors)
            errors.append(assert_close(actual, exact[place]))
    return max(errors)


def compiled_graphs(case, dtype, device):
    """Tuning inside the warm-up of torch.compile's own CUDA graphs leaves nothing in their memory."""
    tensors = case.tensors(dtype, device)
    function = torch.compile(case.function(), mode="reduce-overhead")
    actual = [[t.clone() for t in results(function, *tensors)] for _ in range(4)]
    return assert_close(actual[-1], expected(case, *tensors))


def _forced(case, tensors):
    with qkernels.use_backend("triton"):
        return results(case.function(), *tensors)


def side_stream(case, dtype, device):
    """The input is written late on a side stream, so work on any other stream would read it too early."""
    streams = torch.get_device_module(device)
    x, weight, bias, dy = case.tensors(dtype, device)
    exact, late = expected(case, x, weight, bias, dy), torch.zeros_like(x)
    _forced(case, (x, weight, bias, dy))
    streams.synchronize()
    with streams.stream(streams.Stream()):
        if x.is_cuda:
            torch.cuda._sleep(10**8)
        actual = _forced(case, (late.copy_(x.detach()).requires_grad_(), weight, bias, dy))
    streams.synchronize()
    return assert_close(actual, exact)


def graph_replay(case, dtype, warm, device):
    """Replayed on new values. Unless `warm`, it is captured on first sight, where tuning must not run."""
    static, fresh = case.tensors(dtype, device), case.tensors(dtype, device, seed=1)
    if warm:
        results(case.function(), *fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = results(case.function(), *static)
    for old, new in zip(static, fresh, strict=True):
        old.detach().copy_(new)
    graph.replay()
    exact = expected(case, *fresh)
    return max(assert_close(actual, exact), assert_close(results(case.function(), *fresh), exact))


def repeats(case, dtype, count, device):
    tensors = case.tensors(dtype, device)
    first = _forced(case, tensors)
    differing = sum(
        (a != b).sum() for _ in range(count) for a, b in zip(first, _forced(case, tensors), strict=True)
    )
    assert differing == 0, f"{differing} values differ"
    return assert_close(first, expected(case, *tensors))


def tuning_leaves_no_trace(case, dtype, device):
    """The call that tunes gives what later ones give, and draws no random number."""
    tensors = case.tensors(dtype, device)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (results(case.function(), *tensors) for _ in range(2))
    # cuDNN's weight gradient may add in any order.
    assert torch.equal(first[0], second[0])
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    return assert_close(first, expected(case, *tensors))


def huge(channels_last, device):
    """Past 2³¹ elements and 65,535 programs. All but the two end samples are zero."""
    case = Case("huge", 2, 32, 32, (512, 512))
    x, weight, bias, dy = small = case.tensors(torch.bfloat16, device, channels_last)
    ends = torch.tensor([0, 2**31 // x[0].numel() + 1], device=device)
    spread = [t.new_empty_strided((int(ends[1]) + 1, *t.shape[1:]), t.stride()).zero_() for t in (x, dy)]
    for large, values in zip(spread, (x, dy), strict=True):
        large[ends] = values.detach()
    y, dx, dw, db = _forced(case, (spread[0].requires_grad_(), weight, bias, spread[1]))
    return assert_close([y[ends], dx[ends], dw, db], expected(case, *small))


def block_checks():
    checks = {}
    # Three of these modes in turn on each case.
    turns = cycle(
        [
            (True, False, False),
            (True, True, True),
            (True, True, False),
            (False, False, True),
            (False, True, False),
        ]
    )
    for name, (training, last, cudnn) in zip(
        [name for name in blocks.CASES for _ in range(3)], turns, strict=False
    ):
        title = f"{name}{' inference' * (not training)}{' channels-last' * last}{' after cuDNN' * cudnn}"
        checks[title] = partial(blocks.accuracy, name, training, last, cudnn)
    for name, dtype, last in product(blocks.SHORT, ("float16", "bfloat16"), (False, True)):
        title = f"{name} {dtype}{' channels-last' * last}"
        checks[title] = partial(blocks.short_floats, name, ARITHMETIC[dtype], last, last)
    for other in (False, True):
        checks[f"dropout{' channels-last' * other}"] = partial(blocks.dropout, 2, other)
        checks[f"large mean{' after cuDNN' * other}"] = partial(blocks.large_mean, other)
        checks[f"NaN{' after cuDNN' * other}"] = partial(blocks.nan, "block", other, other)
        checks[f"past 2³¹ elements{' thin' * other}"] = partial(blocks.huge, other)
    checks |= {
        "NaN thin": partial(blocks.nan, "thin", False, False),
        "Q-CNN": partial(blocks.qcnn, 8),
        "Q-CNN graph replay": blocks.graph_replay,
        "autoencoder": partial(blocks.autoencoder, 3, (2, 1, 16, 16, 24)),
    }
    return {f"fused {name}": check for name, check in checks.items()}


def all_checks():
    """Functions of the device, by name."""
    modes = list(product(ARITHMETIC, (False, True)))
    # Every mode on the paper's widths, and two of them in turn on each awkward shape.
    turns = cycle(modes[n] for n in (0, 7, 4, 3, 6, 1, 2, 5, 4, 7))
    calls = [(case, *mode) for case in (_ODD, QCNN_LAYERS[0].but("small", batch=3)) for mode in modes]
    calls += [(case, *next(turns)) for case in AWKWARD for _ in range(2)]
    checks = {
        f"{case} {arithmetic}{' channels-last' * last}": partial(accuracy, case, arithmetic, last)
        for case, arithmetic, last in calls
    }
    return (
        checks
        | block_checks()
        | {
            "every form": partial(every_form, _ODD, torch.bfloat16, False),
            "every form channels-last": partial(every_form, _ODD, torch.bfloat16, True),
            "compiled graphs": partial(compiled_graphs, _ODD.but("new", inputs=44), torch.bfloat16),
            "side stream": partial(side_stream, _ODD, torch.bfloat16),
            "graph replay": partial(graph_replay, _ODD.but("new", inputs=40), torch.bfloat16, False),
            "graph replay after tuning": partial(
                graph_replay, Case("deep", 32, 512, 512, (7, 7), product="hamilton"), torch.bfloat16, True
            ),
            "1,000 repeats": partial(repeats, _ODD, torch.bfloat16, 1000),
            "tuning leaves no trace": partial(
                tuning_leaves_no_trace, Case("narrow", 3, 16, 24, (20, 24)), torch.float16
            ),
            "past 2³¹ elements": partial(huge, False),
            "past 2³¹ elements channels-last": partial(huge, True),
        }
    )


def rehearsal_checks():
    """Those that the interpreter can run, on a tiny shape."""
    tiny = AWKWARD[0]
    return {
        "accuracy": partial(accuracy, tiny, "float16", True),
        "every form": partial(every_form, tiny, torch.float32, False),
        "side stream": partial(side_stream, tiny, torch.float32),
        "repeats": partial(repeats, tiny, torch.float32, 1),
    }
