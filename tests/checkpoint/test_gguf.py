"""Models from GGUF files equal the transformers models that were written into them."""

import copy
import io
import shutil

import gguf
import numpy
import pytest
import torch
from kit import gguf_files
from kit.gguf_files import ARCHITECTURES, metadata_of, model_for, save, tensors_of, write
from kit.models import assert_same_logits, distances, logits
from support.blocks import random_blocks, values_by_gguf

import turnout
from turnout import CheckpointError
from turnout._checkpoint.text import load_tokenizer
from turnout._layers.moe import formats_in

TYPES = gguf.GGMLQuantizationType
PROMPT = torch.tensor([[5, 9, 200, 31]])


def exactly(path, **options):
    return turnout.from_pretrained(path, compute=None, dtype=torch.float32, **options)


def with_gate_like_up(name):
    return gguf_files.usual_type(name.replace("gate_exps", "up_exps"))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def edited(file):
    """Writes a Qwen3 with other metadata or tensors. None removes one."""

    def run(keys=None, tensors=None, more=None, architecture="qwen3moe"):
        model = model_for("qwen3moe")
        changed = (
            metadata_of(model.config) | (keys or {}),
            tensors_of(model, "qwen3moe") | (tensors or {}),
        )
        kept = (
            {key: value for key, value in each.items() if value is not None} for each in changed
        )
        return write(file, architecture, *kept, more)

    return run


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_gives_the_model_that_was_written(file, architecture):
    reference = save(file, architecture)
    model = exactly(file)
    assert type(model).__name__ == type(reference).__name__
    assert_same_logits(model, reference)
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    assert model.generate(PROMPT, **options).equal(reference.generate(PROMPT, **options))
    assert model.generation_config.eos_token_id == [7]
    assert distances(logits(turnout.from_pretrained(file)), logits(reference)).median() < 0.08


@pytest.mark.parametrize("architecture", ["qwen35moe", "granitemoe"])
@pytest.mark.parametrize("type", ["F32", "BF16"])
def test_a_file_of_floats_keeps_their_type(file, architecture, type):
    reference = save(file, architecture, lambda name: type)
    assert turnout.from_pretrained(file).dtype == (
        torch.float32 if type == "F32" else torch.bfloat16
    )
    assert_same_logits(exactly(file), reference)


@pytest.mark.parametrize("architecture", ["qwen3moe", "granitemoe"])
def test_the_model_stays_packed_and_its_experts_fused(file, architecture):
    save(file, architecture)
    model = turnout.from_pretrained(file)
    held = {t.data_ptr(): t.nbytes for t in (*model.parameters(), *model.buffers())}
    assert sum(held.values()) < 1.01 * sum(t.n_bytes for t in gguf.GGUFReader(file).tensors)
    experts = [module for module in model.modules() if isinstance(module, turnout.Experts)]
    assert [module.compute for module in experts] == ["int8_group"] * 2


def test_gate_and_up_in_one_tensor(file):
    reference = save(file, fused=True)
    assert_same_logits(exactly(file), reference)


def test_blocks_of_256(file):
    model = model_for("qwen3moe", hidden_size=256, moe_intermediate_size=256)
    tensors, experts = tensors_of(model, "qwen3moe"), model.model.layers[1].mlp.experts
    targets = (
        *experts.gate_up_proj.chunk(2, 1),
        experts.down_proj,
        model.model.embed_tokens.weight,
    )
    names = (*(f"blk.1.ffn_{role}_exps" for role in ("gate", "up", "down")), "token_embd")
    for name, type, target in zip(names, ("IQ4_XS", "Q4_K", "Q6_K", "Q3_K"), targets, strict=True):
        blocks = random_blocks(type, target.shape)
        target.copy_(values_by_gguf(blocks, type))
        tensors[f"{name}.weight"] = blocks.numpy(), TYPES[type]
    assert_same_logits(exactly(write(file, "qwen3moe", metadata_of(model.config), tensors)), model)


def test_nvfp4_with_a_scale_for_each_expert(file):
    model = model_for("qwen3moe")
    tensors, down = tensors_of(model, "qwen3moe"), model.model.layers[0].mlp.experts.down_proj
    blocks, scales = random_blocks("NVFP4", down.shape), torch.tensor([0.5, 1.3, 2, 3])
    blocks[0, 0, 0] = 0x7F
    down.copy_(values_by_gguf(blocks, "NVFP4") * scales[:, None, None])
    tensors["blk.0.ffn_down_exps.weight"] = blocks.numpy(), TYPES.NVFP4
    for name in ("scale", "input_scale"):
        tensors[f"blk.0.ffn_down_exps.{name}"] = scales.numpy(), TYPES.F32
    assert_same_logits(exactly(write(file, "qwen3moe", metadata_of(model.config), tensors)), model)


def test_a_split_file_opens_by_any_part_and_needs_them_all(file, tmp_path):
    reference = save(file, split_max_tensors=10)
    first, second, last = sorted(tmp_path.iterdir())
    assert_same_logits(exactly(second), reference)
    assert_same_logits(exactly(tmp_path, gguf_file=first.name), reference)
    with pytest.raises(CheckpointError, match=r"3 parts and 27 tensors, but there are 1 and 10"):
        exactly(shutil.copy(first, file))
    last.unlink()
    with pytest.raises(CheckpointError, match=f"{last.name} cannot be read"):
        exactly(first)


def test_a_file_that_was_merged_from_parts_loads(edited):
    merged = edited(more={"split.no": 0, "split.count": 0, "split.tensors.count": 27})
    assert logits(exactly(merged)).isfinite().all()


def test_a_long_vocabulary_is_skipped_and_a_tokenizer_is_built(edited):
    tokens = [*gguf_files.vocabulary()["tokenizer.ggml.tokens"], *(f"<é{i}>" for i in range(2000))]
    more = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [1] * len(tokens)}
    file = edited(more=more | {"tokenizer.ggml.eot_token_id": 9})
    assert turnout.from_pretrained(file).generation_config.eos_token_id == [7, 9]
    tokenizer = load_tokenizer(file)
    assert tokenizer('!"#').input_ids == [255, 2] and tokenizer.eos_token_id == 7


def test_an_unknown_rule_for_splitting_words_is_refused(edited):
    assert load_tokenizer(edited(more={"tokenizer.ggml.pre": "refact"}))("#").input_ids == [2]
    with pytest.raises(CheckpointError, match=r"tokenizer\.ggml\.pre is 'novel'"):
        load_tokenizer(edited(more={"tokenizer.ggml.pre": "novel"}))


def test_generate_and_verify_take_a_file(file, tmp_path, saved, command):
    save(file)
    status, out, messages = command("generate", file, "Hi", "--max-tokens", 3)
    assert status == 0 and out.strip() and "q4_0 and q5_0 weights" in messages
    status, out, _ = command("verify", tmp_path, "--gguf-file", file.name)
    assert status == 0 and "is sound: 27 tensors, GGUF" in out


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen35moe"])
def test_verify_compares_a_file_with_its_original(file, tmp_path, command, architecture):
    model_for(architecture).save_pretrained(tmp_path / "original")
    save(file, architecture, lambda name: "Q8_0" if "conv" not in name else "F32")
    status, out, _ = command("verify", file, "--against", tmp_path / "original", "--tokens", 32)
    errors = [float(line.split("%")[0]) for line in out.splitlines() if "%  model." in line]
    assert status == 0 and len(errors) > 8 and max(errors) < 1


def test_copies_are_right_and_other_formats_are_not_written(file, tmp_path):
    save(file)
    model, pickled = turnout.from_pretrained(file), io.BytesIO()
    torch.save(model, pickled)
    pickled.seek(0)
    for other in (copy.deepcopy(model), torch.load(pickled, weights_only=False)):
        assert logits(other).equal(logits(model))
    with pytest.raises(RuntimeError, match="cannot write GGUF's formats"):
        model.save_pretrained(tmp_path / "saved")
    with pytest.raises(RuntimeError, match="cannot write GGUF's formats"):
        model.load_state_dict(model_for("qwen3moe").state_dict())
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("architecture", ["qwen3moe", "granitemoe", "qwen35moe"])
def test_a_file_can_be_quantized_again_and_then_saved(file, tmp_path, architecture):
    reference = save(file, architecture)
    model = turnout.from_pretrained(file, quantize="int8", quantize_dense="int8")
    assert set(formats_in(model)) == {"int8"}
    assert distances(logits(model), logits(reference)).median() < 0.1
    model.save_pretrained(tmp_path / "saved")
    again = turnout.from_pretrained(tmp_path / "saved")
    assert distances(logits(again), logits(model)).median() < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("type_of", [gguf_files.usual_type, with_gate_like_up])
def test_a_gpu_runs_the_blocks_as_they_are(file, architecture, type_of):
    reference = save(file, architecture, type_of)
    model = turnout.from_pretrained(file, device="auto")
    assert model.device.type == "cuda" and {"q8_0", "gguf_mxfp4"} <= set(formats_in(model))
    assert distances(logits(model), logits(reference)).median() < 0.04
    assert model.generate(PROMPT.cuda(), min_new_tokens=6, max_new_tokens=6).shape[1] == 10


@pytest.mark.gpu
def test_a_type_that_no_gpu_runs_is_named_or_takes_the_cpu(edited):
    blocks = random_blocks("IQ4_NL", (256, 128)).numpy(), TYPES.IQ4_NL
    file = edited(tensors={"output.weight": blocks})
    with pytest.raises(CheckpointError, match=r"output\.weight has type IQ4_NL, but cuda"):
        turnout.from_pretrained(file, device="cuda")
    assert turnout.from_pretrained(file, device="auto").device.type == "cpu"


def test_every_truncation_is_named(file):
    save(file)
    whole, start = file.read_bytes(), int(gguf.GGUFReader(file).data_offset)
    for size in (0, 3, 20, *range(30, start - 32, 397)):
        file.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match="is truncated"):
            exactly(file)
    file.write_bytes(whole[:-40])
    with pytest.raises(
        CheckpointError, match=r"truncated .*: output\.weight, of type Q8_0, ends at"
    ):
        exactly(file)


NAN_SCALE = numpy.full((256, 136), 0xFF, numpy.uint8), TYPES.Q8_0
FLOATS = numpy.ones(128, numpy.float32), TYPES.F32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {
                "tensors": {
                    "blk.1.ffn_up_exps.weight": (numpy.zeros((4, 2, 74), "u1"), TYPES.IQ2_XS)
                }
            },
            r"blk\.1\.ffn_up_exps\.weight has type IQ2_XS, which Turnout does not read",
        ),
        ({"tensors": {"output.weight": NAN_SCALE}}, r"output\.weight of type Q8_0 .* not finite"),
        ({"tensors": {"blk.1.attn_k.weight": None}}, r"blk\.1\.attn_k\.weight is missing"),
        ({"tensors": {"rope_freqs.weight": FLOATS}}, r"rope_freqs\.weight has no place"),
        ({"tensors": {"blk.0.attn_output.bias": FLOATS}}, r"attn_output\.bias has no place"),
        ({"keys": {"expert_count": 8}}, r"has shape \[4, 128\], but the config implies \[8, 128\]"),
        ({"keys": {"block_count": 1}}, r"blk\.1\..* has no place"),
        ({"keys": {"block_count": 10**9}}, "num_hidden_layers is 1000000000"),
        ({"keys": {"embedding_length": None}}, r"qwen3moe\.embedding_length is missing"),
        ({"keys": {"attention.head_count": [4, 2]}}, r"head_count is \[4, 2\]"),
        ({"keys": {"attn_logit_softcapping": 30.0}}, "softcapping is a setting that Turnout does"),
        ({"keys": {"expert_gating_func": 2}}, "expert_gating_func is 2"),
        ({"keys": {"rope.scaling.type": "longrope"}}, "'longrope'; Turnout reads linear and yarn"),
        ({"keys": {"expert_count": None}}, "'qwen3moe' without experts"),
        ({"architecture": "deepseek2"}, "architecture 'deepseek2', which Turnout does not load"),
    ],
)
def test_what_is_wrong_or_unknown_is_named(edited, change, message):
    with pytest.raises(CheckpointError, match=message):
        exactly(edited(**change))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "not in GGUF"),
        (b"GGUF\0\0\0\3" + bytes(16), "is big-endian"),
    ],
)
def test_another_kind_of_file_is_named(file, content, message):
    file.write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        exactly(file)
