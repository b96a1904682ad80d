"""A pytest plugin that runs the tests' C++ calls in another Python, such as an emulated one. See .ci/aarch64.

Everything else runs here, the reference included. Tensors move into memory that both processes map, and
`data_ptr` gives their addresses over there, so nothing here needs to know the module's interface.
"""

import os
import pickle
import shlex
import subprocess
import sys
import threading
from enum import IntEnum
from pathlib import Path

import pytest
import torch

server = subprocess.Popen(
    [*shlex.split(os.environ["QKERNELS_EMULATED_PYTHON"]), Path(__file__).with_name("server.py")],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
)
one_at_a_time = threading.Lock()


class Remote:
    """One of the server's `objects`."""

    def __init__(self, place):
        self.place = place

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return get_attribute(self, name)

    def __call__(self, *arguments, **keywords):
        with one_at_a_time:
            Request(server.stdin).dump((self, arguments, keywords))
            server.stdin.flush()
            try:
                result, error = Reply(server.stdout).load()
            except EOFError:
                pytest.exit(f"the emulated kernels ended with status {server.wait()}", 1)
        if error:
            raise RuntimeError(error)
        return result


class Request(pickle.Pickler):
    def persistent_id(self, value):
        return value.place if isinstance(value, Remote) else None

    def reducer_override(self, value):
        """The server cannot import an enumeration's class."""
        return (int, (value.value,)) if isinstance(value, IntEnum) else NotImplemented


class Reply(pickle.Unpickler):
    def persistent_load(self, place):
        return Remote(place)


module, get_attribute, attach, detach_all = map(Remote, range(4))
module.use_openmp = lambda address: None  # this process's runtime is of no use there
sys.modules["_qkernels_cpu"] = module


@pytest.fixture(autouse=True)
def shared_tensors(monkeypatch):
    addresses = {}

    def data_ptr(tensor):
        descriptor, _ = tensor.untyped_storage()._share_fd_cpu_()  # moves the values, once
        file = os.fstat(descriptor).st_ino
        if file not in addresses:
            addresses[file] = attach(f"/proc/{os.getpid()}/fd/{descriptor}")
        return addresses[file] + tensor.storage_offset() * tensor.itemsize

    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    yield
    detach_all()


def pytest_unconfigure():
    server.communicate()
