"""Random projections in the encodings of other writers, each with its quantization config."""

import json

import torch

from kit import formats
from kit.formats import E4M3, fp4_codes

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def stream(fields, bits):
    """Each row as one run of bits, cut into int32 words. Python's integers do the carrying."""
    rows = []
    for row in fields.tolist():
        number = sum(field << bits * place for place, field in enumerate(row))
        rows.append(list(number.to_bytes(-(-len(row) * bits // 32) * 4, "little")))
    return torch.tensor(rows, dtype=torch.uint8).view(torch.int32)


def _grid(weight, bits, symmetric, group_size=64):
    codes, zeros, scales, index, _ = formats._grouped(weight, bits, group_size, symmetric, False)
    zeros = zeros.clamp(min=1)  # GPTQ v1 cannot hold a 0.
    return codes, zeros, scales, (codes - zeros[:, index]) * scales.float()[:, index]


def gptq_words(bits, symmetric=True, lowered=1, group_size=64):
    def encode(stem, weight):
        codes, zeros, scales, values = _grid(weight, bits, symmetric, group_size)
        tensors = {"qweight": stream(codes, bits).T, "qzeros": stream(zeros.T - lowered, bits)}
        return tensors | {"scales": scales.T}, values

    return encode


def gptq(bits, symmetric, lowered=1, **fields):
    config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "sym": symmetric}
    return config | fields, gptq_words(bits, symmetric, lowered)


def by_layer(pattern, first, second):
    return lambda stem, weight: (first if pattern in stem else second)(stem, weight)


def without(suffix, encode, empty=False):
    def changed(stem, weight):
        tensors, values = encode(stem, weight)
        removed = tensors.pop(suffix)
        return tensors | ({suffix: removed[:, :0]} if empty else {}), values

    return changed


def auto_round(packing, encode, **fields):
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 64}
    return config | fields, encode


def compressed(bits, **weights):
    weights = {"num_bits": bits} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def packed_integers(bits):
    def encode(stem, weight):
        codes, _, scales, values = _grid(weight, bits, True)
        return {"weight_packed": stream(codes, bits), "weight_scale": scales}, values

    return compressed(bits, group_size=64), encode


def _e8m0(weight):
    exponents = torch.randint(120, 123, (len(weight), weight.shape[1] // 32))
    return exponents.byte(), (2.0 ** (exponents - 127)).repeat_interleave(32, 1)


def mxfp8(stem, weight):
    codes, (scales, factors) = (4 * torch.randn_like(weight)).to(E4M3), _e8m0(weight)
    return {"weight": codes, "weight_scale": scales}, codes.float() * factors


def mxfp4(codes="weight", scales="weight_scale", dtype=torch.uint8):
    def encode(stem, weight):
        (pairs, values), (exponents, factors) = fp4_codes(*weight.shape), _e8m0(weight)
        return {codes: pairs.view(dtype), scales: exponents}, values * factors

    return encode


def renamed(encode, **suffixes):
    def changed(stem, weight):
        tensors, values = encode(stem, weight)
        return {suffixes.get(name, name): tensor for name, tensor in tensors.items()}, values

    return changed


def by_row(dtype, suffix="weight_scale", factor=1):
    def encode(stem, weight):
        codes = (40 * torch.randn_like(weight)).clamp(-127, 127).to(dtype)
        scales = 2.0 ** torch.randint(-10, -8, (len(weight),))
        return {"weight": codes, suffix: scales * factor}, codes.float() * scales[:, None]

    return encode


def gptqmodel_fp8(method, encode, **fields):
    def with_divisors(stem, weight):
        tensors, values = encode(stem, weight)
        return tensors | {"weight_scale_inv": 1 / tensors["weight_scale_inv"]}, values

    config = {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_method": method}
    return config | {"weight_scale_semantics": "inverse"} | fields, with_divisors


def by_block(rows, columns):
    """Scales are powers of two, whose reciprocals are exact."""

    def encode(stem, weight):
        codes = (40 * torch.randn_like(weight)).to(E4M3)
        i, j = torch.arange(len(weight)) // rows, torch.arange(weight.shape[1]) // columns
        scales = 2.0 ** torch.randint(-10, -8, (i[-1] + 1, j[-1] + 1))
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * scales[i][:, j]

    return encode


def quark(dtype, encode, qscheme="per_group"):
    weight = {"dtype": dtype, "qscheme": qscheme, "group_size": 64}
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}, encode


def quark_int4(signed):
    def pack(fields):
        fields = (fields - 8 * signed) & 15
        return stream(fields.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    def encode(stem, weight):
        codes, zeros, scales, values = _grid(weight, 4, signed)
        tensors = {"weight": pack(codes), "weight_zero_point": pack(zeros)}
        return tensors | {"weight_scale": scales.T}, values

    return quark("int4" if signed else "uint4", encode)


def four_bit_table(nested):
    """bitsandbytes stores its table of 16 values, so any will do."""

    def encode(stem, weight):
        table, codes = torch.randn(16).sort().values, torch.randint(16, (weight.numel(),))
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": weight.shape}
        scales = 0.05 + torch.rand(len(codes) // 64) / 20
        tensors = {"weight": (16 * codes[::2] + codes[1::2]).byte()[:, None]}
        tensors |= {"weight.quant_map": table, "weight.absmax": scales}
        if nested:
            steps, indices = torch.linspace(-1, 1, 256), torch.randint(256, scales.shape)
            outer = torch.rand(-(-len(scales) // 256)) / 40
            scales = steps[indices] * outer.repeat_interleave(256)[: len(scales)] + 0.0625
            state |= {"nested_blocksize": 256, "nested_offset": 0.0625}
            tensors |= {"weight.absmax": indices.byte(), "weight.nested_absmax": outer}
            tensors |= {"weight.nested_quant_map": steps}
        text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        values = (table[codes] * scales.repeat_interleave(64)).view(weight.shape)
        return tensors | {"weight.quant_state.bitsandbytes__nf4": text}, values

    return {"quant_method": "bitsandbytes"}, encode


_BLOCKS, _blocks = formats.block_fp8()
_nvfp4, _static = formats.modelopt_nvfp4()[1], formats.static_fp8()[1]
_MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
MORE_FORMATS = {
    "gptq2-zeros": gptq(2, False),
    "gptq3": gptq(3, True),
    "gptq3-v2-zeros": gptq(3, False, 0, checkpoint_format="gptq_v2"),
    "gptq3-old-gptqmodel": gptq(3, True, 4, meta={"quantizer": ["gptqmodel:2.2.0"]}),
    "gptq-empty-zeros": (gptq(4, True)[0], without("qzeros", gptq_words(4), empty=True)),
    "auto-round-mixed": auto_round(
        "auto_round:auto_gptq",
        by_layer("attn", gptq_words(6, group_size=32), gptq_words(4)),
        extra_config={".*attn.*": {"bits": 6, "group_size": 32}},
    ),
    "auto-round-zeros": auto_round("auto_round", gptq_words(4, False, 0)),
    "auto-round-awq": auto_round("auto_round:auto_awq", formats.awq()[1]),
    "auto-round-mxfp4": auto_round("auto_round:llm_compressor", mxfp4("weight_packed")),
    "compressed-3-bits": packed_integers(3),
    "compressed-mxfp8": (compressed(8, type="float", group_size=32), mxfp8),
    "fp8-with-fp4-experts": (
        _BLOCKS,
        by_layer(
            "experts",
            mxfp4(scales="scale", dtype=torch.int8),
            renamed(_blocks, weight_scale_inv="scale"),
        ),
    ),
    "gptqmodel-fp8-rows": gptqmodel_fp8("row", by_row(E4M3, "weight_scale_inv")),
    "gptqmodel-fp8-tensor": gptqmodel_fp8("tensor", by_block(4096, 4096)),
    "gptqmodel-fp8-blocks": gptqmodel_fp8(
        "block", by_block(128, 128), weight_block_size=[128, 128]
    ),
    "fbgemm-fp8": ({"quant_method": "fbgemm_fp8"}, by_row(E4M3)),
    "modelopt-mixed": (_MIXED, by_layer("attn", _static, by_layer("layers.0", _nvfp4, mxfp8))),
    "quark-fp8": quark("fp8_e4m3", _static, "per_tensor"),
    "quark-int8": quark("int8", by_row(torch.int8), "per_channel"),
    "quark-mxfp4": quark("fp4", mxfp4()),
    "quark-int4": quark_int4(True),
    "quark-uint4": quark_int4(False),
    "bitsandbytes-4-bits": four_bit_table(False),
    "bitsandbytes-nested": four_bit_table(True),
    "bitsandbytes-int8": ({"load_in_8bit": True}, by_row(torch.int8, "SCB", 127)),
}
