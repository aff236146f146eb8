"""Turnout's layers have no derivative, and say so to whoever asks for one."""

from __future__ import annotations

from torch import Tensor, is_grad_enabled
from torch._C._functorch import is_gradtrackingtensor
from torch.autograd import forward_ad


def refuse_derivative(name: str, tensor: Tensor) -> None:
    """Raises if forward-mode AD or torch.func differentiates with respect to `tensor`."""
    has_tangent = (
        forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
    )
    is_tracked = tensor.requires_grad and is_grad_enabled() and is_gradtrackingtensor(tensor)
    if has_tangent or is_tracked:
        raise RuntimeError(
            f"Turnout is for inference and has no derivative with respect to {name}; detach it, "
            "or differentiate ordinary torch layers and pack their weights afterwards"
        )
