"""A test layer spread over ranks, beside the same layer in one process."""

import torch
import torch.distributed as dist

import turnout
from support.checks import assert_same_bits


def experts_of(layer, share=slice(None), device="cpu"):
    parts = {name: part if part is True else part[share] for name, part in layer.parts.items()}
    options = {"activation": layer.activation, "compute": layer.format.compute}
    return turnout.Experts(**parts, **options, device=device)


def spread(layer, device="cpu", **options):
    share = turnout.expert_range(layer.experts, dist.get_rank(), dist.get_world_size())
    local = experts_of(layer, slice(share.start, share.stop), device)
    return turnout.ExpertParallel(local, layer.experts, **options)


def own_inputs(layer, counts, top_k=3, dtype=torch.bfloat16, device="cpu"):
    """Every rank draws all the inputs, so their random numbers stay in step. Some ids are void."""
    drawn = []
    for count in counts:
        x, ids, weights = layer.inputs(count, top_k, dtype)
        ids[1::5, 0], ids[2::7, -1] = -1, layer.experts
        weights[1::5, 0] = torch.nan
        drawn.append((x, ids, weights))
    return [tensor.to(device) for tensor in drawn[dist.get_rank()]]


def assert_as_one_process(layer, inputs, **options):
    device = inputs[0].device
    expected = experts_of(layer, device=device)(*inputs)
    assert expected.any() or not len(expected)
    actual = spread(layer, device, **options)(*inputs)
    assert_same_bits(actual, expected, f"for {layer.format}, {inputs[0].dtype}, {options}")
