"""An unpatched llama.cpp with the plugin, against the transformers model that its file holds."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import gguf
import pytest
import torch
from support.blocks import TYPES, random_blocks, values_by_gguf

sys.path.insert(0, str(Path(__file__).parents[1] / "checkpoint"))

from kit import gguf_files
from kit.models import distances

PROGRAMS = Path(__file__).parents[2] / "build/ggml-tests"
PLUGIN = PROGRAMS / "libggml-turnout.so"
TOKENS = torch.randint(1, 255, (24,), generator=torch.Generator().manual_seed(0))
FUSED = "Turnout: the experts run fused"

pytestmark = pytest.mark.skipif(
    not (PLUGIN.exists() and (PROGRAMS / "run_model").exists()),
    reason="llama.cpp and the plugin are not built; run make test-ggml",
)


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


# With every expert in use, no rounding can send a token to another one.
ALL_EXPERTS = {"num_experts_per_tok": 4}
save = partial(gguf_files.save, changes=ALL_EXPERTS)


def run(file, *options, plugin=PLUGIN, **environment):
    """The logits and the log."""
    environment |= {"GGML_BACKEND_PATH": str(plugin)} if plugin else {}
    command = [PROGRAMS / "run_model", file, *options, *map(str, TOKENS.tolist())]
    result = subprocess.run(command, capture_output=True, env=os.environ | environment, timeout=120)
    log = result.stderr.decode(errors="replace")
    assert result.returncode == 0, log
    return torch.frombuffer(bytearray(result.stdout), dtype=torch.float32).view(
        len(TOKENS), -1
    ), log


def assert_as_close_as_stock(found, file, model, *options):
    """Both round activations to 8 bits."""
    expected = model(TOKENS[None]).logits[0]
    ours, theirs = (
        distances(each, expected) for each in (found, run(file, *options, plugin=None)[0])
    )
    assert ours.mean() < 1.25 * theirs.mean() and ours.max() < 0.1


@pytest.mark.parametrize("architecture", gguf_files.ARCHITECTURES)
def test_each_family_runs_fused(file, architecture):
    model = save(file, architecture)
    found, log = run(file)
    assert FUSED in log and "Turnout model buffer" in log
    assert_as_close_as_stock(found, file, model)


def test_gate_and_up_in_one_tensor_run_fused_and_node_by_node(file):
    model = save(file, "qwen35moe", fused=True)
    for options in ((), ("--watch",)):
        found, log = run(file, *options)
        assert (FUSED in log) == (not options)
        assert_as_close_as_stock(found, file, model)


@pytest.mark.parametrize("architecture", ["qwen3moe", "gpt-oss"])
def test_a_graph_that_is_cut_runs_node_by_node(file, architecture):
    model = save(file, architecture)
    found, log = run(file, "--watch")
    assert FUSED not in log and "Turnout model buffer" in log
    assert_as_close_as_stock(found, file, model)


@pytest.mark.parametrize("first", range(0, len(TYPES), 6))
def test_every_type_and_any_mixture(file, first):
    model = gguf_files.model_for(
        "qwen3moe", hidden_size=256, moe_intermediate_size=256, **ALL_EXPERTS
    )
    tensors, types = gguf_files.tensors_of(model, "qwen3moe"), iter((TYPES * 2)[first:])
    for index, layer in enumerate(model.model.layers):
        targets = *layer.mlp.experts.gate_up_proj.chunk(2, 1), layer.mlp.experts.down_proj
        for role, target, type in zip(("gate", "up", "down"), targets, types, strict=False):
            blocks = random_blocks(type, target.shape)
            target.copy_(values_by_gguf(blocks, type))
            stored = blocks.numpy(), gguf.GGMLQuantizationType[type]
            tensors[f"blk.{index}.ffn_{role}_exps.weight"] = stored
    found, log = run(
        gguf_files.write(file, "qwen3moe", gguf_files.metadata_of(model.config), tensors)
    )
    assert FUSED in log
    assert_as_close_as_stock(found, file, model)


def test_experts_that_the_plugin_lacks_in_part_still_run(file):
    model = save(file, type_of=lambda n: "F16" if "up_exps" in n else gguf_files.usual_type(n))
    found, log = run(file)
    assert FUSED not in log and "Turnout model buffer" in log
    assert_as_close_as_stock(found, file, model)


def test_an_adapter_is_applied(file, tmp_path):
    model = save(file)
    layer, tensors = model.model.layers[0], {}
    for name, weight in (
        ("attn_v", layer.self_attn.v_proj.weight),
        ("ffn_down_exps", layer.mlp.experts.down_proj),
    ):
        *experts, outputs, inputs = weight.shape
        a, b = torch.randn(*experts, 4, inputs) / 4, torch.randn(*experts, outputs, 4) / 4
        weight += b @ a
        for part, values in (("a", a), ("b", b)):
            tensors[f"blk.0.{name}.weight.lora_{part}"] = (
                values.numpy(),
                gguf.GGMLQuantizationType.F32,
            )
    kind = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 4.0}
    options = "--lora", gguf_files.write(tmp_path / "lora.gguf", "qwen3moe", {}, tensors, kind)
    assert_as_close_as_stock(run(file, *options)[0], file, model, *options)


def test_beside_a_gpu_llama_cpp_keeps_its_own_buffers(file):
    save(file)
    found, log = run(file, "--mock-gpu")
    assert "Turnout: not used" in log and "Turnout model buffer" not in log
    assert found.equal(run(file, plugin=None)[0])


@pytest.mark.parametrize(("version", "commit"), [("0.12.0", "unknown"), (None, "0123abc")])
def test_another_ggml_is_refused_and_the_model_still_runs(file, version, commit):
    save(file)
    preload = {"LD_PRELOAD": str(PROGRAMS / "libother_ggml.so"), "CLAIMED_COMMIT": commit}
    log = run(file, **preload, CLAIMED_VERSION="0")[1]
    own = re.search(r"built for ggml (\S+)", log)[1]
    found, log = run(file, **preload, CLAIMED_VERSION=version or own)
    assert f"but this is ggml {version or own} (commit {commit}); build it again" in log
    assert found.equal(run(file, plugin=None)[0])
