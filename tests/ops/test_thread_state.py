"""A call neither depends on the state of the caller's thread nor changes it."""

import ctypes
import subprocess
import sys

import pytest
import torch
from support.backend import EMULATED_DIR, one_thread
from support.checks import assert_equal, assert_same_bits
from support.layers import random_layer

import turnout
from turnout import _native

TINY = 2.0**-140  # Below float32's normal range.


def tiny_calls():
    """Calls on subnormal numbers, large enough to take several threads."""
    x, weight = torch.randint(-9, 10, (300, 256)) * TINY, torch.randint(-4, 5, (128, 256)).float()
    layer = random_layer(dtype=torch.float32, activation="identity", gated=False)
    experts, (tokens, ids, weights) = turnout.Experts(**layer.parts), layer.inputs(90)
    tokens, logits = tokens.float() * TINY, torch.tensor([0, -95.0, -99]).repeat(3000, 1)
    packed, expected = turnout.prepack(weight), x.double() @ weight.double().T
    assert_equal(turnout.linear(x, packed), expected)
    return lambda: (
        turnout.linear(x, packed),
        experts(tokens, ids, weights),
        experts(tokens[:2], ids[:2], weights[:2]),
        turnout.route(logits, 3),
        turnout.quantize(x, "int8"),
    )


@pytest.mark.skipif(not isinstance(_native.library, _native._Library), reason="another process")
@pytest.mark.backends("cpu")
def test_flushing_subnormals_changes_no_bit_and_stays_on(backend):
    calls = tiny_calls()
    expected = calls()
    if not torch.set_flush_denormal(True):
        pytest.skip("torch cannot flush subnormal numbers on this CPU")
    try:
        shared = calls()
        with one_thread():
            alone = calls()
        still_flushes = (torch.tensor(2.0**-120) / 2**20).view(torch.int32) == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushes
    assert_same_bits(shared, expected)
    assert_same_bits(alone, expected)


@pytest.mark.backends("emulated")
@pytest.mark.parametrize("context", [0, 1001, 1002], ids=["none", "another GPU's", "this GPU's"])
def test_the_emulated_context_is_as_it_was(backend, context):
    exchange = ctypes.CDLL(str(EMULATED_DIR / _native.FILE_NAME)).turnout_emulation_exchange_context
    exchange.argtypes, exchange.restype = [ctypes.c_size_t], ctypes.c_size_t
    earlier = exchange(context)
    ids, _ = turnout.route(torch.tensor([[0.0, 2, 1]]), 2)
    assert exchange(earlier) == context
    assert ids.tolist() == [[1, 2]]


PROGRAM = """
import ctypes, threading, torch, turnout
from turnout import _native

driver, Handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p

def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name

def current():
    call("cuCtxGetCurrent", ctypes.byref(context := Handle()))
    return context.value

_native.describe("cuda:0")
flags, active = ctypes.c_uint(), ctypes.c_int()
call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(flags), ctypes.byref(active))
assert not active.value and current() is None, "describing a GPU made a context"

weight, x = torch.randint(-4, 5, (2, 256, 256)).bfloat16()
packed, on_gpu = turnout.prepack(weight, device="cuda"), x.cuda()
outs = torch.zeros(3, 256, 256, device="cuda")
workspace = torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
torch.cuda.synchronize()

def product(out):
    options = None, None, None, None, workspace, 1
    _native.library.linear(out, on_gpu, None, packed._data, *packed._integers, *options)

product(outs[0])
primary, seen = current(), []
thread = threading.Thread(target=lambda out=outs[1]: (product(out), seen.append(current())))
thread.start(), thread.join()
torch.cuda.synchronize()
assert seen == [None], "a thread without a context was given one"

out = outs[2]
call("cuCtxCreate_v2", ctypes.byref(own := Handle()), 0, 0)
product(out)
assert current() == own.value != primary, "the caller's context was replaced"
call("cuCtxSynchronize")
call("cuCtxDestroy_v2", own)
assert (outs.cpu() == x.float() @ weight.float().T).all()
"""


@pytest.mark.gpu
def test_a_gpus_context_is_as_it_was():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)
