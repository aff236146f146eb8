"""`fused_experts`, with vLLM's own argument types where it is installed."""

import inspect

import pytest
import torch
from support.checks import assert_rows_close, assert_same_bits
from support.layers import ACTIVATIONS, random_layer
from support.spread import experts_of
from support.weights import FLOAT, FP8_BLOCK, FP8_FP8, W8A8, Format, each_format

import turnout
from turnout._layers.activation import NAMED
from turnout.integrations.vllm import _function, fused_experts

SHAPE = (4, 128, 256)
INT4_ZEROS = Format("int4", group_size=64, zeros=True)


def gate_then_up(layer):
    gate, up = layer.parts["gate"], layer.parts["up"]
    if isinstance(up, torch.Tensor):
        return torch.cat((gate, up), 1)
    tensors = {name: torch.cat((t, getattr(up, name)), 1) for name, t in gate._tensors().items()}
    return turnout.QuantizedWeight(up.format, **tensors, group_size=up.group_size)


@each_format([FLOAT, INT4_ZEROS, Format("fp8_block")])
def test_weights_come_before_ids_and_void_ids_add_zero(format):
    layer = random_layer(format, shape=SHAPE)
    x, ids, weights = layer.inputs(9)
    ids, table = ids * 2 - 1, torch.tensor([-1, 3, 0, -1, 1, 2], dtype=torch.int32)
    w1, w2 = gate_then_up(layer), layer.parts["down"]
    y = fused_experts(x, w1, w2, weights, ids, "silu", False, 6, table)
    layer.check(y, x, ids, weights, table)
    with pytest.raises(ValueError, match="expert_map has 6 entries"):
        fused_experts(x, w1, w2, weights, ids, global_num_experts=8, expert_map=table)


def test_interleaved_and_ungated_activations():
    layer = random_layer(shape=SHAPE, activation="oai")
    x, ids, weights = layer.inputs(9)
    w1 = torch.stack((layer.parts["gate"], layer.parts["up"]), 2).flatten(1, 2)
    layer.check(
        fused_experts(x, w1, layer.parts["down"], weights, ids, "swigluoai"), x, ids, weights
    )
    layer = random_layer(shape=SHAPE, gated=False, activation="relu2", weights_on_input=True)
    y = fused_experts(x, layer.parts["up"], layer.parts["down"], weights, ids, "relu2_no_mul", True)
    layer.check(y, x, ids, weights)
    with pytest.raises(ValueError, match="activation is 'swish'"):
        fused_experts(x, w1, w1, weights, ids, "swish")


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu2", "oai", "step", "situ"])
def test_the_unfused_activations(name):
    gate, up = 8 * torch.randn(2, 4, 500)
    assert_rows_close(_function.evaluate(NAMED[name], gate, up), ACTIVATIONS[name](gate, up), 1e-6)


def with_vllms_types(rank, size):
    from vllm.model_executor.layers.fused_moe import config, fused_moe
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    theirs = inspect.signature(fused_moe.fused_experts).parameters
    assert list(inspect.signature(fused_experts).parameters) == list(theirs)
    assert all(_function.name_of(activation) for activation in MoEActivation)
    by_rows = {"per_act_token_quant": True, "a1_scale": None, "a2_scale": None}
    for format, make, options in (
        (FP8_FP8, config.fp8_w8a8_moe_quant_config, by_rows),
        (FP8_BLOCK, config.fp8_w8a8_moe_quant_config, {"block_shape": [128, 128]}),
        (W8A8, config.int8_w8a8_moe_quant_config, by_rows),
        (INT4_ZEROS, config.int4_w4a16_moe_quant_config, {"block_shape": [0, 64]}),
    ):
        layer = random_layer(format, shape=SHAPE)
        (x, ids, weights), w1, w2 = layer.inputs(9), gate_then_up(layer), layer.parts["down"]
        if format.zeros:
            options |= {
                name: w.zeros[:, ::2] | w.zeros[:, 1::2] << 4
                for name, w in (("w1_zp", w1), ("w2_zp", w2))
            }
        scheme = make(w1_scale=w1.scales, w2_scale=w2.scales, **options)
        y = fused_experts(
            x, w1.codes, w2.codes, weights, ids, MoEActivation.SILU, quant_config=scheme
        )
        assert_same_bits(y, experts_of(layer)(x, ids, weights), f"for {format}")


def test_vllms_signature_and_quant_configs(ranks):
    ranks.run(1, with_vllms_types)


@each_format([FLOAT, INT4_ZEROS])
def test_a_change_of_the_weights_counts_at_the_next_call(format):
    """vLLM's loaders write through `.data`, which leaves a tensor's version as it was."""
    layer, other = (random_layer(format, shape=SHAPE) for _ in range(2))
    (x, ids, weights), w1, w2 = layer.inputs(9), gate_then_up(layer), layer.parts["down"]
    before = fused_experts(x, w1, w2, weights, ids)
    for old, new in ((w1, gate_then_up(other)), (w2, other.parts["down"])):
        pairs = [(old, new)]
        if format is not FLOAT:
            pairs = zip(old._tensors().values(), new._tensors().values(), strict=True)
        for target, source in pairs:
            target.data.copy_(source)
    after = fused_experts(x, w1, w2, weights, ids)
    assert not torch.equal(after, before)
    other.check(after, x, ids, weights)
