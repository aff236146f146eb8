"""Calls that between them launch every kernel, on integers so small that no sum rounds."""

import ctypes
import functools
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from support.backend import EMULATED_CARDS, Backend, emulated_library, forced, runs_hopper
from support.blocks import random_gguf, short_blocks
from support.checks import TIGHT, assert_equal, assert_rows_close, assert_same_bits
from support.gradients import adapted, exact_experts, exact_gradients, gradients
from support.layers import Layer
from support.offload import every_kernel
from support.peers import Ranks
from support.stock import LAYOUTS, FusedStockExperts, stacked
from support.weights import (
    FLOAT,
    FP8_BLOCK,
    HALF_TYPES,
    INT4,
    PAIRS,
    exact_input,
    integer_weight,
    type_name,
    values_of,
)

import turnout
from turnout import _native, _reference
from turnout._parallel import messages
from turnout._weights.packed import layout_of, look_up_rows, pack, slices_of

SCHEDULES = ("streaming", "wide")
FORMATS = (
    *PAIRS,
    *(replace(INT4, compute=c, group_size=32) for c in (None, "int8", "fp8")),
    *(replace(INT4, compute=c, zeros=True) for c in (None, "int8", "fp8")),
    replace(INT4, group_size=32, zeros=True),
    replace(INT4, scale_type=torch.float32),
)
# Hopper, and the card on which the other family runs every format.
FAMILIES = {"sm90": "", "sm80": "ada"}
# Each takes another of the kernel's widths, and few fill it.
ROW_COUNTS = (3, 0, 16, 29, 41, 64, 70, 95, 100, 127, 131, 160, 171, 190)


def gemms(backend, format, dtype):
    offsets = torch.tensor((0, *ROW_COUNTS)).cumsum(0).int()
    weight = integer_weight(format, (len(ROW_COUNTS), 72, 288), dtype)
    values = torch.randint(-2, 3, (offsets[-1], 288))
    x, options = exact_input(format, values, dtype)

    def call(x, weight, offsets, **options):
        packed = turnout.prepack(weight, format.compute)
        y = turnout.grouped_linear(x, packed, offsets, out_dtype=torch.float32, **options)
        return y, packed.unpack()

    y, unpacked = backend.once(call, x, weight, offsets, **options)
    groups = zip(values.double().split(ROW_COUNTS), values_of(weight), strict=True)
    assert_equal(y, torch.cat([rows @ matrix.T for rows, matrix in groups]))
    assert_same_bits(unpacked, weight)
    return y


def layer(backend, format, dtype, tokens=37):
    """Only FP8 rounds a sum here, in the down GEMM. The emulation rounds as the GPU does."""
    up, gate = (integer_weight(format, (3, 96, 160), dtype, largest=1) for _ in range(2))
    down = integer_weight(format, (3, 160, 96), dtype, largest=1)
    # Integers often lie on a rounding tie, so x must be quantized with a scale that is exact.
    unit = {None: 1, "int8": 127 / 128, "fp8": 448 / 512}[format.compute]
    x = (torch.randint(-1, 2, (tokens, 160)) * unit).to(dtype)
    ids = torch.randint(-1, 3, (tokens, 2))
    weights = torch.randint(1, 4, (tokens, 2)) / 64

    def call(x, ids, weights, up, down, gate):
        return turnout.Experts(up, down, gate, "relu", format.compute)(x, ids, weights)

    y = backend.once(call, x, ids, weights, up, down, gate)
    reference = _reference.Experts(
        up, down, gate, lambda g, u: g.relu() * u, compute=format.compute, block=format.block
    )
    assert_rows_close(y, reference(x, ids, weights), TIGHT)
    return y


def grouped_int8(backend, tokens=37):
    """Every 32 inputs have the value 1 or -1, so that their codes and scale are exact."""
    format = replace(INT4, compute="int8_group")
    up, down = (integer_weight(format, (3, *s), largest=1) for s in ((96, 160), (160, 96)))
    x = torch.randint(2, (tokens, 160)).bfloat16() * torch.randint(2, (tokens, 1)).mul(2).sub(1)
    inputs = x, torch.randint(-1, 3, (tokens, 2)), torch.randint(1, 4, (tokens, 2)) / 64

    def call(up, down, *inputs):
        return turnout.Experts(up, down, activation="relu", compute=format.compute)(*inputs)

    y = backend.once(call, up, down, *inputs)
    compute = format.compute if backend.scales_groups else None
    reference = _reference.Experts(up, down, activation=torch.relu, compute=compute, block=32)
    assert_rows_close(y, reference(*inputs), TIGHT)
    return y


def in_place(backend, layout, dtype, tokens=37):
    up, gate = (integer_weight(FLOAT, (3, 96, 160), dtype, largest=1) for _ in range(2))
    parts = {"up": up, "gate": gate, "down": integer_weight(FLOAT, (3, 160, 96), dtype, largest=1)}
    x = torch.randint(-1, 2, (tokens, 160)).to(dtype)
    inputs = x, torch.randint(-1, 3, (tokens, 2)), torch.randint(1, 4, (tokens, 2)) / 64

    def call(tensors, *inputs):
        return FusedStockExperts(layout, tensors, "relu")(*inputs)

    y = backend.once(call, stacked(layout, parts), *inputs)
    reference = _reference.Experts(**parts, activation=lambda g, u: g.relu() * u)
    assert_rows_close(y, reference(*inputs), TIGHT)
    return y


def in_blocks(backend, types, dtype, tokens=37):
    up, down = (
        turnout.QuantizedWeight.from_gguf(short_blocks(type, (2, 256, 256)), type) for type in types
    )
    x = torch.randint(-1, 2, (tokens, 256)).to(dtype)
    inputs = x, torch.randint(-1, 2, (tokens, 1)), torch.randint(1, 4, (tokens, 1)) / 64

    def call(up, down, *inputs):
        experts = turnout.Experts(up, down, activation="relu")
        return experts(*inputs), experts.state_dict()["up.codes"]

    y, codes = backend.once(call, up, down, *inputs)
    assert_rows_close(y, _reference.Experts(up, down, activation=torch.relu)(*inputs), TIGHT)
    assert_same_bits(codes, up.codes)
    return y


def embedding(backend):
    def call(weight, ids):
        layout = layout_of([weight], None)
        data = pack(layout, slices_of([weight]), ids.device)
        return look_up_rows(data, layout, ids, torch.bfloat16)

    return backend.once(call, random_gguf("Q5_K", (1, 9, 256)), torch.arange(9))


def one_peer(backend):
    up, down = (integer_weight(INT4, (3, *s), largest=1) for s in ((32, 64), (64, 32)))
    x = torch.randint(-1, 2, (5, 64)).bfloat16()
    inputs = x, torch.randint(-1, 3, (5, 2)), torch.randint(1, 4, (5, 2)) / 64
    experts = backend.once(turnout.Experts, up, down, activation="relu")
    y = backend.once(Ranks([experts], 8, 2).call, 0, *inputs)
    assert_rows_close(y, _reference.Experts(up, down, activation=torch.relu)(*inputs), TIGHT)
    return y


def messages_of(backend):
    def call(x, ids, weights, places):
        found = messages.address(ids, places, True)
        order = messages.in_order(found.messages, 2)
        layout, tokens = messages.MessageLayout(torch.int8, 40, 1, 2), (x, None, ids, weights)
        return *found, layout.pack(tokens, order.tokens[:9], order.destinations[:9], places)

    places = torch.tensor([[0, 0, 0], [0, 1, 0], [1, 0, 9]]).int()
    routes = torch.randint(3, (9, 2)), torch.rand(9, 2)
    return backend.once(call, torch.randn(9, 40).bfloat16(), *routes, places)


def transposed(format, dtype):
    def case(backend):
        weight = integer_weight(format or FLOAT, (1, 72, 160), dtype if format else torch.float32)
        gradient = torch.randint(-1, 2, (9, 72))

        def call(weight, gradient, x):
            packed = turnout.prepack(weight[0], format and format.compute)
            linear = functools.partial(turnout.linear, packed=packed, out_dtype=torch.float32)
            return gradients(linear, gradient, x=x)["x"]

        found = backend.once(call, weight, gradient, torch.zeros(9, 160, dtype=dtype))
        assert_equal(found, gradient.double() @ values_of(weight)[0])
        return found

    return case


def transposed_blocks(type, dtype):
    def case(backend):
        weight = turnout.QuantizedWeight.from_gguf(short_blocks(type, (64, 256)), type)

        def call(weight, gradient, x):
            linear = functools.partial(turnout.linear, packed=turnout.prepack(weight))
            return gradients(linear, gradient, x=x)["x"]

        found = backend.once(call, weight, torch.eye(64), torch.zeros(64, 256, dtype=dtype))
        assert_rows_close(found, values_of(weight), TIGHT)
        return found

    return case


def lora(dtype, activation, gated):
    """With the pre-activations 0 and 128, SiLU and its slope are exact too."""

    def case(backend):
        def sparse(*shape):
            return (torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.2)).to(dtype)

        parts = {"up": sparse(3, 24, 40), "down": sparse(3, 40, 24) / 64}
        factors = {"down_a": sparse(3, 4, 24) / 64, "down_b": sparse(3, 40, 4)}
        if gated:
            parts |= {"gate": 0 * parts["up"], "gate_bias": 128 * sparse(3, 24).abs()}
        layer, ids = Layer(FLOAT, activation, **parts), torch.randint(-1, 3, (19, 1))
        inputs = {"x": sparse(19, 40), "weights": torch.ones(19, 1), **factors}
        experts, gradient = layer.build(backend), sparse(19, 40)

        def call(ids, gradient, **inputs):
            return gradients(
                lambda x, weights, **own: adapted(experts, own)(x, ids, weights), gradient, **inputs
            )

        found = backend.once(call, ids, gradient, **inputs)
        exact = functools.partial(exact_experts, layer, ids=ids)
        for name, expected in exact_gradients(exact, gradient, **inputs).items():
            assert_rows_close(found[name].flatten(), expected.flatten(), TIGHT)
        return tuple(found.values())

    return case


def in_schedule(function, schedule, *arguments):
    def case(backend):
        with forced(schedule=schedule, width=192) as report:
            result = function(backend, *arguments)
        lacks_it = schedule == "unswapped" and backend.target != "sm_90a"
        assert report[-1]["schedule"] == ("wide" if lacks_it else schedule)
        return result

    return case


def decoding(function, *arguments):
    def case(backend):
        with forced(path="decode") as report:
            result = function(backend, *arguments, tokens=3)
        assert [kernel["kernel"] for kernel in report] == ["decode"]
        return result

    return case


def routing(backend):
    # The only powers are 1 and 0, on which every exponential function agrees.
    logits = torch.randint(2, (70, 40)) * -256.0
    return backend.once(turnout.route, logits, 6)


def router(dtype, weight_type, **settings):
    """Logits that lie 256 apart give every route the same weight, or none."""

    def case(backend):
        up, down = (integer_weight(FLOAT, (12, *s), dtype, largest=1) for s in ((8, 160), (160, 8)))
        weight, x = (torch.randint(-1, 2, (rows, 160)).to(dtype) for rows in (12, 37))

        def call(x, weight, up, down):
            return turnout.MoE(weight, turnout.Experts(up, down, activation="relu"), 2)(x)

        with forced(**settings):
            y = backend.once(call, x, weight.to(weight_type) * 256, up, down)
        routes = _reference.route(x.double() @ weight.double().T * 256, 2)
        assert_rows_close(y, _reference.Experts(up, down, activation=torch.relu)(x, *routes), TIGHT)
        return y

    return case


def planning(backend):
    with _native.tuning("plan_chunk_tokens=16"):
        return backend.once(lambda ids: tuple(turnout.plan(ids, 9)), torch.randint(-1, 10, (70, 3)))


def quantizing(name):
    return lambda backend: backend.once(
        turnout.quantize, torch.randint(-9, 10, (2, 40, 160)).bfloat16(), name
    )


CASES = {
    "route": routing,
    "plan": planning,
    "offload": every_kernel,
    "embedding": embedding,
    "peer": one_peer,
    "messages": messages_of,
    **{
        f"gguf-{types[0]}-{type_name(dtype)}-{schedule}": (
            in_schedule(in_blocks, schedule, types, dtype)
            if schedule in SCHEDULES
            else decoding(in_blocks, types, dtype)
        )
        for types in (("Q4_K", "Q6_K"), ("Q5_K", "Q5_0"), ("Q6_K", "Q6_K"))
        for dtype in HALF_TYPES
        for schedule in (*SCHEDULES, "decode")
    },
    **{
        f"router-{type_name(dtype)}-{type_name(weight_type)}-{tile}-{schedule}": router(
            dtype, weight_type, router_tile=tile, schedule=schedule
        )
        for dtype in HALF_TYPES
        for weight_type in (dtype, torch.float32)
        for tile in (8, 16, 32, 64)
        for schedule in SCHEDULES
    },
    **{
        f"quantize-{name}": quantizing(name)
        for name in ("int4", "int8", "fp8", "fp8_block", "mxfp4", "nvfp4")
    },
    **{
        f"{function.__name__}-{format}-{type_name(dtype)}-{schedule}": in_schedule(
            function, schedule, format, dtype
        )
        for function in (gemms, layer)
        for format in FORMATS
        for dtype in HALF_TYPES
        for schedule in SCHEDULES
    },
    **{f"int8_group-{schedule}": in_schedule(grouped_int8, schedule) for schedule in SCHEDULES},
    **{
        f"transposed-{format}-{type_name(dtype)}": transposed(format, dtype)
        for format in (*FORMATS, None)  # The last is float32.
        for dtype in HALF_TYPES
    },
    **{
        f"transposed-{type}-{type_name(dtype)}": transposed_blocks(type, dtype)
        for type in ("Q4_K", "Q5_1", "Q6_K", "Q8_0", "MXFP4")
        for dtype in HALF_TYPES
    },
    **{
        f"lora-{activation}-{type_name(dtype)}": lora(dtype, activation, activation == "silu")
        for activation in ("silu", "relu")
        for dtype in HALF_TYPES
    },
    "decode-int8_group": decoding(grouped_int8),
    "unswapped": in_schedule(layer, "unswapped", FP8_BLOCK, torch.bfloat16),
    **{
        f"decode-{format}-{type_name(dtype)}": decoding(layer, format, dtype)
        for format in FORMATS
        for dtype in HALF_TYPES
    },
    **{
        f"in_place-{layout}-{type_name(dtype)}-{schedule}": (
            in_schedule(in_place, schedule, layout, dtype)
            if schedule in SCHEDULES
            else decoding(in_place, layout, dtype)
        )
        for layout in LAYOUTS[:3]
        for dtype in HALF_TYPES
        for schedule in (*SCHEDULES, "decode")
    },
}


@functools.cache
def result_of(case, kind, card=""):
    torch.manual_seed(0)
    with Backend(kind, card, guard_bytes=1024).active() as backend:
        return CASES[case](backend)


def rounds_by_chip(case):
    """FP8's partial sums keep more bits on some chips, and only some quantize in groups."""
    return case.startswith(("layer", "decode", "unswapped", "int8_group")) and any(
        name in case for name in ("afp8", "unswapped", "int8_group")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_gives_the_same_bits_as_the_emulation(case):
    on_gpu = result_of(case, "gpu")
    if rounds_by_chip(case) and not runs_hopper():
        pytest.skip("it matches the reference, but the emulation rounds it as Hopper does")
    assert_same_bits(on_gpu, result_of(case, "emulated"))


@pytest.mark.emulated
@pytest.mark.skipif(shutil.which("nm") is None, reason="nm is needed to list the kernels")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel_runs_and_schedules_give_the_same_bits(family):
    card = FAMILIES[family]
    results = {case: result_of(case, "emulated", card) for case in CASES}
    for case in (case for case in CASES if case.endswith("-wide")):
        assert_same_bits(results[case], results[case.removesuffix("wide") + "streaming"], case)
    path = emulated_library(EMULATED_CARDS.get(card))
    others = [f"::{name}::" for name in FAMILIES if name != family]
    kernels = [
        line.split(maxsplit=2)
        for line in subprocess.check_output(["nm", "-C", path], text=True).splitlines()
        # The tag is also in the names of a kernel's lambdas and of the parts split off it.
        if "[abi:kernel]" in line and line.endswith(")") and "{lambda" not in line
        if not any(other in line for other in others)
    ]
    assert len(kernels) > 2 * len(FORMATS)
    has_run = ctypes.CDLL(str(path)).turnout_emulation_has_run
    has_run.argtypes, has_run.restype = [ctypes.c_uint64], ctypes.c_bool
    assert not [name for offset, _, name in kernels if not has_run(int(offset, 16))]
