"""`offload_experts` gives the logits of the model that is wholly on the GPU."""

import gc
import logging
import weakref
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from kit import folders, formats, gguf_files
from kit.models import distances, logits
from support.backend import emulated_library
from support.offload import on_host, with_real_host

import turnout
from turnout import _native
from turnout._generation import blocks, capture, fusing, step
from turnout._model import load, offloading, packing
from turnout._offload import layer, placement, schedule
from turnout._offload.experts import OffloadedExperts

GPUS = [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("emulated", "gpu")]
PROMPT = torch.tensor([[5, 9, 200, 31]])


@pytest.fixture(params=GPUS)
def device(request, monkeypatch):
    if request.param == "gpu":
        yield "cuda"
        return
    monkeypatch.setattr(fusing, "is_captured", lambda _: True)
    monkeypatch.setattr(blocks, "_needs_torch", lambda router: router.dtype == torch.float32)
    monkeypatch.setattr(capture, "Graph", lambda function, _: function)
    monkeypatch.setattr(offloading, "check_offloading", lambda *_: None)
    monkeypatch.setattr(placement, "free_gpu_bytes", lambda _: 10**10)
    monkeypatch.setattr(schedule.Schedule, "measure_streaming_rows", lambda *_: None)
    hosts = (offloading, "pack_on_host"), (offloading.HostStagedExperts, "forward")
    with ExitStack() as stack:
        stack.enter_context(_native.use_library(emulated_library()))
        stack.enter_context(with_real_host(*hosts, (packing, "activation_of")))
        yield "cpu"


def loaded(folder, device, **options):
    """Float16 rounds the least."""
    options = {"dtype": "float16", "compute": None} | options
    return turnout.from_pretrained(folder, device=device, **options)


def offloaded_in(model):
    return [each for each in model.modules() if isinstance(each, OffloadedExperts)]


def assert_close(found, expected, tolerance=0.01):
    """Rounding may send a few tokens to another expert."""
    assert distances(found.float().cpu(), expected.float().cpu()).quantile(0.75) < tolerance


def written(model, tokens=5):
    def scripted(ids, scores):
        return scores.index_fill(1, ids.new_tensor([ids.shape[1]]), 1e4)

    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    outputs = model.generate(
        PROMPT.to(model.device), max_new_tokens=tokens, logits_processor=[scripted], **options
    )
    return torch.cat(outputs.logits)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_every_share_decodes_in_steps_as_the_whole_model(
    saved, device, monkeypatch, family, caplog
):
    steps, call = [], step.Step.__call__
    monkeypatch.setattr(step.Step, "__call__", lambda *both: (call(*both), steps.append(1))[0])
    whole = loaded(saved(family), device, quantize="int4")
    expected = written(whole), logits(whole)
    for share, caches, layers in ((1, True, 2), (0.5, True, 2), (0.5, False, 1), ("auto", True, 0)):
        steps.clear()
        with caplog.at_level(logging.INFO, "turnout"):
            options = {"offload_experts": share, "expert_cache": caches}
            model = loaded(saved(family), device, quantize="int4", **options)
        assert f"{layers} of 2 layers have their experts in system memory" in caplog.text
        modules = offloaded_in(model)
        assert len(modules) == layers
        assert_close(written(model), expected[0])
        assert len(steps) == 4
        for rows in (1000, 1) if modules else ():
            modules[0].schedule.streaming_rows = rows
            assert_close(logits(model), expected[1])


@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text", "switch_transformers"])
def test_other_families_with_default_options(saved, device, family):
    options = {"quantize": "int8", "compute": "auto", "dtype": "bfloat16"}
    model = loaded(saved(family), device, offload_experts=0.75, **options)
    assert_close(logits(model), logits(loaded(saved(family), device, **options)), 0.06)


def test_experts_that_run_in_stages(saved, tmp_path, device):
    config, tensors, _ = folders.quantized(saved(), *formats.compressed_act_order())
    folder = folders.write(tmp_path, config, tensors)
    model = loaded(folder, device, offload_experts=0.5)
    assert [type(each.mlp.experts.parts[0]).__name__ for each in model.model.layers] == [
        "StagedExperts",
        "HostStagedExperts",
    ]
    assert_close(logits(model.to(device)), logits(loaded(folder, device)))


@pytest.mark.parametrize("lacks_formats", [False, True])
def test_a_gguf_file(tmp_path, device, monkeypatch, lacks_formats):
    for module in (layer, load, offloading) if lacks_formats else ():
        monkeypatch.setattr(module, "runs_on", lambda *_: False)
    file = tmp_path / "model.gguf"
    reference = gguf_files.save(file, "qwen3moe", lambda _: "Q4_0")
    assert_close(logits(loaded(file, device, offload_experts=0.5)), logits(reference))


def test_its_state_is_that_of_any_other_model(saved, tmp_path, device):
    model = loaded(saved(), device, quantize="int4", offload_experts=0.5)
    plain = on_host(loaded)(saved(), "cpu", quantize="int4")
    assert on_host(model.state_dict)().keys() == on_host(plain.state_dict)().keys()
    on_host(model.save_pretrained)(tmp_path)
    assert_close(logits(loaded(tmp_path, device)), logits(model))


def test_a_refused_move_changes_nothing_and_del_frees_the_experts(saved, device):
    model = loaded(saved(), device, offload_experts=0.5)
    with pytest.raises(ValueError, match="load it again with that device and dtype"):
        model.float()
    assert {each.dtype for each in model.to(device).model.embed_tokens.parameters()} == {torch.half}
    written(model, 3)
    held = weakref.ref(offloaded_in(model)[0]._buffers["_up"])
    del model
    gc.collect()
    assert held() is None


def test_a_step_takes_the_routers_own_kernel(saved, device):
    model = loaded(saved(), device, offload_experts=1)
    with _native.kernel_report() as kernels:
        written(model, tokens=2)
    assert sum(kernel["kernel"] == "router" for kernel in kernels) == len(offloaded_in(model))


def test_generate_works_after_a_failure_in_a_step(saved, device, monkeypatch):
    model = loaded(saved(), device, offload_experts=1, expert_cache=False)
    written(model)  # The first step ever is watched, and on the CPU then takes other GEMMs.
    expected, (first, _) = written(model), offloaded_in(model)
    numbers, start = first.schedule._worker._numbers, fusing._Generation._start

    def start_with_a_wrong_layer(*arguments):
        patch.setitem(numbers, first.layer, 7)
        return start(*arguments)

    streamer = mock.Mock()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="for layer 7"):
        patch.setattr(fusing._Generation, "_start", start_with_a_wrong_layer)
        options = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": True}
        model.generate(PROMPT.to(model.device), streamer=streamer, **options)
    assert streamer.put.call_count == 2  # The prompt and its token, but none of the failed step.
    assert written(model).equal(expected)


def test_a_model_that_cannot_fit_is_not_loaded(saved, device, monkeypatch):
    monkeypatch.setattr(placement, "free_host_bytes", lambda: 10**6)
    monkeypatch.setattr(load.Loader, "load_others", None)
    with pytest.raises(torch.OutOfMemoryError, match="system memory has room for"):
        loaded(saved(), device, offload_experts=1.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload_experts": 1.5}, "from 0 to 1"),
        ({"offload_experts": float("nan")}, "from 0 to 1"),
        ({"offload_experts": True}, "from 0 to 1"),
        ({"offload_experts": "all"}, "from 0 to 1"),
        ({"offload_experts": "auto"}, 'it is for device="cuda"'),
        ({"offload_experts": 1, "compile": True}, "excludes compile"),
        ({"expert_cache": False}, "only offload_experts has a cache"),
    ],
)
def test_wrong_options(saved, options, message):
    with pytest.raises(ValueError, match=message):
        turnout.from_pretrained(saved(), device="cpu", **options)


def test_the_command_refuses_a_wrong_share(saved, command):
    status, _, err = command("generate", saved(), "hi", "--device", "cpu", "--offload-experts", "2")
    assert status == 2 and "from 0 to 1" in err


@pytest.mark.gpu
def test_the_command_reports_the_division(saved, command):
    status, _, err = command("generate", saved(), "hi", "--max-tokens", 6, "--offload-experts", 0.5)
    assert status == 0 and "a cache of 50%" in err
