"""Volumes as stored, in memory or in a mapped file, handed to the training device a batch at a time."""

import hashlib
import mmap
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_PIECE_BYTES = 2**22
_GPU_SHARE = 0.4  # of the free memory; the rest is for the other split and the training step


def release(array: np.ndarray) -> None:
    """Gives back a mapped file's pages, which would otherwise add up to the file's size in this process.

    A copy-on-write mapping is left alone, since its changes exist only in those pages.
    """
    owner: object = array
    while isinstance(owner, np.ndarray):
        if isinstance(owner, np.memmap) and owner.mode == "c":
            return
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Views of a few rows at a time, in order. Only the current one takes up memory."""
    rows = max(1, _PIECE_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array), rows):
        yield array[start : start + rows]
        release(array)


def digest(array: np.ndarray) -> str:
    """Differs between arrays of different shape, type or content."""
    state = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    for piece in pieces(array):
        state.update(np.ascontiguousarray(piece).data)
    return state.hexdigest()[:16]


class Store:
    """`store[indices]` is a new tensor `(N, D, H, W)` on the device, in the stored type.

    Volumes that fit a GPU are kept on it. The store is then `resident`, and never waits for the device.
    """

    def __init__(self, volumes: np.ndarray, device: torch.device) -> None:
        self.volumes, self.device, self._copy = volumes, device, None
        if device.type == "cuda" and volumes.nbytes <= _GPU_SHARE * torch.cuda.mem_get_info(device)[0]:
            self._copy = torch.tensor(volumes[:0], device=device).new_empty(volumes.shape)
            start = 0
            for piece in pieces(volumes):
                self._copy[start : start + len(piece)] = torch.tensor(np.ascontiguousarray(piece))
                start += len(piece)

    @property
    def resident(self) -> bool:
        return self._copy is not None

    def __len__(self) -> int:
        return len(self.volumes)

    def __getitem__(self, indices: Tensor) -> Tensor:
        if self._copy is not None:
            return self._copy.index_select(0, indices)
        batch = np.ascontiguousarray(self.volumes[indices.cpu().numpy()])
        release(self.volumes)
        return torch.from_numpy(batch).to(self.device)
