"""Ways to change how a stock module runs, while its tensors and their names stay as they are."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig
from transformers.utils import output_capturing

from turnout._base.pickling import in_saved_models

T = TypeVar("T")


class Mixin:
    """Goes in front of a stock class. `stock` is that class, and `mixin` this one."""

    stock: Any
    mixin: type

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return new_with_mixin, (self.mixin, self.stock), self.__getstate__()


@functools.cache
def _mixed(mixin: Any, stock: Any) -> type:
    """It has the stock class's names, since transformers looks some settings up by them."""
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (mixin, stock), {**names, "stock": stock, "mixin": mixin})


@in_saved_models
def new_with_mixin(mixin: type, stock: type) -> Any:
    return object.__new__(_mixed(mixin, stock))


def mix_in(module: nn.Module, mixin: type) -> None:
    if not isinstance(module, Mixin):
        module.__class__ = _mixed(mixin, stock_class(module))


def stock_class(module: Any) -> Any:
    return module.stock if isinstance(module, Mixin) else type(module)


def shadow(module: nn.Module, **replaced: Any) -> Any:
    """A module of the stock class that shares all but the `replaced` members with `module`."""
    result = object.__new__(stock_class(module))
    members = vars(result)
    members.update(vars(module))
    for table in ("_modules", "_parameters", "_buffers"):
        members[table] = {name: replaced.pop(name, each) for name, each in members[table].items()}
    members.update(replaced)
    return result


class Call(nn.Module):
    """A function in the place of a module, without the cost of looking for hooks."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["function"] = function

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.function(*arguments, **named)  # type: ignore[operator]


class Random:
    """The float32 values of a probe. They are the same each time, and leave torch's seed alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def twin(self, module: nn.Module, **replaced: Any) -> Any:
        """A shadow on the CPU, with no hooks, and with random tensors down to its leaves."""
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in replaced:
                spread = 2 * tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.25
                replaced[name] = spread * self(*tensor.shape)
        for name, child in module.named_children():
            if name not in replaced:
                replaced[name] = self.twin(child)
        result = shadow(module, _forward_hooks={}, _forward_pre_hooks={}, **replaced)
        vars(result).pop("forward", None)
        result.training = False
        return result


def agree(found: Tensor, expected: Tensor, tolerance: float = 1e-5) -> bool:
    """Row by row."""
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


_PLAIN = frozenset((bool, int, float, str, type(None)))


def _fields(owner: Any) -> Hashable:
    return tuple(pair for pair in vars(owner).items() if type(pair[1]) in _PLAIN)


def fingerprint(module: nn.Module, leaves: tuple[str, ...] = ()) -> Hashable:
    """All that a probe of `module` depends on. The children in `leaves` are not looked into."""
    config = vars(module).get("config")
    tensors = module._parameters | module._buffers
    return (
        stock_class(module),
        _fields(module),
        isinstance(config, PreTrainedConfig) and _fields(config),
        *((name, tensor.shape) for name, tensor in tensors.items() if tensor is not None),
        *(
            name if name in leaves or child is None else (name, fingerprint(child))
            for name, child in module._modules.items()
        ),
    )


_probed: dict[Hashable, Any] = {}


def probed(key: Hashable, probe: Callable[[], T | None]) -> T | None:
    """Remembers the result of `probe`. A module that fails on a probe's inputs gives None."""
    if key not in _probed:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            try:
                _probed[key] = probe()
            except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
                _probed[key] = None
    return _probed[key]  # type: ignore[no-any-return]


_USUAL_INPUTS = frozenset(
    ("self", "hidden_states", "position_embeddings", "attention_mask", "position_ids", "kwargs")
) | {"cache", "past_key_values", "use_cache", "output_attentions", "output_router_logits"}


def takes_usual_inputs(module: nn.Module) -> bool:
    """Of a decoder layer or its attention. A probe would not show what any other input does."""
    return _USUAL_INPUTS.issuperset(inspect.signature(stock_class(module).forward).parameters)


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_watched(module: nn.Module) -> bool:
    """Whether a user's code runs with the module. transformers' own recorders do not count."""
    if module._forward_pre_hooks or module._compiled_call_impl is not None:
        return True
    if (forward := vars(module).get("forward")) is not None:
        origin = getattr(getattr(forward, "func", forward), "__module__", None) or ""
        if not origin.startswith("turnout."):
            return True
    hooks = module._forward_hooks.values()
    return any(getattr(hook, "__module__", None) != output_capturing.__name__ for hook in hooks)


def is_recording(output: str) -> bool:
    """Whether the running forward pass was asked for `output`, such as "router_logits"."""
    return output in (output_capturing._active_collector.get() or ())
