"""A fused model's `generate` against the plain one's, which has transformers' own modules.

The "fixed" path is the GPU's, with its buffers of fixed shapes, on the CPU and without the capture.
"""

import copy
import gc
import io
import logging
import threading
import weakref

import pytest
import torch
import transformers
from kit.models import COMMON, FAMILIES, distances, logits, tiny_model

import turnout
from turnout import _native
from turnout._generation import blocks, capture, fusing, joining, step, step_attention, step_model
from turnout._generation.modules import Mixin

PATHS = ["cpu", "fixed", pytest.param("cuda", marks=pytest.mark.gpu)]
WINDOWS = {
    "mixtral": {"sliding_window": 6},
    "gpt_oss": {"sliding_window": 6},
    "llama4_text": {"attention_chunk_size": 6, "no_rope_layers": [1, 0], "floor_scale": 4},
}
# Their attention has steps of its own.
OWN_ATTENTION = {"qwen3_next", "deepseek_v3", "llama4_text"}


@pytest.fixture
def path(request, monkeypatch):
    """Gives the device. `steps` on it counts the steps that did not take the eager path."""
    name = getattr(request, "param", "cpu")
    if name == "fixed":
        monkeypatch.setattr(fusing, "is_captured", lambda _: True)
        monkeypatch.setattr(capture, "Graph", lambda function, _: function)
    monkeypatch.setattr(step, "LEAST_GROWTH", 4)
    monkeypatch.setattr(step, "_ALIGNMENT", 8)

    class Path:
        device, steps = "cuda" if name == "cuda" else "cpu", 0

    def counted(self, inputs, call=step.Step.__call__):
        outputs = call(self, inputs)
        Path.steps += 1
        return outputs

    monkeypatch.setattr(step.Step, "__call__", counted)
    return Path


def load(folder, path, **options):
    """The fused model and the plain one. On a GPU float16 rounds the least."""
    options = {"device": path.device, "compute": None} | options
    options.setdefault("dtype", "float16" if path.device == "cuda" else None)
    plain = {name: value for name, value in options.items() if name != "compile"}
    return turnout.from_pretrained(folder, **options), turnout.from_pretrained(
        folder, fuse=False, **plain
    )


def prompts(model, batch=3, length=5, padded=True):
    ids = torch.randint(1, 256, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = (torch.arange(length) >= torch.arange(batch)[:, None] * padded).long()
    return {"input_ids": (ids * mask).to(model.device), "attention_mask": mask.to(model.device)}


def scripted(ids, scores):
    """Tokens that do not depend on the logits, and beams that change places at every step."""
    random = torch.Generator().manual_seed(ids.shape[1])
    return (10 * torch.rand(scores.shape, generator=random)).to(scores.device)


def write(model, inputs, tokens=8, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, max_new_tokens=tokens, logits_processor=[scripted], **options)


def assert_alike(found, expected, dtype=torch.float32):
    assert found.sequences.equal(expected.sequences)
    errors = distances(torch.stack(found.logits), torch.stack(expected.logits))
    if dtype == torch.float32:
        assert errors.max() < 1e-4
    else:  # Rounding may send a token to another expert.
        assert errors.quantile(0.75) < 8 * torch.finfo(dtype).eps


def assert_same_writing(model, plain, path, inputs, tokens=8, **options):
    before, found = path.steps, write(model, inputs, tokens, **options)
    assert path.steps - before == tokens - 1
    assert_alike(found, write(plain, inputs, tokens, **options), model.dtype)
    return found


@pytest.mark.parametrize("path", PATHS, indirect=True)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_decodes_as_the_plain_model(saved, path, family):
    model, plain = load(saved(family), path, **WINDOWS.get(family, {}))
    kinds = [each.mixin for each in model.modules() if isinstance(each, Mixin)]
    assert kinds.count(blocks.FusedBlock) == (1 if family in ("deepseek_v3", "glm4_moe") else 2)
    attentions = [each for each in model.modules() if hasattr(each, "o_proj")]
    matched = {bool(step_attention.for_decoding(each, None)) for each in attentions}
    assert matched == {family not in OWN_ATTENTION}
    assert_same_writing(model, plain, path, prompts(model), 14)  # The buffers grow twice.
    assert_same_writing(model, plain, path, prompts(model, 1, 9, padded=False), 4)
    assert_same_writing(model, plain, path, prompts(model, 2), 5, num_beams=2)


@pytest.mark.parametrize("path", PATHS, indirect=True)
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next"])
def test_a_cache_that_comes_back_is_an_ordinary_one(saved, path, family):
    dtype = "float16" if path.device == "cuda" else "bfloat16"
    models, seconds = load(saved(family), path, dtype=dtype, **WINDOWS.get(family, {})), []
    for model in models:
        first = write(model, prompts(model, 2, padded=False), 4)
        (cache,) = [each for each in first.values() if isinstance(each, transformers.Cache)]
        assert type(cache) is transformers.DynamicCache
        assert cache.layers[1].keys.dtype == model.dtype and cache.get_seq_length(1) == 8
        write(model, prompts(model, 2, 7), 3)  # Another call leaves it alone.
        longer = torch.cat((first.sequences, first.sequences[:, :2]), 1)
        inputs = {"input_ids": longer, "attention_mask": torch.ones_like(longer)}
        seconds.append(write(model, inputs, 4, past_key_values=cache))
    assert path.steps == 8
    assert_alike(*seconds, model.dtype)


@pytest.mark.parametrize("path", PATHS, indirect=True)
@pytest.mark.parametrize("dense", [None, "int4", "int8"])
def test_new_weights_and_settings_are_followed(saved, path, dense, monkeypatch):
    monkeypatch.setattr(blocks, "_LARGEST_COPY", 100)
    options = {"quantize": "int4", "quantize_dense": dense, "num_experts_per_tok": 1}
    model, plain = load(saved("qwen2_moe"), path, **options)
    assert_same_writing(model, plain, path, prompts(model), 4)
    for each in (model, plain):
        state = {k: t.flip(-2) if t.dim() > 1 else t for k, t in each.state_dict().items()}
        each.load_state_dict(state)
        layer = each.model.layers[1]
        layer.mlp.gate.weight.data.neg_()
        layer.mlp.gate.top_k, layer.self_attn.scaling = 3, 0.5
    assert_same_writing(model, plain, path, prompts(model), 4)
    assert distances(logits(model), logits(plain)).median() < 8 * torch.finfo(torch.half).eps


@pytest.mark.parametrize("dense", [None, "int4", "int8"])
def test_q_k_and_v_are_one_gemm_on_the_same_memory(saved, path, dense):
    model, plain = load(saved(), path, quantize_dense=dense)
    layers = [getattr(model.model.layers[0].self_attn, f"{name}_proj") for name in "qkv"]
    held = [each._weight if dense else each.weight for each in layers]
    assert [t.data_ptr() + t.nbytes for t in held[:2]] == [t.data_ptr() for t in held[1:]]
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in held)
    address, x = held[0].data_ptr(), torch.randn(3, 128)
    gc.collect()
    expected = torch.cat([each(x) for each in layers], 1)
    assert distances(joining.joined(layers)(x), expected).max() < 1e-6
    assert held[0].data_ptr() == address
    expected = plain.state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_a_block_is_one_call_and_still_gives_router_logits(saved, path, monkeypatch):
    model, plain = load(saved("qwen2_moe"), path)
    ids = prompts(model, padded=False)["input_ids"]
    found, expected = (
        each(ids, output_router_logits=True).router_logits for each in (model, plain)
    )
    assert len(found) == 2 and distances(found[1], expected[1]).max() < 1e-5
    expected = logits(plain)
    monkeypatch.setattr(type(model.model.layers[1].mlp.gate), "forward", None)
    assert distances(logits(model), expected).max() < 1e-4


@pytest.mark.parametrize("dense", [None, "int8"])
def test_only_a_small_shared_expert_is_copied_into_the_layer(saved, dense, monkeypatch):
    block = turnout.from_pretrained(saved("qwen2_moe"), quantize_dense=dense).model.layers[0].mlp
    assert blocks.for_decoding(block, torch.float32, True).layer.shared is block.shared_expert
    monkeypatch.setattr(blocks, "_LARGEST_COPY", 1)
    layer = blocks.for_decoding(block, torch.float32, True).layer
    assert type(layer) is turnout.MoE and type(layer.shared) is turnout.Experts


def changed(module, name, change):
    """Gives the module a class whose method has its result changed."""
    stock = getattr(type(module), name)
    method = lambda self, x: change(stock(self, x))  # noqa: E731
    module.__class__ = type(type(module).__name__, (type(module),), {name: method})


def test_a_module_that_differs_stays_as_it_is(tmp_path, path):
    tiny_model("olmoe", clip_qkv=1.0).save_pretrained(tmp_path)
    model, plain = (turnout.from_pretrained(tmp_path, fuse=False) for _ in range(2))
    for each in (model, plain):
        layer = each.model.layers[0]
        changed(layer.mlp.gate, "forward", lambda r: (r[0], r[1] ** 1.01, r[2]))
        changed(each.model.layers[1].mlp, "forward", lambda y: y.clamp(max=0.5))
        changed(layer.input_layernorm, "forward", lambda y: y * 1.001)
    assert fusing.fuse(model) == "fused 8 norms"
    assert_same_writing(model, plain, path, prompts(model))


def test_attention_that_is_given_no_rotary_embedding(tmp_path, path):
    fields = COMMON | {"layer_types": ["attention"] * 2, "num_local_experts": 4}
    config = transformers.AutoConfig.for_model("granitemoehybrid", mamba_n_heads=4, **fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model, plain = load(tmp_path, path)
    assert_same_writing(model, plain, path, prompts(model), 3)


def test_copies_are_fused_and_a_deleted_model_is_freed(saved, path):
    model, plain = load(saved(), path, quantize="int4")
    write(model, prompts(model), 3)
    torch.save(model, file := io.BytesIO())
    assert b"turnout._model" not in file.getvalue()
    for each in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert isinstance(each, transformers.Qwen3MoeForCausalLM)
        assert_same_writing(each, plain, path, prompts(model), 3)
    weight = weakref.ref(model.model.layers[0].self_attn.q_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("path", PATHS[1:], indirect=True)
def test_the_eager_path_runs_and_the_log_says_why(saved, path, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, plain = load(saved(), path)
    inputs, calls = prompts(model), []

    def assert_eager(reason, model=model, plain=plain, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "turnout"):
            found = write(model, inputs, 4, **options)
        assert reason in caplog.text and not path.steps
        assert_alike(found, write(plain, inputs, 4, **options), model.dtype)

    with model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda *_: calls.append(1)):
        assert_eager("layers.1.self_attn.k_proj has a hook")
    assert len(calls) == 4
    assert_eager("output_hidden_states is set", output_hidden_states=True)
    assert_eager("has no cache", use_cache=False)
    assert_eager("StaticCache", cache_implementation="static", disable_compile=True)
    assert_eager("waits for the host", *load(saved(), path, rope_parameters=rope))
    assert_same_writing(model, plain, path, inputs, 4)


@pytest.mark.parametrize("path", PATHS, indirect=True)
def test_sampling_draws_the_same_numbers(saved, path):
    (model, plain), written = load(saved(), path), []
    for each in (plain, model, model):
        torch.manual_seed(1)
        options = {"do_sample": True, "top_k": 0, "logits_processor": [scripted]}
        with torch.inference_mode(not written[1:]):
            written.append(each.generate(**prompts(each), max_new_tokens=6, **options))
    assert path.steps == 10 and written[0].equal(written[1]) and written[0].equal(written[2])


@pytest.mark.parametrize("path", PATHS, indirect=True)
def test_other_ways_to_generate(saved, path):
    model, plain = load(saved(), path)
    inputs = prompts(model, 1, 7, padded=False)
    embedded = {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}
    assert_same_writing(model, plain, path, embedded, 4)
    for options in ({"guidance_scale": 2.0}, {"prefill_chunk_size": 3}):
        found, expected = (write(each, inputs, 4, **options) for each in (model, plain))
        assert_alike(found, expected, model.dtype)
    if path.device == "cpu":  # Exact ties need float32.
        expected = plain.generate(**inputs, max_new_tokens=8)
        for options in ({"prompt_lookup_num_tokens": 2}, {"assistant_model": copy.deepcopy(model)}):
            assert model.generate(**inputs, max_new_tokens=8, **options).equal(expected)


@pytest.mark.parametrize("path", PATHS[1:], indirect=True)
def test_threads_generate_side_by_side(saved, path):
    (model, plain), found = load(saved(), path), {}

    def run(batch):
        for _ in range(3):
            model.generate(**prompts(model, batch), do_sample=True, max_new_tokens=6)
        found[batch] = write(model, prompts(model, batch))

    threads = [threading.Thread(target=run, args=(batch,)) for batch in (1, 2, 3)]
    for act in ("start", "join"):
        for thread in threads:
            getattr(thread, act)()
    for batch in (1, 2, 3):
        assert_alike(found[batch], write(plain, prompts(model, batch)), model.dtype)


@pytest.mark.parametrize("path", PATHS[1:], indirect=True)
def test_one_compiled_layer_serves_all(saved, path, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._inductor.compile(graph, inputs) if path.device == "cuda" else graph

    compiled = torch.compile(step_model._run_layer, backend=backend, fullgraph=True)
    monkeypatch.setattr(step_model, "compiled_layer", lambda: compiled)
    monkeypatch.setattr(step, "_ALIGNMENT", 64)
    model, plain = load(saved(), path)
    model.compiles_layers = True
    for _ in range(2):
        assert_same_writing(model, plain, path, prompts(model), 5)
    assert len(graphs) == 1


def test_a_prompt_beyond_the_context_is_refused(saved, path):
    model, plain = load(saved(), path, max_position_embeddings=16)
    with pytest.raises(ValueError, match=r"prompt has 17 tokens, but the context .* holds 16"):
        write(model, prompts(model, 2, 17))
    assert_same_writing(model, plain, path, prompts(model, 2, 16), 2)
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    models = load(saved(), path, max_position_embeddings=16, rope_parameters=rope)
    assert_same_writing(*models, path, prompts(model, 2, 17), 2)


@pytest.mark.parametrize("path", PATHS[::2], indirect=True)
@pytest.mark.parametrize("failing_call", [2, 4])
def test_a_lack_of_memory_is_named_and_the_cache_is_kept(saved, path, failing_call, monkeypatch):
    model, plain = load(saved("gpt_oss"), path, sliding_window=6)
    first = write(model, prompts(model, 2, padded=False), 4)
    (cache,) = [each for each in first.values() if isinstance(each, transformers.Cache)]
    inputs = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences)}
    expected, calls = write(plain, inputs, 4), []

    def empty_like(x):
        calls.append(x)
        return x.new_empty(1 << 50) if len(calls) == failing_call else torch.empty_like(x)

    with monkeypatch.context() as patch:
        patch.setattr(_native, "empty_like", empty_like)
        with pytest.raises(torch.OutOfMemoryError, match=r"2 sequence.* not fit the memory of"):
            write(model, inputs, 8, past_key_values=cache)
    assert_alike(write(model, inputs, 4, past_key_values=cache), expected, model.dtype)


def test_a_cache_larger_than_the_machine_is_refused_at_once(saved, monkeypatch):
    model = turnout.from_pretrained(saved())
    monkeypatch.setattr("os.sysconf", lambda _: 100)
    with pytest.raises(torch.OutOfMemoryError, match=r"3 sequence\(s\) of 5 tokens do not fit"):
        write(model, prompts(model))


@pytest.mark.parametrize("path", PATHS[::2], indirect=True)
def test_pipeline_and_generate_batch(saved, path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved())
    (model, plain), texts, batches = load(saved(), path), [], []
    for each in (model, plain):
        writer = transformers.pipeline("text-generation", each, tokenizer=tokenizer)
        texts.append(writer("Hello", max_new_tokens=4, do_sample=False))
        written = each.generate_batch(
            [[5, 6, 7], [8, 9]],
            transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
            progress_bar=False,
        )
        batches.append(sorted(result.generated_tokens for result in written.values()))
    assert path.steps == 3 and texts[0] == texts[1]
    assert batches[0] == batches[1] and list(map(len, batches[0])) == [4, 4]
