"""What a kernel is compiled for. Batch size, image size and strides stay run-time arguments."""

from dataclasses import dataclass, replace

from ...products import Matrix
from ..stock import is_identity

BIAS_BLOCK = 8  # channels that one program totals: few, since each has hundreds of partial sums


@dataclass(frozen=True)
class Mix:
    """A matrix that kernels unroll into additions."""

    entries: Matrix

    @property
    def rows(self) -> int:
        return len(self.entries)

    @property
    def columns(self) -> int:
        return len(self.entries[0])


@dataclass(frozen=True)
class Axis:
    """Tap `t` of anchor `a` reads coordinate `(a * scale + t * step + start) / divisor`, if that is whole."""

    taps: int = 1
    scale: int = 1
    step: int = 0
    start: int = 0
    divisor: int = 1


@dataclass(frozen=True)
class Operand:
    """How an activation tensor is read as a matrix: a row per (tap, channel), a column per anchor pixel.

    Loads are aligned runs of `run` elements, along the pixels or along the channels. Whatever would break
    that alignment is done in registers: `shifts` neighbouring taps of the last axis come from one run and a
    `halo` on each side, and a part that starts inside a run of channels is cut from two runs.
    """

    mix: Mix  # (real convolutions, parts)
    groups: int
    width: int  # channels of one part of one group
    channels: int  # `width`, times the parts if they are folded into one real convolution
    axes: tuple[Axis, ...]  # when shifting, the last one is left to `shifts`
    along_pixels: bool
    run: int
    shifts: int = 1
    first_shift: int = 0
    shift_step: int = 0
    halo: int = 0  # 1: a tile holds whole rows, so a neighbouring thread has the halo
    same: bool = False  # every anchor is a pixel of the tensor

    @property
    def dims(self) -> int:
        return len(self.axes)

    @property
    def padded(self) -> int:
        """Rows per tap: no run crosses from one tap into the next."""
        return self.channels if self.along_pixels else -(-self.channels // self.run) * self.run

    @property
    def realigned(self) -> bool:
        return self.padded != self.channels

    @property
    def pixels_last(self) -> bool:
        """Triton spreads a warp along a block's runs or, where it has none, along its first axis."""
        return self.along_pixels == (self.run > 1)

    @property
    def reworked(self) -> bool:
        """Whether tiles pass through registers on their way to the tensor cores."""
        return self.halo > 0 or self.run == 1 or self.realigned or not is_identity(self.mix.entries)

    @property
    def rows(self) -> int:
        rows = self.padded
        for axis in self.axes:
            rows *= axis.taps
        return rows


@dataclass(frozen=True)
class Tile:
    """The block of work that one program takes at a time."""

    pixels: int
    rows: int  # of the input operand
    columns: int  # output channels
    warps: int
    stages: int
    folded: bool = False  # one real convolution with a dense block weight
    flipped: bool = False  # pixels are the rows of the matrix instruction (not in a weight gradient)
    apart: bool = False  # one real convolution at a time
    waves: int = 1  # programs of a weight gradient per multiprocessor

    def __str__(self) -> str:
        flags = [name for name in ("folded", "flipped", "apart") if getattr(self, name)]
        counts = [f"{name}={getattr(self, name)}" for name in ("warps", "stages", "waves")]
        return " ".join([f"{self.pixels}×{self.rows}×{self.columns}", *counts, *flags])


@dataclass(frozen=True)
class Epilogue:
    """What becomes of a convolution's results, after the bias."""

    slope: float = 1.0  # of the activation below zero
    moments: bool = False  # each tile also writes its statistics
    whole_tiles: bool = False  # no tile has pixels to leave out of them


PLAIN = Epilogue()


@dataclass(frozen=True)
class Spec:
    """One matrix product, for the kernels that pack, compute and finish it."""

    tile: Tile
    source: Operand  # the input, or the output gradient in an input gradient
    other: Operand  # the result, or the output gradient in a weight gradient
    output_mix: Mix  # (parts, real convolutions)
    weight_mix: Mix  # (real convolutions or folded blocks, weight parts)
    precision: str  # of `tl.dot`
    transposed: bool  # the source has the weight's output channels
    has_bias: bool
    wide: bool  # offsets need 64 bits
    epilogue: Epilogue = PLAIN

    @property
    def rank(self) -> int:
        return self.source.mix.rows

    @property
    def together(self) -> int:
        """Real convolutions in one loop."""
        return 1 if self.tile.apart else self.rank

    @property
    def shares(self) -> int:
        """Programs that share out a tile's real convolutions. An output mix needs them in one."""
        return self.rank // self.together if is_identity(self.output_mix.entries) else 1

    @property
    def siblings(self) -> int:
        """Programs of a weight gradient that read the same tile of the output gradient."""
        return self.row_tiles * self.shares

    @property
    def packed_size(self) -> int:
        """Of one matrix of the packed weight."""
        return self.row_tiles * self.tile.rows * self.column_tiles * self.tile.columns

    @property
    def shifts(self) -> int:
        return self.source.shifts * self.other.shifts  # a weight gradient shifts `other`

    @property
    def taps(self) -> int:
        return self.source.rows // self.source.padded * self.shifts

    @property
    def row_tiles(self) -> int:
        return -(-self.source.rows // self.tile.rows)

    @property
    def column_tiles(self) -> int:
        return -(-self.other.channels // self.tile.columns)

    @property
    def bias_programs(self) -> int:
        return self.has_bias * -(-self.outputs // BIAS_BLOCK)

    @property
    def outputs(self) -> int:
        """The real channels of `other`."""
        return self.other.groups * self.other.width * self.weight_mix.columns

    @property
    def plain(self) -> Operand:
        """`other` without shifts."""
        return replace(self.other, shifts=1, halo=0)

    @property
    def weight_size(self) -> int:
        return self.source.groups * self.rank * self.shifts * self.source.rows * self.other.channels

    @property
    def sum_block(self) -> int:
        """Weights that one program totals: few, with many slabs at a time, when there are few in all."""
        weights = self.source.groups * self.source.width * self.other.width * self.taps
        return min(256, max(16, 1 << (weights // 512).bit_length()))

    @property
    def slab_size(self) -> int:
        return self.weight_size + self.has_bias * self.siblings * self.outputs
