"""`from_pretrained` on several ranks."""

import json
import os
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
        ("damaged", {"model.layers.1.mlp.experts.3.up_proj.weight": torch.zeros(2, 2)}),
        ("surplus", {"model.layers.1.mlp.experts.4.up_proj.weight": torch.zeros(2, 2)}),
    ):
        config, tensors = folders.read(root / "qwen3_moe")
        folders.write(root / name, config, tensors | changes)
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
    assert read == {2 * rank, 2 * rank + 1}

    # The first rank finishes early, and must go on serving the other.
    options = {"max_new_tokens": 2 + 4 * rank, "do_sample": False}
    expected = turnout.from_pretrained(root / "qwen3_moe").generate(ids, **options)
    assert share.generate(ids, **options).tolist() == expected.tolist()

    whole, share = (
        turnout.from_pretrained(root / "mixed", None, None, dtype="float32", expert_parallel=each)
        for each in (False, True)
    )
    models.assert_same_logits(share, whole)

    with pytest.raises(turnout.CheckpointError if rank else RuntimeError, match=r"3\.up_proj"):
        turnout.from_pretrained(root / "damaged", expert_parallel=True)
    with pytest.raises(turnout.CheckpointError, match=r"4\.up_proj.weight has no place"):
        turnout.from_pretrained(root / "surplus", expert_parallel=True)


def test_each_rank_loads_its_share_and_gets_the_same_logits(ranks, root):
    ranks.run(2, loads_its_share, root)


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
