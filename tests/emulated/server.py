"""Runs under the emulator, with no PyTorch: holds the compiled module, and makes the calls it is sent."""

import ctypes
import mmap
import pickle
import sys

import _qkernels_cpu

VALUES = (type(None), bool, int, float, str, tuple, list, dict)
mappings = []


def attach(path):
    """Maps a tensor's shared memory, and gives its address in this process."""
    with open(path, "r+b") as file:
        mappings.append(mmap.mmap(file.fileno(), 0, trackfd=False))
    return ctypes.addressof(ctypes.c_char.from_buffer(mappings[-1]))


# What cannot travel stays here, and goes by its place in this list.
objects = [_qkernels_cpu, getattr, attach, mappings.clear]


class Request(pickle.Unpickler):
    def persistent_load(self, place):
        return objects[place]


class Reply(pickle.Pickler):
    def persistent_id(self, value):
        if isinstance(value, VALUES):
            return None
        objects.append(value)
        return len(objects) - 1


while sys.stdin.buffer.peek():
    function, arguments, keywords = Request(sys.stdin.buffer).load()
    try:
        reply = function(*arguments, **keywords), None
    except Exception as error:
        reply = None, repr(error)
    Reply(sys.stdout.buffer).dump(reply)
    sys.stdout.buffer.flush()
