"""Each rank's share of a layer, from the tensors of a file. This needs no vLLM."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from support.checks import assert_same_bits

pytest.importorskip("transformers", reason="the formats are written beside transformers' models")
from kit import folders, formats, more_formats

import turnout
from turnout._checkpoint import methods
from turnout._checkpoint.encode import Scheme, encode
from turnout._layers.activation import NAMED
from turnout._model.packing import RoutedExperts
from turnout.integrations.vllm import _declared, _reading

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HIDDEN, COUNT = 256, 3
ROLES = "gate", "up", "down"


def compressed(format, symmetric=True):
    def convert(stem, weight):
        quantized = turnout.quantize(weight, format, symmetric=symmetric)
        return encode(quantized), quantized.dequantize()

    return Scheme(format, 128 * (format == "int4"), symmetric).config([]), convert


def with_one_input_scale(stem, weight):
    tensors, values = formats.static_fp8()[1](stem, weight)
    return tensors | {"input_scale": torch.tensor(0.1 + int(stem.split(".")[-2]) / 64)}, values


FORMATS = formats.FORMATS | {
    "bfloat16": (None, lambda stem, weight: ({"weight": weight.bfloat16()}, weight.bfloat16())),
    "compressed-int4-zeros": compressed("int4", symmetric=False),
    "static-fp8-fused": (formats.static_fp8()[0], with_one_input_scale),
    **{f"compressed-{f}": compressed(f) for f in ("int4", "int8", "fp8_block", "mxfp4", "nvfp4")},
    # vLLM has no bitsandbytes.
    **{k: v for k, v in more_formats.MORE_FORMATS.items() if "bitsandbytes" not in k},
}
# These are decoded whole. So are gate and up with two static scales, where those are used.
APART = "gptq4-v2-act-order", "gptq4-partial-group", "compressed-act-order"
APART += ("compressed-mxfp8",)  # It is held in 16 bits, so a third can end inside a block.
TWO_SCALES = "static-fp8"


def has_fp8(device):
    return device == "cuda" and torch.cuda.get_device_capability() >= (8, 9)


def stem(index, role):
    return f"model.layers.0.mlp.experts.{index}.{role}_proj"


def layer(name, inner):
    """The source, the shapes, and each expert's tensors and values."""
    torch.manual_seed(0)
    config, convert = FORMATS[name]
    source = _reading.Source(Path("model"), *methods.find_method(Path("model"), config))
    shapes = _reading.Shapes(COUNT, HIDDEN, inner, NAMED["silu"], None)
    tensors, values = ({index: {} for index in range(COUNT)} for _ in range(2))
    for index in range(COUNT):
        for role in ROLES:
            weight = 0.1 * torch.randn(shapes.shape(role))
            tensors[index][role], values[index][role] = convert(stem(index, role), weight)
    return source, shapes, tensors, values


def reader(source, shapes, rank, size, device="cpu"):
    return _reading.Reader(source, shapes, stem, rank, size, torch.device(device), torch.bfloat16)


def unpacked(batches):
    """By expert and role, dequantized."""
    found = {}
    for part, ids in batches:
        for name, values in folders.packed_weights(RoutedExperts([part], None)).items():
            _, row, role, _ = name.split(".")
            found[ids[int(row)], role.removesuffix("_proj")] = values.cpu()
    return found


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("device", DEVICES)
def test_shares_hold_the_files_values(name, device):
    """Three ranks get two groups of 128, one and one."""
    source, shapes, tensors, values = layer(name, 512)
    pack_apart = _reading.Reader.pack_apart
    with mock.patch.object(
        _reading.Reader, "pack_apart", autospec=True, side_effect=pack_apart
    ) as apart:
        shares = [unpacked(reader(source, shapes, n, 3, device).pack(tensors)) for n in range(3)]
    assert apart.called == (name in APART or (name == TWO_SCALES and has_fp8(device)))
    for index in range(COUNT):
        order = tensors[index]["down"].get("g_idx", tensors[index]["down"].get("weight_g_idx"))
        order = slice(None) if order is None else order.argsort(stable=True)
        for role in ROLES:
            found = torch.cat([share[index, role] for share in shares], int(role == "down"))
            expected = values[index][role].float()
            expected = expected[:, order] if role == "down" else expected[order]
            # An inverted scale is rounded once more.
            torch.testing.assert_close(found, expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("name", ["static-fp8-fused", "modelopt-nvfp4", "compressed-int4", "awq"])
@pytest.mark.parametrize("device", DEVICES)
def test_together_and_apart_give_the_same_bits(name, device):
    source, shapes, tensors, _ = layer(name, 256)
    ours = reader(source, shapes, 1, 2, device)
    ((together, _),) = ours.pack(tensors)
    ((apart, _),) = ours.pack_apart(lambda i: ours._whole(i, tensors[i]), range(COUNT))
    x, ids = torch.randn(9, HIDDEN).bfloat16().to(device), torch.arange(9, device=device) % COUNT
    routes = ids[:, None], torch.ones(9, 1, device=device)
    assert_same_bits(together(x, *routes), apart(x, *routes))


@pytest.mark.parametrize("name", ["bfloat16", "gptq4", "awq", "block-fp8", "modelopt-nvfp4"])
def test_a_ranks_work_falls_with_the_number_of_ranks(name):
    source, shapes, tensors, _ = layer(name, 512)
    for size in (1, 2, 4):
        ours = reader(source, shapes, size - 1, size)
        list(ours.pack(tensors))  # A model's first layer also decodes one expert whole.
        with mock.patch.object(ours, "_decode", wraps=ours._decode) as decode:
            list(ours.pack(tensors))
        decoded = sum(call.args[2][0] * call.args[2][1] for call in decode.call_args_list)
        assert (decode.call_count, decoded) == (3, COUNT * 3 * HIDDEN * 512 // size)


def test_a_bad_tensor_among_others_is_named():
    source, shapes, tensors, _ = layer("awq", 256)
    tensors[2]["up"]["scales"][1, 200] = torch.nan
    with pytest.raises(turnout.CheckpointError, match=r"experts\.2\.up_proj\.scales holds a scale"):
        list(reader(source, shapes, 1, 2).pack(tensors))


# Their configs do not settle the layout, or their files contradict it.
UNDECLARED = *APART, TWO_SCALES, "auto-round-mxfp4", "auto-round-zeros", "fp8-with-fp4-experts"


@pytest.mark.parametrize("device", DEVICES)
def test_stand_ins_have_the_layout_of_the_file(device):
    checked = 0
    for name in FORMATS.keys() - {*UNDECLARED}:
        source, shapes, tensors, _ = layer(name, 256)
        config, dtype = FORMATS[name][0], tensors[0]["up"].get("weight_scale", torch.ones(1)).dtype
        declared = _declared.declared_format(source.method_name, source.method, config, dtype)
        if declared is None:
            continue
        ours, checked = reader(source, shapes, 0, 2, device), checked + 1
        ours.scale_type = declared.scale_type
        ((found, _),), stand_in = ours.pack({0: tensors[0]}), ours.stand_in(declared, 1.0)
        assert _reading.kind_of(found) == _reading.kind_of(stand_in), name
        assert {*declared.suffixes} <= tensors[0]["up"].keys(), name
    assert checked >= 20
