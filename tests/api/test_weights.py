"""QuantizedWeight and PackedWeight as Python objects."""

import copy
import dataclasses
import io

import pytest
import torch

import turnout
from turnout import QuantizedWeight

VARIANTS = {
    "int4": ("int4", {}),
    "int4 zeros": ("int4", {"group_size": 32, "symmetric": False}),
    "int4 row": ("int4", {"group_size": 0}),
    "int8": ("int8", {}),
    "int8 groups": ("int8", {"group_size": 64, "symmetric": False}),
    "int8 tensor": ("int8", {"per_tensor": True}),
    "fp8": ("fp8", {}),
    "fp8 tensor": ("fp8", {"per_tensor": True}),
    "fp8_block": ("fp8_block", {}),
    "mxfp4": ("mxfp4", {}),
    "nvfp4": ("nvfp4", {}),
}


def assert_same(actual, expected):
    assert repr(actual) == repr(expected)
    for name in ("codes", "scales", "zeros", "global_scales"):
        a, b = getattr(actual, name), getattr(expected, name)
        assert (a is None) == (b is None), name
        if a is not None:
            assert (a.shape, a.dtype) == (b.shape, b.dtype), name
            assert torch.equal(a.float(), b.float()), name


@pytest.mark.parametrize("shape", [(130, 161), (3, 130, 161), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_round_trips(device, variant, shape, monkeypatch):
    monkeypatch.setattr("turnout._weights.packed.CHUNK_BYTES", 1)
    format, options = VARIANTS[variant]
    w = torch.randn(shape).to(device, torch.float16)
    q = turnout.quantize(w, format, **options)
    assert (q.shape, q.device) == (w.shape, w.device)
    assert (q.dequantize() - w).norm() < 0.26 * w.norm()
    assert_same(dataclasses.replace(q), q)  # The constructor accepts what quantize makes.
    packed = turnout.prepack(q)
    assert (packed.shape, packed.format, packed.compute) == (w.shape, format, None)
    torch.save(packed, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for again in (packed, copy.deepcopy(packed), loaded):
        assert_same(again.unpack(), q)
    assert_same(packed.to("cpu").unpack(), q.to("cpu"))


def test_scale_types_and_size():
    w = torch.randn(8, 256).bfloat16()
    assert turnout.quantize(w, "int4").scales.dtype == torch.bfloat16
    assert turnout.quantize(w, "int4").nbytes == 8 * 128 + 8 * 2 * 2
    for format in ("int8", "fp8", "fp8_block"):
        assert turnout.quantize(w, format).scales.dtype == torch.float32
    for whole_row in (0, -1, 256):
        assert turnout.quantize(w, "int4", whole_row).scales.shape == (8, 1)


def test_indexing_by_expert():
    q = turnout.quantize(torch.randn(4, 8, 40), "nvfp4")
    for index in (2, -1, slice(1, 3), [3, 0], torch.tensor([1, 1])):
        assert torch.equal(q[index].dequantize(), q.dequantize()[index])
    assert len(list(q)) == 4
    with pytest.raises(IndexError, match="no experts"):
        q[0][0]
    with pytest.raises(IndexError, match="select experts"):
        q[:, :4]


def test_plain_int8_comes_back_plain(device):
    w = torch.randint(-128, 128, (7, 33), dtype=torch.int8, device=device)
    packed = turnout.prepack(w)
    assert torch.equal(packed.unpack(), w)
    expected = w.cpu().int() @ w.cpu().int().T
    assert torch.equal(turnout.int8_linear(w, packed).cpu(), expected)
    assert torch.equal(turnout.int8_linear(w[None], w).cpu(), expected[None])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": "int8"}, TypeError, "codes has type torch.uint8; for int8"),
        ({"codes": torch.zeros(32, dtype=torch.uint8)}, ValueError, r"codes has shape \[32\]"),
        ({"group_size": 64}, ValueError, r"scales has shape \[2, 2\].* need \[2, 1\]"),
        ({"group_size": 48}, ValueError, "group_size 48"),
        ({"in_features": 70}, ValueError, r"codes has shape \[2, 32\].* need \[2, 35\]"),
        ({"in_features": 63}, ValueError, "bits past input 62"),
        ({"scales": torch.ones(2, 2).double()}, TypeError, "scales has type torch.float64"),
        ({"scales": torch.ones(2, 2, device="meta")}, ValueError, "scales is on meta"),
        ({"zeros": torch.full((2, 2), 16, dtype=torch.uint8)}, ValueError, "zeros holds 16"),
        ({"zeros": torch.zeros(2, 1, dtype=torch.uint8)}, ValueError, r"zeros has shape \[2, 1\]"),
        ({"global_scales": torch.ones(())}, ValueError, "int4 has none"),
    ],
)
def test_construction_is_checked(changes, error, message):
    codes = torch.full((2, 32), 0xFF, dtype=torch.uint8)
    valid = QuantizedWeight("int4", codes, torch.ones(2, 2), group_size=32)
    with pytest.raises(error, match=message):
        dataclasses.replace(valid, **changes)


def test_machete_word_order():
    word = torch.tensor([[0xFE987210 - 2**32]], dtype=torch.int32)
    q = QuantizedWeight.from_machete(word, torch.tensor([[0.5]]))
    assert q.dequantize().tolist() == [[-4, -3.5, -3, -0.5, 0, 0.5, 3, 3.5]]


@pytest.mark.parametrize("premultiplied", [False, True])
def test_machete_groups_and_zero_points(premultiplied):
    codes, zeros = torch.randint(0, 16, (2, 192, 50)), torch.randint(0, 16, (2, 3, 50))
    scales = (torch.rand(2, 3, 50) + 0.01).bfloat16()
    words = (codes.unflatten(1, (24, 8)) << 4 * torch.arange(8)[:, None]).sum(2).int()
    q = QuantizedWeight.from_machete(words, scales, -zeros * scales if premultiplied else zeros)
    expected = (codes - zeros.repeat_interleave(64, 1)) * scales.float().repeat_interleave(64, 1)
    assert torch.equal(q.dequantize(), expected.mT)
    with pytest.raises(ValueError, match="zeros implies a zero point of"):
        QuantizedWeight.from_machete(words, scales, zeros + 1)
    with pytest.raises(ValueError, match="pass group_size"):
        QuantizedWeight.from_machete(words[:, :23], scales)
