"""Plans that stay on the device, and the arguments that are refused."""

import pytest
import torch
from support.checks import assert_same_bits

from turnout import _reference, vulkan
from turnout.vulkan._plan import Sizes, int32_buffer, open_device, passes_for

slangpy = pytest.importorskip("slangpy")

GUARD = 0x55555555


def upload(device, tensor):
    buffer = int32_buffer(device, tensor.nbytes // 4)
    buffer.copy_from_numpy(tensor.numpy())
    return buffer


def download(plan):
    return tuple(torch.tensor(part.to_numpy().view("int32")) for part in plan)


def guarded(device, expected):
    """Buffers with room to spare, and what they must hold once they have the plan."""
    blank = [torch.full([len(part) + 300], GUARD, dtype=torch.int32) for part in expected]
    filled = (torch.cat([part, b[len(part) :]]) for part, b in zip(expected, blank, strict=True))
    return vulkan.BufferPlan(*(upload(device, part) for part in blank)), tuple(filled)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_buffers_in_and_out(device, dtype):
    ids = torch.randint(-1, 40, (3, 200, 6), dtype=dtype)
    plan = vulkan.plan(upload(device, ids), 40, shape=ids.shape, dtype=dtype)
    assert_same_bits(download(plan), tuple(_reference.plan(ids, 40)))


@pytest.mark.parametrize("tokens", [0, 1, 777])
def test_larger_buffers_are_used_only_as_far_as_needed(device, tokens):
    ids = torch.randint(-1, 11, (800, 3), dtype=torch.int32)
    out, expected = guarded(device, _reference.plan(ids[:tokens], 11))
    assert vulkan.plan(upload(device, ids), 11, shape=(tokens, 3), out=out) is out
    assert_same_bits(download(out), expected)


@pytest.mark.parametrize("encoders", [1, 6])
def test_recorded_plans_run_when_submitted_and_leave_each_other_alone(device, encoders):
    commands = [device.create_command_encoder() for _ in range(encoders)]
    cases = []
    for index in range(6):
        ids = torch.randint(50 + index, (30_000 - 4000 * index, 4), dtype=torch.int32)
        out, expected = guarded(device, _reference.plan(ids, 50 + index))
        options = {"shape": ids.shape, "out": out, "encoder": commands[index % encoders]}
        cases.append((vulkan.plan(upload(device, ids), 50 + index, **options), expected))
    assert all((part == GUARD).all() for out, _ in cases for part in download(out))
    device.submit_command_buffers([encoder.finish() for encoder in commands])
    for out, expected in cases:
        assert_same_bits(download(out), expected)


@pytest.mark.parametrize("chunks", [1, 2, 31, 33, 1000, 2100])
def test_any_number_of_chunks_gives_the_same_plan(device, chunks):
    ids = torch.randint(-1, 70, (401, 5), dtype=torch.int32)
    out, expected = guarded(device, _reference.plan(ids, 70))
    encoder = device.create_command_encoder()
    passes_for(device).record(encoder, out, upload(device, ids), Sizes(2005, 5, 70, 1), chunks)
    device.submit_command_buffer(encoder.finish())
    assert_same_bits(download(out), expected)


def test_a_second_device(device):
    other, ids = open_device(), torch.tensor([[2, 0, 1]]).int()
    assert vulkan.plan(ids, 3, device=other).packed_slot.tolist() == [1, 2, 0]
    out, _ = guarded(other, _reference.plan(ids, 3))
    for foreign in ({"out": out}, {"encoder": other.create_command_encoder()}):
        with pytest.raises(ValueError, match="another device"):
            vulkan.plan(upload(device, ids), 3, shape=(1, 3), **foreign)
    other.close()
    assert other not in vulkan._plan._compiled


def test_bad_arguments_name_the_remedy(device):
    ids = torch.zeros(4, 2, dtype=torch.int32)
    buffer = upload(device, ids)
    out = vulkan.plan(buffer, 3, shape=(4, 2))
    unbound = device.create_buffer(size=64, usage=slangpy.BufferUsage.copy_source)
    fits = {"shape": (4, 2)}
    for error, message, given, experts, options in [
        (TypeError, "torch.Tensor or a slangpy.Buffer", [[0]], 3, {}),
        (TypeError, "use torch.int32", ids.float(), 3, {}),
        (TypeError, "pass an integer", ids, 3.0, {}),
        (ValueError, "use 1 to 4096", ids, 4097, {}),
        (ValueError, "use 1 to 4096", ids, 0, {}),
        (ValueError, "use 1 to 64", ids[:, :0], 3, {}),
        (ValueError, "must be .*top_k", ids[0, 0], 3, {}),
        (ValueError, "split the batch", ids[:1].expand(2**23 + 1, 2), 3, {}),
        (TypeError, "pass a slangpy.Device", ids, 3, {"device": "cuda"}),
        (TypeError, "out does not apply", ids, 3, {"out": out}),
        (TypeError, "pass shape", buffer, 3, {}),
        (TypeError, "device does not apply", buffer, 3, fits | {"device": device}),
        (ValueError, "a dimension of ids is -4", buffer, 3, {"shape": (-4, 2)}),
        (ValueError, "needs 40", buffer, 3, {"shape": (5, 2)}),
        (ValueError, "needs 64", buffer, 3, fits | {"dtype": torch.int64}),
        (ValueError, "shader_resource", unbound, 3, fits),
        (ValueError, "out.counts has 12 bytes", buffer, 4, fits | {"out": out}),
        (ValueError, "unordered_access", buffer, 3, fits | {"out": out._replace(counts=unbound)}),
        (ValueError, "of its own", buffer, 3, fits | {"out": out._replace(inverse=buffer)}),
        (TypeError, "BufferPlan", buffer, 3, fits | {"out": list(out)}),
        (TypeError, "CommandEncoder", buffer, 3, fits | {"encoder": device}),
    ]:
        with pytest.raises(error, match=message):
            vulkan.plan(given, experts, **options)
    assert vulkan.plan(ids, 3).counts.tolist() == [8, 0, 0]
