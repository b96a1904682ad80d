"""The products as data: mix the input, run independent real convolutions, mix the output."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product as cartesian

Matrix = tuple[tuple[float, ...], ...]


def transpose(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _pick(*components: int, scales: tuple[float, ...] | None = None) -> Matrix:
    """Rows that each select one component."""
    pairs = zip(components, scales or (1,) * len(components), strict=True)
    return tuple(tuple(scale * (part == chosen) for part in range(4)) for chosen, scale in pairs)


@dataclass(frozen=True)
class Product:
    """`y = output_mix @ conv(input_mix @ x, weight_mix @ w)`, with one real convolution per row.

    The input and output mixes hold only 0 and ±1, so they cost additions; scales sit in the weight mix.
    """

    name: str
    input_mix: Matrix  # (rank, parts)
    weight_mix: Matrix  # (rank, parts)
    output_mix: Matrix  # (parts, rank)

    def __hash__(self) -> int:
        return hash(self.name)  # plans are looked up in every call, and the matrices are slow to hash

    @property
    def parts(self) -> int:
        return len(self.output_mix)

    @property
    def rank(self) -> int:
        return len(self.input_mix)

    @cached_property
    def adjoint(self) -> Product:
        """The product that carries output gradients back to the input."""
        name = self.name.removesuffix(".T") if self.name.endswith(".T") else f"{self.name}.T"
        return Product(name, transpose(self.output_mix), self.weight_mix, transpose(self.input_mix))

    @cached_property
    def blocks(self) -> tuple[tuple[int, int, int, float], ...]:
        """The dense weight's blocks, row by row, as (output part, input part, weight part, sign)."""
        rows = list(zip(transpose(self.output_mix), self.input_mix, self.weight_mix, strict=True))
        triples = cartesian(range(self.parts), repeat=3)
        signed = [(o, i, w, sum(a[o] * b[i] * c[w] for a, b, c in rows)) for o, i, w in triples]
        return tuple(block for block in signed if block[3])


_IDENTITY = _pick(0, 1, 2, 3)
_HADAMARD: Matrix = ((1, 1, 1, 1), (1, 1, -1, -1), (1, -1, 1, -1), (1, -1, -1, 1))

# Left multiplication by 1 - i - j - k.
SEPARABLE = Product(
    "separable", _IDENTITY, _IDENTITY, ((1, 1, 1, 1), (-1, 1, 1, -1), (-1, -1, 1, 1), (-1, 1, -1, 1))
)

# With s = H((Hw)(Hx)) / 4:  w ⊗ x = (2 w0 x0 - s0, s1 - 2 w3 x2, s2 - 2 w1 x3, s3 - 2 w2 x1).
HAMILTON = Product(
    "hamilton",
    _HADAMARD + _pick(0, 2, 3, 1),
    tuple(tuple(h / 4 for h in row) for row in _HADAMARD) + _pick(0, 3, 1, 2, scales=(2, -2, -2, -2)),
    transpose(tuple((-row[0], *row[1:]) for row in _HADAMARD) + _IDENTITY),
)

REAL = Product("real", ((1,),), ((1,),), ((1,),))

_QUATERNION = (SEPARABLE, HAMILTON)
QUATERNION_PRODUCTS = tuple(p.name for p in _QUATERNION)
PRODUCTS = {p.name: p for base in (*_QUATERNION, REAL) for p in (base, base.adjoint)}
