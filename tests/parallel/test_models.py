"""`from_pretrained` on several ranks."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.checks import assert_same_bits
from support.ranks import DEADLINE

import turnout

pytest.importorskip("transformers", reason="loading models needs transformers")
from kit import folders, formats, models

from turnout._checkpoint.files import Tensors

EXAMPLE = Path(__file__).parents[2] / "examples/sharded_text.py"
FAMILIES = ("qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text")
CHANGED = {
    "other-expert": "model.layers.1.mlp.experts.1.down_proj.weight",
    "other-dense": "model.layers.1.self_attn.o_proj.weight",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for family in FAMILIES:
        models.tiny_model(family).bfloat16().save_pretrained(root / family)
    models.tiny_tokenizer().save_pretrained(root / "qwen3_moe")
    quantization, encode = formats.gptq(desc_act=True)

    def all_but_one(stem, weight):
        return None if ".experts.3." in stem else encode(stem, weight)

    folders.write(
        root / "mixed", *folders.quantized(root / "qwen3_moe", quantization, all_but_one)[:2]
    )
    for name, changes in (
        ("damaged", {"model.layers.1.mlp.experts.2.up_proj.weight": torch.zeros(2, 2)}),
        ("surplus", {"model.layers.1.mlp.experts.4.up_proj.weight": torch.zeros(2, 2)}),
    ):
        config, tensors = folders.read(root / "qwen3_moe")
        folders.write(root / name, config, tensors | changes)
    config, tensors = folders.read(root / "qwen3_moe")
    folders.write(root / "resharded", config, tensors, shards=3)
    folders.write(root / "other-config", config | {"rms_norm_eps": 0.01}, tensors)
    for name, key in CHANGED.items():
        changed = tensors[key].clone()
        changed.view(-1)[77] += 1
        folders.write(root / name, config, tensors | {key: changed})
    shutil.copytree(root / "qwen3_moe", root / "copy")
    return root


@torch.no_grad()
def loads_its_share(rank, size, root):
    ids = torch.randint(1, 256, (size, 1, 9))[rank, :, rank:]
    for family in FAMILIES:
        for format in (None, "int4"):
            whole = turnout.from_pretrained(root / family, format)
            share = turnout.from_pretrained(root / family, format, expert_parallel=True)
            assert_same_bits(share(ids).logits, whole(ids).logits, f"for {family}, {format}")

    with mock.patch.object(Tensors, "read", autospec=True, side_effect=Tensors.read) as spy:
        share = turnout.from_pretrained(root / "qwen3_moe", expert_parallel=True)
    names = [call.args[1] for call in spy.call_args_list]
    read = {int(name.split(".")[5]) for name in names if ".experts." in name}
    assert read == {0, 2 * rank, 2 * rank + 1}  # The first is packed by all, to compare options.

    # The first rank finishes early, and must go on serving the other.
    options = {"max_new_tokens": 2 + 4 * rank, "do_sample": False}
    expected = turnout.from_pretrained(root / "qwen3_moe").generate(ids, **options)
    assert share.generate(ids, **options).tolist() == expected.tolist()

    whole, share = (
        turnout.from_pretrained(root / "mixed", None, None, dtype="float32", expert_parallel=each)
        for each in (False, True)
    )
    models.assert_same_logits(share, whole)

    with pytest.raises(turnout.CheckpointError if rank else RuntimeError, match=r"2\.up_proj"):
        turnout.from_pretrained(root / "damaged", expert_parallel=True)
    with pytest.raises(turnout.CheckpointError, match=r"4\.up_proj.weight has no place"):
        turnout.from_pretrained(root / "surplus", expert_parallel=True)


def test_each_rank_loads_its_share_and_gets_the_same_logits(ranks, root):
    ranks.run(2, loads_its_share, root)


@torch.no_grad()
def shares_only_one_model(rank, size, root):
    def load(name, *arguments, **options):
        """Rank 1 alone gets the folder and the options."""
        if rank != 1:
            name, arguments, options = "qwen3_moe", (), {}
        return turnout.from_pretrained(root / name, *arguments, expert_parallel=True, **options)

    for name, key in CHANGED.items():
        with pytest.raises(ValueError, match=f"{key} differs between rank 1 and rank 0"):
            load(name)
    for message, name, arguments, options in (
        ("rms_norm_eps differs", "other-config", (), {}),
        ("num_experts_per_tok differs", "qwen3_moe", (), {"num_experts_per_tok": 1}),
        ("dtype differs", "qwen3_moe", (), {"dtype": "float32"}),
        ("quantize or compute differs", "qwen3_moe", ("int8",), {}),
    ):
        with pytest.raises(ValueError, match=message):
            load(name, *arguments, **options)
    with pytest.raises(ValueError, match="quantize or compute differs"):
        compute = "int8" if rank else None
        turnout.from_pretrained(root / "qwen3_moe", "int4", compute, expert_parallel=True)

    expected = models.logits(turnout.from_pretrained(root / "qwen3_moe"))
    for name in ("copy", "resharded"):
        assert_same_bits(models.logits(load(name)), expected)

    torchrun = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": str(size), "LOCAL_RANK": str(rank)}
    if rank == 0:  # Alone, so it would wait for ever in a collective.
        with mock.patch.dict(os.environ, torchrun):
            assert_same_bits(models.logits(turnout.from_pretrained(root / "qwen3_moe")), expected)


def test_ranks_share_only_when_asked_and_only_the_same_model(ranks, root):
    ranks.run(3, shares_only_one_model, root)


def refuses_other_shares(rank, size, root):
    for name in ("qwen3_moe", "mixed"):
        model = turnout.from_pretrained(root / name, expert_parallel=True)
        states, expected = [None] * size, models.logits(model)
        torch.distributed.all_gather_object(states, model.state_dict())
        with pytest.raises(RuntimeError, match="expert_range differs"):
            model.load_state_dict(states[1 - rank])
        model.load_state_dict(states[rank])
        assert_same_bits(models.logits(model), expected)
        with pytest.raises(RuntimeError, match="no derivative across ranks"):
            models.logits(model.requires_grad_()).sum().backward()


def test_a_rank_takes_only_its_own_state_and_has_no_gradient(ranks, root):
    ranks.run(2, refuses_other_shares, root)


def test_torchrun_generates_the_text_of_one_process(root):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder, prompts = root / "qwen3_moe", ["A turnout is", "Trains"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    command += [EXAMPLE, folder, *prompts, "--device=cpu", "--quantize=int4", "--tokens=8"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, timeout=DEADLINE)
    assert result.returncode == 0, result.stderr.decode()
    reports = sorted(map(json.loads, result.stdout.splitlines()), key=lambda each: each["rank"])

    model, tokenizer = turnout.from_pretrained(folder, "int4"), models.tiny_tokenizer()
    held = sum(each.nbytes for each in model.modules() if isinstance(each, turnout.Experts))
    for prompt, report in zip(prompts, reports, strict=True):
        ids = torch.tensor([tokenizer(prompt).input_ids])
        output = model.generate(ids, max_new_tokens=8, do_sample=False)
        assert report["text"] == tokenizer.decode(output[0], skip_special_tokens=True)
        assert report["expert_bytes"] == held // 2
