"""Exact nearest neighbours, by Euclidean distance."""

import numpy as np

_PIECE_VALUES = 2**22


class Nearest:
    """Holds finite float32 codes `(N, size)`, without copying them."""

    def __init__(self, codes: np.ndarray) -> None:
        self.codes = codes = np.ascontiguousarray(codes, np.float32)
        self._squares = np.einsum("ij,ij->i", codes, codes)

    def find(self, code: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the `count` nearest, nearest first and ties in row order, and their distances."""
        code, count = np.asarray(code, np.float32), min(count, len(self.codes))
        # One pass over the codes gives |c|² - 2 c·q, which ranks them but loses close ones to rounding.
        # So it only rules out those that are too far whatever the rounding, and the rest are measured.
        rough = self._squares - self.codes @ (2 * code)
        slack = (self._squares + code @ code) * np.float32((len(code) + 4) * np.finfo(np.float32).eps)
        limit = np.partition(rough + slack, count - 1)[count - 1]
        rows = np.flatnonzero(rough - slack <= limit)
        pieces = np.array_split(rows, 1 + len(rows) * len(code) // _PIECE_VALUES)
        distances = np.concatenate(
            [np.linalg.norm(self.codes[p] - code.astype(float), axis=1) for p in pieces]
        )
        order = np.argsort(distances, kind="stable")[:count]
        return rows[order], distances[order]
