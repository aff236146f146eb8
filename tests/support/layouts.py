"""The same values in memory that a kernel may not be able to read in place. Gaps hold 0xFF."""

import torch


def _blank(like, *shape):
    size = (*shape[:-1], shape[-1] * like.dtype.itemsize)
    return torch.full(size, 0xFF, dtype=torch.uint8).view(like.dtype)


def padded(tensor):
    """Rows that start on 128 bytes, so a GPU can still read them in place."""
    *leading, width = tensor.shape
    return _blank(tensor, *leading, (width // 128 + 1) * 128)[..., :width].copy_(tensor)


def odd_pitch(tensor):
    *leading, width = tensor.shape
    return _blank(tensor, *leading, width + 1)[..., :width].copy_(tensor)


def misaligned(tensor):
    return _blank(tensor, tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def every_other(tensor):
    *leading, width = tensor.shape
    return _blank(tensor, *leading, 2 * width)[..., ::2].copy_(tensor)


def transposed(tensor):
    backwards = tuple(reversed(range(tensor.dim())))
    return tensor.permute(backwards).contiguous().permute(backwards)


LAYOUTS = (padded, odd_pitch, misaligned, every_other, transposed)
