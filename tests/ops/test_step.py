"""The CPU's RMS norm and one-token attention, against FP64."""

import pytest
import torch
from support.backend import cpu_instruction_sets

from turnout import _native

TYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=cpu_instruction_sets())
def library(request):
    torch.manual_seed(0)
    with _native.tuning(f"cpu_isa={request.param}"):
        yield _native.library


def assert_rounded(found, expected):
    """Each row's error is that of one rounding, and of sums in FP32."""
    number = torch.finfo(found.dtype)
    sizes = expected.abs().clamp(min=number.smallest_normal)  # Subnormals are evenly spaced.
    assert ((found - expected).norm(dim=-1) <= (number.eps / 2 + 1e-5) * sizes.norm(dim=-1)).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("width", "offset"), [(1, 0), (67, 1), (4096, 0)])
def test_rms_norm(library, dtype, width, offset):
    x = (torch.randn(2, 3, width) * torch.tensor([[1e-3], [1], [1e3]])).to(dtype)
    weight, out = torch.randn(2 * width).to(dtype)[::2], torch.empty_like(x)
    expected = torch.rms_norm(x.double(), [width], weight.double() + offset, 1e-6)
    library.rms_norm(x, out, weight, 1e-6, offset, 2)
    assert_rounded(out, expected)
    library.rms_norm(x, x, weight, 1e-6, offset, 1)
    assert torch.equal(x, out)


def problem(dtype=torch.float32, group=2, width=32, first=0, position=5, extras=True):
    batch, kv_heads, tokens = 3, 2, position + 1 - first
    keys, values = torch.randn(2, batch, kv_heads, position + 3, width).to(dtype)
    for cache in (keys, values):
        cache[:, :, :first] = cache[:, :, position:] = torch.nan
    mask = torch.zeros(batch, tokens)
    mask[1, : tokens - 1], mask[2, : tokens // 2] = -torch.inf, torch.finfo().min
    return {
        "out": torch.empty(batch, group * kv_heads * width, dtype=dtype),
        "heads": (2 * torch.randn(batch, (group + 2) * kv_heads * width)).to(dtype),
        "rotation": torch.randn(batch, width, width) / width**0.5 if extras else None,
        "keys": keys,
        "values": values,
        "mask": mask if extras else None,
        "sinks": torch.randn(group * kv_heads).to(dtype) if extras else None,
        "first": first,
        "position": position,
        "scale": width**-0.5,
    }


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    ("group", "width", "first", "position"), [(1, 32, 0, 0), (3, 96, 7, 70), (4, 256, 0, 200)]
)
def test_attention(library, dtype, extras, group, width, first, position):
    call = problem(dtype, group, width, first, position, extras)
    library.attend(*call.values(), 2)
    out, heads, rotation, keys, values, mask, sinks, *_, scale = call.values()
    query, key, value = heads.double().view(3, -1, width).split([2 * group, 2, 2], 1)
    if extras:
        query, key = query @ rotation.double(), key @ rotation.double()
    assert_rounded(keys[:, :, position], key)
    assert torch.equal(values[:, :, position], value.to(dtype))
    assert keys[:, :, position + 1 :].isnan().all() and values[:, :, position + 1 :].isnan().all()

    keys, values = (
        cache[:, :, first : position + 1].double().repeat_interleave(group, 1)
        for cache in (keys, values)
    )
    scores = torch.einsum("bhw,bhtw->bht", query, keys) * scale
    if extras:
        scores = torch.cat((scores + mask[:, None], sinks.double().expand(3, -1)[..., None]), -1)
    weights = scores.softmax(-1)[..., : position + 1 - first]
    assert_rounded(out.view(3, -1, width), torch.einsum("bht,bhtw->bhw", weights, values))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position": 8}, "position is 8"),
        ({"first": 6}, "first is 6"),
        ({"mask": torch.zeros(3, 5)}, "mask has shape"),
        ({"heads": torch.zeros(3, 32)}, "heads has shape"),
        ({"out": torch.zeros(3, 96)}, "must divide"),
        ({"values": torch.zeros(3, 2, 32, 8).mT}, "its last must be 1"),
    ],
)
def test_attention_checks_its_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        _native.library.attend(*(problem() | changes).values(), 1)
