"""Stands in for the binding, and sends each call to tests/cpu/runner.cpp in another process.

A message is made of 64-bit words, and of bytes that follow a word with their count:

    call:    name, storage count, [address, bytes], argument count, [kind, value]
    tensor:  storage, byte offset, type code, bits, rank, shape, strides
    request: byte count, role; the reply is [address, bytes] of a new storage, and a tensor in it
    answer:  0, kind of error or nothing, text, kind, value, [the bytes of each storage]

Whole storages go there and back, so guard bytes, strides and aliases work as in one process.
"""

import builtins
import ctypes
import functools
import shlex
import struct
import subprocess
import threading

import torch

from turnout import _native

NONE, INT, FLOAT, TENSOR, TEXT, BYTES, FUNCTION = 0, 1, 3, 7, 8, 66, 68  # Of TVMFFITypeIndex.

# Of DLDataTypeCode. Other types are floats or signed integers.
TYPE_CODES = {torch.uint8: 1, torch.bfloat16: 4, torch.bool: 6, torch.float8_e4m3fn: 10}


def words(*values):
    return struct.pack(f"<{len(values)}q", *values)


def counted(data):
    return words(len(data)) + data


def encode(value, storages):
    """Adds a tensor's storage, as an address and a size, to the list `storages`."""
    if value is None:
        return words(NONE, 0)
    if isinstance(value, int):
        return words(INT, value)
    if isinstance(value, float):
        return words(FLOAT) + struct.pack("<d", value)
    if isinstance(value, str):
        return words(TEXT) + counted(value.encode())
    if isinstance(value, bytes):
        return words(BYTES) + counted(value)
    if callable(value):
        return words(FUNCTION, 1)  # The allocator's hook. Any handle serves but null.
    storage = value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
    if storage not in storages:
        storages.append(storage)
    place = storages.index(storage), value.storage_offset() * value.itemsize
    code = TYPE_CODES.get(value.dtype, 2 if value.is_floating_point() else 0)
    sizes = value.dim(), *value.shape, *value.stride()
    return words(TENSOR, *place, code, value.itemsize * 8, *sizes)


class Runner:
    def __init__(self, command):
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(shlex.split(command), stdin=pipe, stdout=pipe)
        self._lock = threading.Lock()

    def close(self):
        self._process.communicate()

    def __getattr__(self, name):
        return functools.partial(self._call, name)

    def _call(self, name, *arguments):
        storages = []
        encoded = [encode(argument, storages) for argument in arguments]
        with self._lock:
            sent = [ctypes.string_at(*storage) for storage in storages]
            message = [counted(name.encode()), words(len(storages))]
            for (address, _), data in zip(storages, sent, strict=True):
                message += [words(address, len(data)), data]
            self._process.stdin.writelines([*message, words(len(encoded)), *encoded])
            self._process.stdin.flush()
            allocated = []
            while size := self._read_word():
                allocated.append(_native.allocator_hook(size, -1, self._read_bytes().decode()))
                tensor = encode(allocated[-1], storages)
                sent.append(ctypes.string_at(*storages[-1]))
                self._process.stdin.writelines([words(*storages[-1]), sent[-1], tensor])
                self._process.stdin.flush()
            error, text = self._read_bytes().decode(), self._read_bytes().decode()
            kind, value = self._read_word(), self._read_word()
            for storage, before in zip(storages, sent, strict=True):
                if (after := self._read_bytes()) != before:
                    ctypes.memmove(storage[0], after, len(after))
        if error:
            raise getattr(builtins, error)(text)
        return {NONE: None, INT: value, TEXT: text}[kind]

    def _read(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            raise RuntimeError(f"the runner ended with status {self._process.wait()}")
        return data

    def _read_word(self):
        return struct.unpack("<q", self._read(8))[0]

    def _read_bytes(self):
        return self._read(self._read_word())
