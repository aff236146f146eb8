from types import SimpleNamespace

import pytest
import torch

import turnout


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def small(device):
    """A valid layer of 4 experts, hidden size 64 and inner size 96, with 5 tokens for it."""

    def normal(*shape, deviation=1.0):
        return (torch.randn(shape) * deviation).to(device, torch.bfloat16)

    up, gate = normal(4, 96, 64, deviation=0.1), normal(4, 96, 64, deviation=0.1)
    down, logits = normal(4, 64, 96, deviation=0.1), normal(5, 4).float()
    ids, weights = turnout.route(logits, 2)
    return SimpleNamespace(
        device=device,
        normal=normal,
        up=up,
        gate=gate,
        down=down,
        router=normal(4, 64, deviation=0.1),
        x=normal(5, 64),
        logits=logits,
        ids=ids,
        weights=weights,
        experts=turnout.Experts(up, down, gate),
        dense=turnout.prepack(up[0]),
    )
