"""A call reports the kernels that it chose, and the tests' schedules reach every one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.backend import SCHEDULES, forced
from support.layers import random_layer
from support.weights import FLOAT, FP8_BLOCK, INT4

from turnout import _native

on_gpu_kernels = pytest.mark.backends("emulated", "gpu")


def caller(backend, format=INT4, tokens=40, shape=(4, 200, 136)):
    layer = random_layer(format, shape=shape)
    experts, inputs = layer.build(backend), layer.inputs(tokens)
    return lambda: layer.check(backend.once(experts, *inputs), *inputs)


def report_of(call):
    with _native.kernel_report() as report:
        call()
    return report


@pytest.mark.backends("cpu")
def test_the_cpu_names_its_instruction_set(backend):
    isa = backend.base_tuning.removeprefix("cpu_isa=")
    assert report_of(caller(backend)) == [{"kernel": "layer", "family": isa}]


@on_gpu_kernels
def test_the_rule_decodes_one_token_and_runs_two_gemms_for_many(backend):
    (decode,) = report_of(caller(backend, tokens=1))
    assert (decode["kernel"], decode["family"]) == ("decode", backend.target)
    assert [kernel["kernel"] for kernel in report_of(caller(backend))] == ["up", "down"]


@on_gpu_kernels
def test_a_gemm_reports_its_configuration(backend):
    call = caller(backend)
    with _native.tuning("up.schedule=streaming up.warpgroups=3 up.width=16 up.stages=5"):
        up, _ = report_of(call)
    assert up.pop("ctas") > 0
    assert up == {
        "kernel": "up",
        "family": backend.target,
        "schedule": "streaming",
        "tile_tokens": 16,
        "tile_channels": 3 * 64,
        "warpgroups": 3,
        "stages": 5,
        "cluster": 1,
        "gathers": True,
    }


@on_gpu_kernels
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("format", "last"), [(INT4, ("wide", 1)), (FLOAT, ("wide", 2)), (FP8_BLOCK, ("unswapped", 2))]
)
def test_the_schedules_reach_what_only_some_calls_allow(backend, format, last):
    call, firsts = caller(backend, format, tokens=3), []
    for settings in SCHEDULES:
        with forced(**settings) as report:
            call()
        firsts.append(report[0])
        assert (report[0]["kernel"] == "decode") == (settings["path"] == "decode")
        if settings["path"] == "separate":
            assert ("gathers" not in report[0]) == (settings.get("input") == "pack")
    assert (firsts[-1]["schedule"], firsts[-1]["cluster"]) == last


@pytest.mark.skipif(
    not isinstance(_native.library, _native._Library),
    reason="--runner makes every thread's calls on one thread of another process",
)
def test_reports_nest_and_hold_only_their_own_threads_calls(backend):
    call = caller(backend)
    call()
    with _native.kernel_report() as outer, ThreadPoolExecutor(1) as pool:
        call()
        inner = report_of(call)
        pool.submit(call).result()
    assert inner and outer == inner * 2
    assert report_of(lambda: None) == []


def test_a_choice_is_given_by_name():
    refusal = pytest.raises(ValueError, match=r'up\.schedule is "2"; use one of: .* wide')
    with refusal, _native.tuning("up.schedule=2"):
        pass
