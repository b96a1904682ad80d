"""The stock ways to compute a quaternion layer, as users would write them: the rivals in every benchmark."""

from collections.abc import Callable

import torch
from torch import Tensor

from .products import PRODUCTS
from .reference import quaternion_layer

Layer = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def stock_forms(
    real: Callable[..., Tensor], product: str, like: Tensor, groups: int = 1, transposed: bool = False
) -> dict[str, Layer]:
    """Differentiable functions of (input, weight, bias), for tensors of the dtype and device of `like`.

    `real(input, weight, bias, groups=...)` is the real operator, with its other options bound.
    """
    blocks = PRODUCTS[product].blocks
    signs = like.new_tensor([block[3] for block in blocks]).view(4, 4)

    def separate(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return quaternion_layer(lambda a, b: real(a, b, None, groups=groups), x, w, bias, product)

    def grouped(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        r, i, j, k = real(x, w, None, groups=4 * groups).chunk(4, 1)
        a, b, c, d = i + r, i - r, j + k, j - k
        y = torch.cat([a + c, b + d, c - a, b - d], 1)
        return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * (y.dim() - 2))

    def regroup(t: Tensor, outer: int, inner: int, axis: int) -> Tensor:
        if groups == 1:
            return t
        return t.unflatten(axis, (outer, inner, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)

    def dense(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if product == "separable" and transposed:
            folded = w.reshape(4, w.shape[0] // 4, 1, -1) * signs.T[:, None, :, None]
        elif product == "separable":
            folded = w.reshape(4, w.shape[0] // 4, -1).transpose(0, 1) * signs[:, None, :, None]
        else:
            parts, negated = w.chunk(4), (-w).chunk(4)
            table = [(parts if sign > 0 else negated)[part] for _, _, part, sign in blocks]
            folded = torch.cat(
                [torch.cat(table[n::4] if transposed else table[4 * n :][:4], 1) for n in range(4)]
            )
        folded = regroup(folded.reshape(w.shape[0], -1, *w.shape[2:]), 4, groups, 0)
        bias = None if bias is None else regroup(bias, 4, groups, 0)
        return regroup(real(regroup(x, 4, groups, 1), folded, bias, groups=groups), groups, 4, 1)

    forms: dict[str, Layer] = {"separate": separate, "grouped": grouped, "dense": dense}
    if product != "separable" or like.dim() == 2:
        del forms["grouped"]
    return forms
