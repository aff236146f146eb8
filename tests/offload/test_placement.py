"""How experts are divided between the two memories, and which ones a cache keeps."""

import numpy
import pytest
import torch

from turnout._offload.placement import Room, Size, place
from turnout._offload.policy import Policy

GB = 10**9
LAYERS = [Size(GB, GB, True)] * 10


def room(gpu, host=100):
    return Room(gpu * GB, host * GB, activations=GB, uploads=GB // 2)


@pytest.mark.parametrize(
    ("space", "share", "caches", "on_gpu", "cached"),
    [
        (room(11), "auto", True, 10, 0),
        (room(8), "auto", True, 0, 0.45),  # Less activations, uploads and two buffers.
        (room(8), "auto", False, 4, 0),
        (room(1), "auto", True, 0, 0),
        (room(8, host=7), "auto", True, 3, 1.5 / 7),
        (room(8), 0.75, True, 0, 0.25),
        (room(8), 0.7, False, 3, 0),
        (room(8), 1, True, 0, 0),
        (room(10), 0, True, 10, 0),
    ],
)
def test_the_division(space, share, caches, on_gpu, cached):
    where = place(LAYERS, space, share, caches)
    assert (len(where.on_gpu), where.cached_share) == (on_gpu, pytest.approx(cached))
    assert f"{10 - on_gpu} of 10 layers" in where.summary


def test_a_prompts_buffers_fit_beside_a_large_cache():
    assert place(LAYERS, room(6), 0.5, True).group_bytes == GB // 8


def test_layers_that_no_cache_can_serve():
    sizes = [Size(GB, None, True), *[Size(GB, GB, False)] * 2, *LAYERS[:2]]
    where = place(sizes, room(8), 0.5, True)
    assert (where.on_gpu, where.cached_share) == ({1}, 0.5)
    assert place(sizes, room(8), 0, True).on_gpu == {1, 2, 3, 4}
    assert "lacks the format of 1 layers" in where.summary


@pytest.mark.parametrize(
    ("space", "share", "message"),
    [
        (room(8, host=5), "auto", "the GPU takes 4.00 GB; system memory has room for 5.00 GB of"),
        (room(4), 0.5, "5.00 GB would go to the GPU, which has room for 3.50 GB"),
        (room(-2), 1.0, "other weights alone are 2.00 GB too large"),
    ],
)
def test_a_model_that_does_not_fit(space, share, message):
    with pytest.raises(torch.OutOfMemoryError, match=f"experts take 10.00 GB.*{message}"):
        place(LAYERS, space, share, True)


def test_a_cache_settles_on_what_is_used_and_then_rests():
    policy, random, swaps = Policy(3, 64, 8), numpy.random.default_rng(0), []
    hot = numpy.stack([random.permutation(64)[:8] for _ in range(3)])
    for _ in range(200):
        uses = numpy.zeros((3, 64), int)
        for layer in range(3):
            uses[layer, random.choice(hot[layer], 6, replace=False)] += 1
            uses[layer, random.choice(64, 2)] += 1
        swaps.append(len(policy.update(uses)[0]))
    assert (numpy.sort(policy.residents) == numpy.sort(hot)).all()
    assert max(swaps) <= 3 and sum(swaps[100:]) <= 3
