"""Layers whose experts the CPU and the GPU share, against the FP64 reference."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.blocks import random_gguf
from support.checks import TIGHT, assert_rows_close, assert_same_bits
from support.offload import offloaded, on_host
from support.weights import FLOAT, FP8_BLOCK, INT4, W8A8, Format, each_format, random_weight

import turnout
from turnout import _native, _reference
from turnout._offload import upload, worker

pytestmark = pytest.mark.backends("emulated", "gpu")

EXPERTS, HIDDEN, INNER = 8, 128, 64


@pytest.fixture(autouse=True)
def guards_wait_for_uploads(backend):
    check, runtime = backend.memory.check, torch.get_device_module(backend.device)
    backend.memory.check = lambda: (runtime.synchronize(), check())


def parts(format=INT4, hidden=HIDDEN, biased=False):
    shapes = {"up": (INNER, hidden), "down": (hidden, INNER), "gate": (INNER, hidden)}
    result = {role: random_weight(format, (EXPERTS, *shape)) for role, shape in shapes.items()}
    if biased:
        result |= {f"{role}_bias": torch.randn(EXPERTS, s[0]) / 4 for role, s in shapes.items()}
    return result


def build(backend, weights, cached_share=0.0, **options):
    hosts = [on_host(turnout.Experts)(**each) for each in weights]
    return offloaded(hosts, backend.device, cached_share, **options)


def inputs(tokens, hidden=HIDDEN, dtype=torch.bfloat16):
    """Some ids are out of range on either side, but never a token's first."""
    ids = torch.randint(-2, EXPERTS + 2, (tokens, 3))
    ids[:, 0] = torch.randint(EXPERTS, (tokens,))
    return torch.randn(tokens, hidden).to(dtype), ids, torch.rand(tokens, 3) + 0.1


def expected(weights, given):
    silu = {"activation": lambda gate, up: torch.nn.functional.silu(gate) * up}
    return _reference.Experts(**weights, **silu)(*given)


def check(backend, modules, weights, given):
    for module, each in zip(modules, weights, strict=True):
        assert_rows_close(backend.once(module, *given), expected(each, given), TIGHT)


@pytest.mark.sanitize
@pytest.mark.parametrize(("hidden", "dtype"), [(128, torch.bfloat16), (70, torch.float16)], ids=str)
def test_with_no_cache_the_bits_are_the_cpus(backend, monkeypatch, hidden, dtype):
    monkeypatch.setattr(worker, "MOST_TOKENS", 20)
    (module,), _ = build(backend, [parts(hidden=hidden, biased=True)])
    for tokens in (1, 0, 3, 47):
        given = inputs(tokens, hidden, dtype)
        assert_same_bits(backend.once(module, *given), on_host(module.layer.host)(*given))


@pytest.mark.sanitize
@each_format([INT4, FLOAT, Format("nvfp4"), replace(FP8_BLOCK, compute=None)])
def test_a_cache_and_streaming_add_up_to_the_layer(backend, monkeypatch, format):
    monkeypatch.setattr(upload, "CHUNK_BYTES", 20_000)  # The ring turns within a layer.
    weights = [parts(format, biased=True), parts(INT4), parts(format, biased=True)]
    modules, schedule = build(backend, weights, 0.25, group_bytes=50_000)
    check(backend, modules, weights, inputs(6))
    assert all(module.layer.uses[0].any() for module in modules)
    schedule.streaming_rows, before = 4, [module.layer.uses.clone() for module in modules]
    check(backend, modules, weights, inputs(20))
    check(backend, modules[::-1], weights[::-1], inputs(20))  # What came ahead is the wrong layer.
    assert all(module.layer.uses.equal(uses) for module, uses in zip(modules, before, strict=True))


def test_a_streamed_layer_has_the_bits_of_one_on_the_gpu(backend):
    format, given = replace(W8A8, per_tensor=True), inputs(20)
    weights = parts(format) | {
        "compute": "int8",
        "up_static_scales": torch.rand(EXPERTS) / 30 + 0.02,
    }
    (module,), schedule = build(backend, [weights], compute="int8")
    schedule.streaming_rows = 0
    whole = turnout.Experts(**backend.put(weights))
    assert_same_bits(backend.once(module, *given), backend.once(whole, *given))


def test_gguf_blocks_are_cached_and_streamed(backend):
    types = {"up": "Q4_K", "gate": "Q4_K", "down": "Q6_K"}
    weights = [{role: random_gguf(type, (EXPERTS, 256, 256)) for role, type in types.items()}]
    modules, schedule = build(backend, weights, 0.25)
    assert schedule.cached[modules[0].layer].experts.num_experts == 2
    for schedule.streaming_rows in (100, 0):
        check(backend, modules, weights, inputs(6, 256))


def test_a_format_that_the_gpu_lacks_stays_on_the_cpu(backend):
    up, down = (random_gguf("Q2_K", (EXPERTS, 256, 256)) for _ in range(2))
    (module,), schedule = build(backend, [{"up": up, "down": down}], 0.5)
    schedule.streaming_rows, given = 0, inputs(9, 256)
    assert_same_bits(backend.once(module, *given), on_host(module.layer.host)(*given))


def test_the_cache_follows_use_and_new_weights(backend):
    weights = [parts(biased=True) for _ in range(2)]
    modules, schedule = build(backend, weights, 0.25)
    x, _, route_weights = inputs(2)
    for hot in ([5, 7], [2, 5]):
        given = x, torch.tensor([[*hot, -1]] * 2), route_weights
        for _ in range(10):
            check(backend, modules, weights, given)
        for module in modules:
            assert (schedule.cached[module.layer].table >= 0).nonzero().flatten().tolist() == hot
    on_cpu = modules[1].layer.uses[0].clone()
    weights[1] = parts(biased=True)
    state = on_host(lambda: turnout.Experts(**weights[1]).state_dict())()
    on_host(modules[1].load_state_dict)(state)
    check(backend, modules, weights, given)
    weights[0]["down_bias"] = modules[0].down_bias.add_(1).clone()
    check(backend, modules, weights, given)
    assert modules[1].layer.uses[0].equal(on_cpu)


def test_the_cpu_is_told_which_experts_to_read_ahead(backend):
    weights, given = [parts(), parts()], inputs(2)
    modules, schedule = build(backend, weights, 0.25)
    guess = backend.put(torch.tensor([[6, 1, 3], [99, 4, -1]]))
    schedule.routers[modules[1].layer] = lambda x: (guess, None)
    with schedule.step() as finish:
        check(backend, modules, weights, given)
    finish()
    words = schedule._worker._link[0][128:256].view(torch.int32)
    assert words[2:7].tolist() == [1, 3, 6, 4, 3]  # Its layer, count and experts. 1 is cached.


@pytest.mark.sanitize
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("tokens", [1, 5, 900])
def test_reading_ahead_changes_no_bit(backend, monkeypatch, threads, tokens):
    monkeypatch.setattr(worker, "thread_count", lambda: threads)
    modules, schedule = build(backend, [parts(hidden=520), parts(hidden=520)])
    schedule.streaming_rows, given = float("inf"), inputs(tokens, 520)
    taken = given[1][0, 0].item()
    for ids in ([taken, 1, 2], [3, taken, taken], [(taken + 1) % EXPERTS, -1, -1]):
        guess = backend.put(torch.tensor([ids]))
        schedule.routers[modules[1].layer] = lambda x, guess=guess: (guess, None)
        with schedule.step() as finish:
            backend.once(modules[0], *inputs(1, 520))
            time.sleep(0.02)  # The worker reads ahead only while it has no request.
            y = backend.once(modules[1], *given)
        finish()
        assert_same_bits(y, on_host(modules[1].layer.host)(*given))


def test_an_error_on_the_cpu_is_raised_and_the_next_call_works(backend):
    weights = [parts(FLOAT), parts(FLOAT)]
    modules, schedule = build(backend, weights)
    wrong = backend.put(inputs(2, dtype=torch.float16))
    with schedule.step() as finish:
        outputs = [module(*wrong) for module in modules]
    with pytest.raises(TypeError, match="float16"):
        finish()
    assert all(y.isnan().all() for y in outputs)
    with pytest.raises(TypeError, match="float16"):
        [module(*wrong) for module in modules]
    check(backend, modules, weights, inputs(2))


def test_only_the_step_that_failed_is_blanked_and_gets_the_error(backend):
    weights, steps = [parts(FLOAT)], []
    (module,), schedule = build(backend, weights)
    for dtype in (torch.float16, torch.bfloat16):
        with schedule.step() as finish:
            y = module(*backend.put(inputs(2, dtype=dtype)))
            schedule.blank_if_failed(y)
        steps.append((y, finish))
    (failed, finish_failed), (sound, finish_sound) = steps
    finish_sound()
    check(backend, [module], weights, inputs(2))
    with pytest.raises(TypeError, match="float16"):
        finish_failed()
    assert not failed.any() and sound.any() and sound.isfinite().all()


def test_the_gpu_stops_waiting_for_a_cpu_that_is_late(backend, monkeypatch):
    weights = [parts()]
    (module,), schedule = build(backend, weights)
    link, given = schedule._worker._link, backend.put(inputs(1))
    unanswered = torch.zeros_like(link[0], pin_memory=given[0].is_cuda)
    unanswered = unanswered[-unanswered.data_ptr() % 128 :], torch.zeros_like(link[1])
    with monkeypatch.context() as patch:
        patch.setattr(worker, "TIMEOUT", 0.02)
        patch.setattr(schedule._worker, "_link", unanswered)
        assert module(*given).isnan().all()
    link[0].copy_(torch.nn.functional.pad(unanswered[0], (0, 128))[: len(link[0])])
    link[1].copy_(unanswered[1])  # The request and the failure reach the worker only now.
    with pytest.raises(RuntimeError, match="did not answer the GPU within"):
        module(*given)
    check(backend, [module], weights, inputs(2))


@pytest.mark.parametrize("place", ["hand-over", "refill", "streaming"])
def test_after_ctrl_c_the_next_call_works(backend, monkeypatch, place):
    def interrupt(*_):
        raise KeyboardInterrupt

    weights = [parts(), parts()]
    modules, schedule = build(backend, weights, 0.25)
    x, _, route_weights = inputs(4)
    given = x, torch.tensor([[4, 6, 0]] * 4), route_weights
    schedule.streaming_rows = 0 if place == "streaming" else 100
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            *((worker.Worker, "receive") if "-" in place else (upload, "convert")), interrupt
        )
        for module in modules * 4:
            backend.once(module, *given)
    for schedule.streaming_rows in (100, 0):
        check(backend, modules, weights, given)


def test_threads_take_turns(backend):
    weights = [parts(), parts()]
    modules, schedule = build(backend, weights, 0.25)
    schedule.streaming_rows, runtime = 2, torch.get_device_module(backend.device)

    def work(given):
        with runtime.stream(runtime.Stream()):
            moved = [each.to(backend.device) for each in given]
            return [module(*moved).cpu() for module in modules * 3]

    cases = [inputs(tokens) for tokens in (1, 2, 12)]
    with _native.use_allocator(_native._from_torch), ThreadPoolExecutor(3) as pool:
        for given, outputs in zip(cases, pool.map(work, cases), strict=True):
            for y, each in zip(outputs, weights * 3, strict=True):
                assert_rows_close(y, expected(each, given), TIGHT)


def test_the_worker_sleeps_and_ends_with_its_layers(backend):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def seconds(tasks):
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    hosts, before = [on_host(turnout.Experts)(**parts())], threads()
    torch.zeros(1, device=backend.device)
    modules, schedule = offloaded(hosts, backend.device)
    (thread,) = [t for t in threads() - before if (t / "comm").read_text() == "turnout worker\n"]
    time.sleep(0.05)
    start = seconds([thread])
    time.sleep(0.3)
    assert seconds([thread]) - start < 0.03
    del modules, schedule
    time.sleep(0.05)
    assert not thread.exists()


def test_what_is_refused(backend):
    (module,), _ = build(backend, [parts()])
    x, ids, weights = backend.put(inputs(2))
    with pytest.raises(TypeError, match="x has type float32"):
        module(x.float(), ids, weights)
    with pytest.raises(ValueError, match=r"x has shape \[2, 64\]"):
        module(x[:, :64], ids, weights)
    with pytest.raises(RuntimeError, match="no backward pass"):
        module(x.clone().requires_grad_(), ids, weights)
    with pytest.raises(ValueError, match=r"cannot change to torch\.float16"):
        module.half()
    with pytest.raises(TypeError, match="use state_dict or save_pretrained"):
        copy.deepcopy(module)
    assert module.to(x.device) is module
