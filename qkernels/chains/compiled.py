"""A chain under `torch.compile`: one operator for each direction. Importing this loads Dynamo.

The operators change nothing. The dropout's keys come in and the batch's statistics go out, so the compiler
sees every random draw and every write.
"""

from ast import literal_eval
from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils._python_dispatch import _disable_current_modes

from .. import backends
from ..arguments import is_channels_last
from ..backends.blocks import Block, BlockPlan, Image, Norm
from ..dispatch import is_eager, is_portable
from ..problem import Problem, Sizes, dense_strides
from ..products import PRODUCTS
from . import eager, passes
from .layout import Operands, Step, autocast, plans_for
from .passes import Link, Parameters, Saved, groups

_PER_SAMPLE = [name in ("values", "kept") for name in Saved._fields]


class _Inputs(NamedTuple):
    """One block's tensors. The running statistics are those to normalise by, or None."""

    weight: Tensor
    bias: Tensor | None
    gain: Tensor | None
    offset: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    keys: Tensor | None


def _as_text(plans: Sequence[BlockPlan], steps: Sequence[Step], forced: str | None) -> str:
    """A chain for any batch, in a form that an operator can take."""

    def row(block: Block, step: Step) -> tuple[Any, ...]:
        p = block.problem
        window = (p.kernel, p.stride, p.padding, p.dilation, p.groups, p.channels_last)
        norm = (step.eps, step.from_batch)
        return p.product.name, p.input_shape[1:], p.output_shape[1:], window, block[1:], norm

    return repr((forced, [row(plan.block, step) for plan, step in zip(plans, steps, strict=True)]))


@lru_cache(maxsize=1024)
def _from_text(text: str, batch: int, dtype: torch.dtype, device: torch.device) -> tuple[Any, list[Any]]:
    forced, rows = literal_eval(text)
    blocks = []
    for name, inputs, outputs, window, rest, norm in rows:
        fields: Any = ((batch, *inputs), (batch, *outputs), *window, dtype, device)
        blocks.append((Block(Problem(PRODUCTS[name], *fields), *rest), norm))
    return forced, blocks


def _bare_links(text: str, batch: int, like: Tensor) -> tuple[Link, ...]:
    """Without their tensors. With a momentum of 1, a norm's running statistics become the batch's."""
    forced, blocks = _from_text(text, batch, like.dtype, like.device)
    links = []
    for block, (eps, from_batch) in blocks:
        plan = backends.choose_block_plan(block, forced)
        assert plan is not None, "a back end that fuses a block does so for every batch"
        links.append(Link(plan, None if eps is None else Norm(eps, from_batch, 1.0, None, None), None))
    return tuple(links)


def _new_statistics(link: Link, like: Tensor) -> Tensor:
    return like.new_zeros((2, link.plan.block.problem.output_shape[1]), dtype=torch.float32)


def _with_tensors(link: Link, running: Any, keys: Tensor | None) -> Link:
    norm = link.norm and link.norm._replace(running_mean=running[0], running_var=running[1])
    return Link(link.plan, norm, keys)


def _distinct(saved: Sequence[Tensor | None]) -> list[int]:
    """For each saved field, the first that holds the same tensor. Field 0 is the chain's input."""
    first: dict[int, int] = {}
    return [-1 if t is None else first.setdefault(id(t), n) for n, t in enumerate(saved)]


class _Storage(NamedTuple):
    """What the forward operator hands to the backward one: each saved tensor once, except the input."""

    places: list[int]  # as `_distinct` gives them
    outlines: dict[int, tuple[Sizes, Sizes, torch.dtype, bool]]  # shape, strides, dtype, and `_PER_SAMPLE`
    batch: int

    def shapes(self, batch: int) -> list[Sizes]:
        return [
            (shape[0] // self.batch * batch, *shape[1:]) if per_sample else shape
            for shape, _, _, per_sample in self.outlines.values()
        ]


@lru_cache(maxsize=1024)
def _rehearsed(links: tuple[Link, ...]) -> _Storage:
    """Back ends keep activations in forms of their own, so a run on zeros shows what they keep."""
    saved: list[Any] = []
    image = Image(x := links[0].plan.block.problem.new_input().zero_())
    for link in links:
        block = link.plan.block
        keys = x.new_zeros(block.problem.output_shape[1], dtype=torch.int32) if block.dropout else None
        p = Parameters(block.problem.new_weight().zero_(), None, None, None)
        image, more = passes.block_forward(
            image, _with_tensors(link, _new_statistics(link, x), keys), p, True
        )
        saved += more
    places = _distinct(saved)
    outlines = {
        n: (t.shape, t.stride(), t.dtype, per_sample)
        for n, (t, per_sample) in enumerate(zip(saved, cycle(_PER_SAMPLE)))
        if places[n] == n > 0
    }
    return _Storage(places, outlines, len(x))


def _small_batch(x: Tensor) -> int:
    """Two samples stand for any number, also a symbolic one, which is never 1."""
    return min(int(x.shape[0]), 2) if has_static_value(x.shape[0]) else 2


def _forward(x: Tensor, tensors: Sequence[Any], text: str, for_backward: bool) -> list[Tensor]:
    """The output, the mean and unbiased variance of each norm by the batch, and the `_Storage`."""
    links, statistics, inputs = [], [], groups(_Inputs, tensors)
    for link, given in zip(_bare_links(text, len(x), x), inputs, strict=True):
        running = given[4:6]
        if link.norm and link.norm.from_batch:
            statistics.append(running := _new_statistics(link, x))
        links.append(_with_tensors(link, running, given.keys))
    y, saved = passes.forward(x, links, [Parameters(*given[:4]) for given in inputs], for_backward)
    # Results must not share memory, as a norm's small tables may.
    stored = [
        saved[n] if per_sample else saved[n].clone()
        for n, (place, per_sample) in enumerate(zip(_distinct(saved), cycle(_PER_SAMPLE)))
        if place == n > 0
    ]
    return [y, *statistics, *stored]


def _fake_forward(x: Tensor, tensors: Sequence[Any], text: str, for_backward: bool) -> list[Tensor]:
    with _disable_current_modes(), torch.no_grad():
        links = _bare_links(text, _small_batch(x), x)
        storage = _rehearsed(links) if for_backward else _Storage([], {}, 1)
    last = links[-1].plan.block
    shape = (x.shape[0], *last.output_shape[1:])
    return [
        x.new_empty_strided(shape, dense_strides(last.output_shape, last.problem.channels_last)),
        *(_new_statistics(link, x) for link in links if link.norm and link.norm.from_batch),
        *(
            x.new_empty_strided(size, strides, dtype=dtype)
            for size, (_, strides, dtype, _) in zip(
                storage.shapes(x.shape[0]), storage.outlines.values(), strict=True
            )
        ),
    ]


def _backward(
    dy: Tensor,
    x: Tensor | None,
    tensors: Sequence[Any],
    stored: Sequence[Tensor],
    text: str,
    needs: Sequence[bool],
) -> list[Tensor]:
    """The gradients that are needed. Only the first weight's reads `x`."""
    inputs, storage = groups(_Inputs, tensors), _rehearsed(_bare_links(text, _small_batch(dy), dy))
    if [t.shape for t in stored] != storage.shapes(len(dy)):
        raise RuntimeError(
            "the instruction set changed between a compiled block's forward and backward pass: "
            "run both inside one use_instruction_set()"
        )
    bare = _bare_links(text, len(dy), dy)
    links = [link._replace(keys=given.keys) for link, given in zip(bare, inputs, strict=True)]
    x = dy.new_zeros(()).expand(links[0].plan.block.problem.input_shape) if x is None else x
    found = {-1: None, 0: x, **dict(zip(storage.outlines, stored, strict=True))}
    saved = groups(Saved, [found[place] for place in storage.places])
    grads = passes.backward(dy, links, [Parameters(*given[:4]) for given in inputs], saved, tuple(needs))
    return [grad.clone() if grad.dim() == 1 else grad for grad in grads if grad is not None]


def _fake_backward(
    dy: Tensor,
    x: Tensor | None,
    tensors: Sequence[Any],
    stored: Sequence[Tensor],
    text: str,
    needs: Sequence[bool],
) -> list[Tensor]:
    problems = [block.problem for block, _ in _from_text(text, 1, dy.dtype, dy.device)[1]]
    grads = [dy.new_empty_strided((dy.shape[0], *problems[0].input_shape[1:]), problems[0].input_strides)]
    for p in problems:
        grads += [p.new_weight(), p.new_bias(), p.new_bias().float(), p.new_bias().float()]
    return [grad for grad, needed in zip(grads, needs, strict=True) if needed]


for _name, _arguments, _real, _fake in (
    ("chain", "Tensor x, Tensor?[] tensors, str text, bool for_backward", _forward, _fake_forward),
    (
        "chain_backward",
        "Tensor dy, Tensor? x, Tensor?[] tensors, Tensor[] stored, str text, bool[] needs",
        _backward,
        _fake_backward,
    ),
):
    torch.library.define(f"qkernels::{_name}", f"({_arguments}) -> Tensor[]")
    torch.library.impl(f"qkernels::{_name}", "default", _real)
    torch.library.register_fake(f"qkernels::{_name}", _fake)


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, norms: int, x: Tensor, *tensors: Tensor | None) -> Any:
        y, *rest = torch.ops.qkernels.chain(x, tensors, text, True)
        # The running statistics stay out, since a later call may move them.
        kept = [t for given in groups(_Inputs, tensors) for t in (*given[:4], None, None, given.keys)]
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, *kept, *rest[norms:])
        ctx.text = text
        ctx.mark_non_differentiable(*rest[:norms])
        return y, *rest[:norms]

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
        (x, *rest), (needs_x, *needs) = ctx.saved_tensors, ctx.needs_input_grad[2:]
        wanted = [needs_x, *(needed for given in groups(_Inputs, needs) for needed in given[:4])]
        tensors, stored = rest[: len(needs)], rest[len(needs) :]
        found = iter(torch.ops.qkernels.chain_backward(dy, x, tensors, stored, ctx.text, wanted))
        return None, None, *(next(found) if needed else None for needed in (needs_x, *needs))


def _stand_in(tensor: Any, batch: int | None = None) -> Any:
    """A real tensor to plan with, in place of a traced one."""
    if not isinstance(tensor, Tensor):
        return tensor
    shape = [*map(int, tensor.shape)] if batch is None else [batch, *map(int, tensor.shape[1:])]
    strides = dense_strides(shape, is_channels_last(tensor))
    with _disable_current_modes():
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)


def _constant(value: Any) -> Any:
    return float(value) if isinstance(value, torch.SymFloat) else value


@torch.no_grad()
def _track(o: Operands, statistics: Tensor) -> None:
    share: Any = _constant(o.momentum)
    if o.count is not None:
        o.count.add_(1)
        share = 1 / o.count if share is None else share
    if o.running_mean is not None and o.running_var is not None and (isinstance(share, Tensor) or share):
        for running, seen in zip((o.running_mean, o.running_var), statistics, strict=True):
            running.copy_(running + (seen - running) * share)


@torch.compiler.allow_in_graph
def opaque_run(
    x: Tensor, plain_steps: list[Any], plain_operands: list[Any], forced: str | None
) -> Tensor | None:
    """`eager.run` for the tensors of a trace. Dynamo only learns whether it returns one."""
    steps = [Step(*map(_constant, step)) for step in plain_steps]
    x, operands = autocast(x, [Operands(*o) for o in plain_operands])
    if is_eager(x):  # the compiler's back end runs the graph as it stands
        return eager.run(x, steps, operands, forced, None)
    if is_portable() or _are_functorch_transforms_active():
        return None
    stand_ins = _stand_in(x, _small_batch(x)), steps, [Operands(*map(_stand_in, o)) for o in operands]
    with _disable_current_modes():
        if not (plans := plans_for(*stand_ins, forced)):
            return None
    text, tensors = _as_text(plans, steps, forced), []
    for plan, step, o in zip(plans, steps, operands, strict=True):
        tensors += [*o[:4], *((None, None) if step.from_batch else o[4:6]), plan.block.new_keys()]
    by_batch = [o for step, o in zip(steps, operands, strict=True) if step.from_batch]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *tensors)):
        y, *statistics = _Chain.apply(text, len(by_batch), x, *tensors)
    else:
        y, *statistics = torch.ops.qkernels.chain(x, tensors, text, False)
    for o, seen in zip(by_batch, statistics, strict=True):
        _track(o, seen)
    return y
