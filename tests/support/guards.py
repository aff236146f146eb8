"""Buffers that start as 0xFF, which is NaN or -1 in every type, between bytes that must stay so."""

import math

import torch


class GuardedMemory:
    def __init__(self, guard_bytes):
        self._guard_bytes = guard_bytes
        self._buffers = []
        self.fill = 0xFF
        self.roles = set()  # Of every buffer so far.

    def allocate(self, shape, dtype, device, role):
        size, guard = math.prod(shape) * dtype.itemsize, self._guard_bytes
        # A workspace needs no alignment, so it gets none.
        start = guard + (role == "workspace")
        whole = torch.full((start + size + guard,), 0xFF, dtype=torch.uint8, device=device)
        inside = whole[start : start + size].fill_(self.fill)
        self.roles.add(role)
        self._buffers.append((role, whole[:start], whole[start + size :]))
        return inside.view(dtype).view(tuple(shape))

    def copy(self, tensor, device):
        """The same values, strides and misalignment, with 0xFF around the bytes that it spans."""
        if tensor.numel() == 0:
            return tensor.to(device)
        lead = tensor.storage_offset() % 16
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        flat = self.allocate((lead + span,), tensor.dtype, device, "input")[lead:]
        flat.view(torch.uint8).copy_(tensor.as_strided((span,), (1,)).view(torch.uint8))
        return flat.as_strided(tensor.shape, tensor.stride())

    def check(self):
        """Fails if a guard byte changed, and forgets the buffers."""
        buffers, self._buffers = self._buffers, []
        if not buffers or intact(
            torch.cat([side.cpu() for _, *sides in buffers for side in sides])
        ):
            return
        for role, before, after in buffers:
            assert intact(before), f"written before the start of a buffer of role {role}"
            assert intact(after), f"written past the end of a buffer of role {role}"


def intact(guard):
    return bool((guard == 0xFF).all())
