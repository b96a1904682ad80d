"""Which tiles are worth trying for a pass, and whether they fit a card.

The shapes are the winners of searches over the Q-CNN's and ResNet's layers on an H100. They keep two rules of
Hopper's matrix instruction: its rows come 64 to four warps, so a narrow output is `flipped` to put the
pixels there; and products that feed one sum split only by rows, so eight warps need 128 of them.
"""

from dataclasses import replace
from math import prod

from triton import cdiv, next_power_of_2

from ...problem import Problem
from ..stock import is_identity
from .cards import Card
from .specs import Operand, Spec, Tile

# Folding takes four times the arithmetic. Tensor cores hide that up to about this many channels a part.
_WIDEST_FOLDED = 128
_ACCUMULATORS = 128  # per thread, of its 255 registers
_LOADS = 32  # per thread and step: each holds an address and a mask
_SMALLEST = 16  # side of a matrix instruction


def _cover(channels: int, most: int) -> int:
    return min(most, max(_SMALLEST, next_power_of_2(channels)))


def _step(rows: int, most: int) -> int:
    """The longest step through a reduction that pads it by less than a third."""
    return next((n for n in (64, 32) if n <= most and cdiv(rows, n) * n < 1.33 * rows), _SMALLEST)


def _reads_channel_runs(p: Problem) -> bool:
    return p.channels_last or not p.kernel


def _reads_pixel_runs(p: Problem) -> bool:
    if _reads_channel_runs(p):
        return False
    return p.stride[-1] == 1 and p.input_shape[-1] == p.output_shape[-1] and p.input_shape[-1] % 2 == 0


def _forward(p: Problem, rows: int) -> Tile:
    # The output mix needs four sums at once, which leaves registers for 64 pixels × 64 channels.
    columns = _cover(p.group_outputs, 64)
    if not _reads_channel_runs(p):
        step = _step(rows, 64 if _reads_pixel_runs(p) or columns < 64 else 32)
        return Tile(64, step, columns, 4, 3 if columns < 64 else 2, flipped=columns < 64, apart=True)
    if p.group_outputs > 64:
        return Tile(64, _step(rows, 64), 128, 8, 2)
    return Tile(128 if columns == 16 else 64, _step(rows, 64), columns, 4, 3, flipped=True, apart=True)


def _input_grad(p: Problem, rows: int) -> Tile:
    columns = _cover(p.group_inputs, 64)
    if not _reads_pixel_runs(p):
        return Tile(64, _step(rows, 64), columns, 4, 2, flipped=True, apart=True)
    if columns < 64:  # all four parts in one program, so that the gradient is read and mixed once
        return Tile(128 if columns == 16 else 64, _step(rows, columns), columns, 4, 2, flipped=True)
    # A long reduction repays the larger tile; a short one needs more programs in flight.
    return Tile(256 if rows > 128 and p.dtype.itemsize == 2 else 128, 16, 64, 4, 2, apart=True)


def _weight_grad(p: Problem, rows: int) -> Tile:
    columns = _cover(p.group_outputs, 64)
    if not _reads_pixel_runs(p):
        if columns == 16:
            return Tile(32, 64, 16, 4, 3, waves=4)
        return (
            Tile(64, 128, columns, 8, 3, apart=True, waves=2)
            if rows > 64
            else Tile(64, 64, columns, 4, 3, apart=True, waves=3)
        )
    if 64 < rows <= 128:
        return Tile(64, 128, min(columns, 32), 4, 3, apart=True, waves=2)
    return Tile(128 if columns == 16 else 64, 64, columns, 4, 3, apart=True, waves=2 if columns == 64 else 3)


def _folded(p: Problem, stage: str, rows: int, channels: int) -> Tile:
    if stage == "weight_grad":
        if _reads_pixel_runs(p):
            return Tile(64, 64, _cover(channels, 64), 4, 3, folded=True, waves=2)
        return Tile(64, 128, _cover(channels, 128), 8, 3, folded=True, waves=2)
    columns = _cover(channels, 128 if _reads_pixel_runs(p) else 256)
    step = _step(rows, 64 if _reads_channel_runs(p) else 32)
    if columns == 256:
        return Tile(128, step, 256, 8, 3, folded=True, flipped=True)
    return Tile(256, step, columns, 8, 3, folded=True, flipped=columns < 128)


def candidates(p: Problem, stage: str, precision: str) -> list[Tile]:
    """One or two tiles. The first is the one to take when they cannot be timed."""
    reduced, kept = (
        (p.group_outputs, p.group_inputs) if stage == "input_grad" else (p.group_inputs, p.group_outputs)
    )
    taps, parts = prod(p.kernel[:-1] if _reads_pixel_runs(p) else p.kernel), p.product.parts
    folded = _folded(p, stage, taps * reduced * parts, kept * parts)
    # The eight-product Hamilton form loses small components in arithmetic shorter than float32.
    if parts == 1 or (p.product.rank > parts and precision != "tf32x3"):
        return [folded]
    rule = {"forward": _forward, "input_grad": _input_grad, "weight_grad": _weight_grad}[stage]
    mixed = rule(p, taps * reduced)
    if not _reads_channel_runs(p) or precision == "tf32x3" or min(reduced, kept) > _WIDEST_FOLDED:
        return [mixed, folded] if max(reduced, kept) <= 8 else [mixed]
    # Channels-last parts of an odd width must be cut out of their runs; folded, whole pixels are aligned.
    return [folded, mixed] if reduced % 4 or kept % 4 else [mixed, folded]


def suits_kernels(p: Problem) -> bool:
    """The untimed choice: our kernels beat cuDNN on the separable product's 16-bit, stride-1 windows."""
    simple = p.product.rank == 4 and p.groups == 1 and p.dtype.itemsize == 2 and prod(p.kernel) > 1
    return simple and (_reads_pixel_runs(p) or (p.channels_last and set(p.stride) == {1}))


def _shared_memory(spec: Spec, stage: str, itemsize: int) -> int:
    """An upper bound, which the tests hold against the compiler's figure."""
    t = spec.tile

    def copies(operand: Operand | None) -> int:
        """Of an operand's tile: those in flight, and those between registers and tensor cores."""
        direct = operand is None or not operand.reworked
        through_registers = not direct or itemsize == 4
        return direct * t.stages + through_registers * (2 if spec.precision == "tf32x3" else 1)

    inputs = t.rows * t.pixels * spec.source.shifts * copies(spec.source)
    if stage == "weight_grad":
        others = t.columns * t.pixels * spec.shifts * copies(spec.other)
        rest = max(
            itemsize * spec.other.mix.columns * t.columns * t.pixels * t.stages, 4 * t.rows * t.columns
        )
    else:
        others, rest = t.columns * t.rows * spec.shifts * copies(None), itemsize * t.columns * t.pixels
    return max(itemsize * spec.together * (inputs + others), rest)


def _loads(spec: Spec, operand: Operand, side: int) -> int:
    """Load instructions of one step, over all threads. A mix reads every part."""
    parts = spec.together if is_identity(operand.mix.entries) else operand.mix.columns
    per_run = 3 if operand.halo > 1 else 2 if operand.realigned else 1
    return parts * per_run * side * spec.tile.pixels // operand.run


def shrunk(spec: Spec, stage: str, itemsize: int, card: Card) -> Tile | None:
    """The next smaller tile, or None if this one fits the card's registers and shared memory."""
    t, threads = spec.tile, 32 * spec.tile.warps
    loads = _loads(spec, spec.source, t.rows)
    if stage == "weight_grad":
        sums, reduction, length = spec.together * spec.shifts * t.rows * t.columns, "pixels", "rows"
        loads += _loads(spec, spec.other, t.columns)
    else:
        sums, reduction, length = spec.rank // spec.shares * t.pixels * t.columns, "rows", "pixels"
    room = card.shared_memory // (2 if itemsize == 4 else 1)  # float32 tiles leave room for a second program

    least = {reduction: _SMALLEST, length: 16 * t.warps, "columns": _SMALLEST}
    if sums * (2 if spec.precision == "tf32x3" else 1) > _ACCUMULATORS * threads:  # TF32x3 needs second sums
        sides = [length, "columns"]
    elif _shared_memory(spec, stage, itemsize) > room:
        sides = [reduction, length, "columns"]
    elif loads > _LOADS * threads:
        sides = [reduction, "columns" if stage == "weight_grad" else length]
        least[reduction] = 32 if stage == "weight_grad" else _SMALLEST
    else:
        return None
    for side in sides:
        if getattr(t, side) > least[side]:
            return replace(t, **{side: getattr(t, side) // 2})  # type: ignore[arg-type]
    return None if t.apart or spec.rank == 1 else replace(t, apart=True)
