"""Several ranks of the peer transport in one process."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch

from support.spread import experts_of
from turnout._parallel.peers import Mapped, PeerLayer, buffer_bytes


class Ranks:
    """Their buffers are plain tensors on one device."""

    def __init__(self, shares, capacity, top_k, timeout=20.0):
        size = buffer_bytes(len(shares), capacity, top_k, shares[0].hidden_size)
        rooms = [torch.zeros(size + 256, dtype=torch.uint8, device=each.device) for each in shares]
        self.shares, self.buffers = shares, [r[-r.data_ptr() % 256 :][:size] for r in rooms]
        addresses = [buffer.data_ptr() for buffer in self.buffers]
        counts = [share.num_experts for share in shares]
        self.layers = [
            PeerLayer(Mapped(buffer, addresses), counts, rank, capacity, timeout)
            for rank, buffer in enumerate(self.buffers)
        ]

    def call(self, rank, x, ids, weights, addend=None):
        return self.layers[rank](self.shares[rank], x, ids, weights, addend)


def shares_of(layer, counts, device="cpu"):
    ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [experts_of(layer, slice(*each), device) for each in ends]


def in_turns(library, count, seed, work):
    """Each `work(rank)`, on emulated GPUs that take turns in an order that `seed` decides."""
    machine = ctypes.CDLL(str(library))
    machine.turnout_emulation_start_ranks(count, ctypes.c_uint64(seed))

    def run(rank):
        machine.turnout_emulation_enter_rank(rank)
        try:
            return work(rank)
        finally:
            machine.turnout_emulation_leave_rank()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def changing_inputs(layer, capacity, top_k, dtype=torch.bfloat16, tokens=None):
    """A rank's next call: any number of tokens, void ids, and at times only two experts."""
    count = int(torch.randint(-capacity // 3, capacity + 2, ()).clamp(0, capacity))
    x, ids, weights = layer.inputs(count if tokens is None else tokens, top_k, dtype)
    if torch.rand(()) < 0.3:
        ids = ids % 2 + torch.randint(layer.experts - 1, ())
    void = torch.rand(ids.shape) < 0.1
    ids = ids.where(~void, torch.where(torch.rand(ids.shape) < 0.5, -1, layer.experts))
    return x, ids, weights.masked_fill(void, torch.nan)
