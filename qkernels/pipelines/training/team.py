"""The processes that torchrun starts for one run. Without it, the team is this process alone."""

import atexit
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable
from datetime import timedelta
from io import BytesIO
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import PipelineError
from ..storage import store

T = TypeVar("T")
_PATIENCE = timedelta(days=1)  # the others wait while the leader prepares scans; a crash ends the wait
_LARGE_BYTES = 2**20


def launched() -> bool:
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def join() -> None:
    """Connects to the other processes, if there are any. Safe to repeat."""
    if launched() and not dist.is_initialized():
        gpus = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_PATIENCE)
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def leads() -> bool:
    return rank() == 0


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def follow(tensors: Iterable[Tensor]) -> None:
    """Overwrites the tensors with the leader's."""
    if size() > 1:
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            tensor.detach().copy_(dense)


def share(work: Callable[[], T]) -> T:
    """The leader alone does the work. Every process gets its result, or its error.

    Large arrays travel in pieces into temporary mapped files, so memory stays flat and the machines need
    no common disk.
    """
    join()
    if size() == 1:
        return work()
    if not leads():
        return _receive()
    try:
        result = work()
    except (PipelineError, OSError) as error:
        dist.broadcast_object_list([None, str(error)])
        raise
    _send(result)
    return result


def _send(result: object) -> None:
    arrays: list[np.ndarray] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, np.ndarray) or value.dtype.hasobject or value.nbytes < _LARGE_BYTES:
                return None
            arrays.append(value)
            return len(arrays) - 1

    Packer(packed := BytesIO()).dump(result)
    dist.broadcast_object_list([packed.getvalue(), [(array.shape, array.dtype) for array in arrays]])
    for array in arrays:
        for piece in store.pieces(array):
            dist.broadcast(torch.from_numpy(piece.flatten().view(np.uint8)), 0)


def _receive() -> Any:
    message: list[Any] = [None, None]
    dist.broadcast_object_list(message)
    packed, details = message
    if packed is None:
        raise PipelineError(f"the first process stopped: {details}")
    arrays = [_receive_array(*layout) for layout in details]

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: int) -> np.ndarray:
            return arrays[number]

    return Unpacker(BytesIO(packed)).load()


def _receive_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        for piece in store.pieces(np.broadcast_to(np.zeros((), dtype), shape)):
            content = torch.empty(piece.nbytes, dtype=torch.uint8)
            dist.broadcast(content, 0)
            file.write(content.numpy().data)
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape)
