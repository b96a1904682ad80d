"""Many calls on the C++ kernels: random ones against float64, and repeats of one against its first bits.

QKERNELS_STRESS sets how many. docs/install.md has the commands for the long runs.
"""

import itertools
import multiprocessing
import os
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from math import prod
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings

import qkernels
from qkernels.backends import cpu

from .accuracy import TOLERANCES, assert_close, expected, poisoned_buffers, results
from .nn import fused_cases
from .shapes import Case
from .strategies import cases, scrambled
from .test_cpu import run_tiled

COUNT = int(os.environ.get("QKERNELS_STRESS", 100))
DTYPES = [dtype for dtype in TOLERANCES if cpu.refusal(Case("any", 1, 8, 8, (8, 8)).problem(dtype)) is None]
pytestmark = pytest.mark.usefixtures("two_threads_on_the_kernels")


def channels_last(tensor, rng):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor


def expanded(tensor, rng):
    """One value along an axis, as the gradient of a sum has. Not on the channels: parts would cancel."""
    axes = [0, *range(2, tensor.dim())]
    return tensor.narrow(rng.choice(axes), 0, 1).expand_as(tensor)


def off_alignment(tensor, rng):
    offset = rng.randint(1, 15)
    return tensor.new_full([offset + tensor.numel()], torch.nan)[offset:].view_as(tensor).copy_(tensor)


def contiguous(tensor, rng):
    return tensor


PARAMETER_LAYOUTS = [contiguous, contiguous, channels_last, scrambled, off_alignment]
IMAGE_LAYOUTS = [*PARAMETER_LAYOUTS, channels_last, expanded]


class RealCase(Case):
    @property
    def weight_shape(self):
        first, second = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return (first, second // self.groups, *self.kernel)


class Call(NamedTuple):
    case: Case
    layouts: tuple  # of input, weight, bias and output gradient
    dtype: torch.dtype
    instruction_set: str
    threads: int
    any_tiling: bool  # calls this small would otherwise get one box on one thread


def distinct_cases():
    """Hypothesis draws some cases more than once, so it draws until there are enough."""
    drawn, seeds = {}, itertools.count()

    @settings(
        max_examples=min(COUNT, 500), deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(cases(sizes=(70, 21, 7)))
    def draw(case):
        drawn[case] = None

    while len(drawn) < COUNT:
        seed(next(seeds))(draw)()
    return list(drawn)[:COUNT]


def varied(case, rng):
    """Adds the options that `cases` leaves out."""
    if case.transposed:
        limits = map(max, case.problem().stride, case.dilation)
        case = replace(case, output_padding=tuple(map(rng.randrange, limits)))
    elif case.size and prod(case.problem().stride) == 1 and rng.random() < 0.25:
        case = replace(case, padding="same")
    if rng.random() < 1 / 3:
        inputs, outputs = (n // 4 * rng.choice([1, 1, 3]) for n in (case.inputs, case.outputs))
        case = RealCase(**asdict(case) | {"product": "real", "inputs": inputs, "outputs": outputs})
    return case


def random_call(case, rng):
    dtype = rng.choice([torch.float32, *DTYPES])
    return Call(
        varied(case, rng),
        tuple(map(rng.choice, [IMAGE_LAYOUTS, PARAMETER_LAYOUTS, PARAMETER_LAYOUTS, IMAGE_LAYOUTS])),
        dtype,
        rng.choice(list(cpu.instruction_sets())),
        rng.randint(1, 3),
        dtype != torch.float16 and rng.random() < 0.5,
    )


def operands(call, rng):
    case = call.case
    tensors = [t if t is None else t.detach() for t in case.tensors(call.dtype, seed=rng.getrandbits(30))]
    if min(case.inputs, case.outputs) < 4:  # a result of so few values might cancel to nothing but rounding
        tensors = [t if t is None else t.abs() for t in tensors]
    *leaves, dy = (t if t is None else lay(t, rng) for t, lay in zip(tensors, call.layouts, strict=True))
    return *(t if t is None else t.requires_grad_() for t in leaves), dy


def check(call, rng):
    tensors = operands(call, rng)
    torch.set_num_threads(call.threads)
    with cpu.use_instruction_set(call.instruction_set):
        if call.any_tiling:
            found = run_tiled(call.case, rng.choice, tensors)
        else:
            with qkernels.record() as passes, poisoned_buffers():
                found = results(call.case.function(), *tensors)
            assert {p.backend for p in passes} == {"cpu"}
    torch.set_num_threads(1)
    assert {t.dtype for t in found} == {call.dtype}
    # PyTorch's float64 convolution refuses some strides of the weight.
    dense = [t if t is None else t.clone(memory_format=torch.contiguous_format) for t in tensors]
    return assert_close(found, expected(call.case, *dense))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_random_calls():
    errors = {}
    for number, case in enumerate(distinct_cases()):
        rng = random.Random(number)
        call = random_call(case, rng)
        try:
            errors[call] = check(call, rng)
        except Exception as error:
            error.add_note(repr(call))
            raise
    assert len(errors) == COUNT
    for dtype, count in Counter(call.dtype for call in errors).items():
        worst = max(error for call, error in errors.items() if call.dtype == dtype)
        print(f"{count} in {dtype}, with a largest relative error of {worst:.1e}")


def layer(case):
    tensors = case.tensors()
    return lambda: results(case.function(), *tensors)


def fused_blocks():
    chain = [*fused_cases.block(16, 32), torch.nn.AvgPool2d(2), *fused_cases.block(32, 16)]
    model, x = fused_cases.build(fused_cases.Case(lambda: chain, (4, 16, 20, 20)))
    leaves, dy = [x.requires_grad_(), *model.parameters()], torch.randn(4, 16, 10, 10)
    return lambda: [y := model(x), *torch.autograd.grad(y, leaves, dy)]


# Each is just large enough to be shared between two threads.
REPEATED = {
    "winograd": lambda: layer(Case("winograd", 4, 36, 44, (14, 18))),
    "direct": lambda: layer(Case("direct", 4, 20, 28, (18, 22), stride=2, product="hamilton")),
    "fused": fused_blocks,
}


def bits(call):
    return [result.detach().numpy().tobytes() for result in call()]


def in_turn(repeat):
    return [repeat(COUNT)]


def in_threads(repeat):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(repeat, [-(-COUNT // 4)] * 4))


def in_forks(repeat):
    """The children lack the OpenMP threads that the parent has started."""
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    children = [context.Process(target=lambda: answers.put(repeat(-(-COUNT // 4)))) for _ in range(4)]
    for child in children:
        child.start()
    for child in children:
        child.join(60 + COUNT / 10)
        child.kill()
    assert [child.exitcode for child in children] == [0] * 4
    return [answers.get() for _ in children]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "spread",
    [
        in_turn,
        in_threads,
        pytest.param(in_forks, marks=pytest.mark.skipif(sys.platform != "linux", reason="needs fork")),
    ],
)
@pytest.mark.parametrize("name", REPEATED)
def test_repeats_give_the_same_bits(name, spread):
    call = REPEATED[name]()
    first = bits(call)
    outcomes = sum(spread(lambda count: Counter(bits(call) == first for _ in range(count))), Counter())
    assert outcomes[False] == 0
    assert outcomes[True] >= COUNT
