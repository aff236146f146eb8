"""What all of Turnout's modules share: exact buffers, and loads that apply whole or not at all."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from torch import Tensor, nn

from turnout._base.arguments import check_tensor

M = TypeVar("M", bound="InferenceModule")


class InferenceModule(nn.Module):
    def _placement(self) -> dict[str, Tensor]:
        """Says which experts the weights below are. It is saved, and compared when loading."""
        return {}

    def _keys(self) -> list[str]:
        """Those that a state must have for this module, apart from its children's."""
        held = (name for name, tensor in self._buffers.items() if tensor is not None)
        return [name for name in held if name not in self._non_persistent_buffers_set]

    def _check_own_state(self, state: Mapping[str, Any], prefix: str) -> None:
        for key in (prefix + name for name in self._keys()):
            if key in state:
                check_tensor(key, state[key])
        for name, own in self._placement().items():
            key = prefix + name
            if key in state and check_tensor(key, state[key]).tolist() != own.tolist():
                raise ValueError(
                    f"{key} differs, so the state holds other experts than this module; load the "
                    "state of a model that was built in the same way, on the same rank"
                )

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        """Buffers only move: a new type would round scales, and `to_empty` would lose tables."""
        if recurse:
            for child in self.children():
                child._apply(fn)
        for name, tensor in self._buffers.items():
            if tensor is not None:
                probe = fn(tensor.new_empty(1))
                moved = self._buffers[name] = tensor.to(probe.device)
                if probe.is_shared():
                    moved.share_memory_()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: own.clone() for name, own in self._placement().items()})

    def _load_own_state(self, state: dict[str, Any], prefix: str, assign: bool) -> list[str]:
        """Takes from `state` what torch cannot load, and returns the keys that it lacks."""
        for name in self._placement():
            state.pop(prefix + name, None)
        for key in (prefix + name for name in self._keys()):
            if key in state:
                state[key] = state[key].detach()  # Assigning a Parameter would unmake the buffer.
        return []

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *options: Any) -> None:
        local_metadata, _strict, missing_keys, *_ = options
        check_state(self, state_dict, prefix)
        rest, assign = dict(state_dict), local_metadata.get("assign_to_params_buffers", False)
        missing_keys += self._load_own_state(rest, prefix, assign)
        super()._load_from_state_dict(rest, prefix, *options)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if strict and isinstance(state_dict, Mapping):
            _check_keys(self, state_dict)
        return super().load_state_dict(state_dict, strict, assign)


def _loads_plainly(module: nn.Module) -> bool:
    """False for a module that may rename or reshape what it is given."""
    usual = nn.Module._load_from_state_dict, InferenceModule._load_from_state_dict
    hooks = (getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values())
    return type(module)._load_from_state_dict in usual and all(h is check_state for h in hooks)


def _walk(module: nn.Module, prefix: str) -> Iterator[tuple[nn.Module, str]]:
    """The modules whose part of a state can be judged before it is loaded."""
    plainly = _loads_plainly(module)
    if plainly or isinstance(module, InferenceModule):
        yield module, prefix
    if plainly:
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{prefix}{name}.")


def _plain_tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors: dict[str, Tensor | None] = {**module._parameters, **module._buffers}
    unsaved = module._non_persistent_buffers_set
    return {
        name: each for name, each in tensors.items() if each is not None and name not in unsaved
    }


def _refuse(module: nn.Module, problem: object) -> NoReturn:
    raise RuntimeError(f"the state does not fit {type(module).__name__}: {problem}") from None


def check_state(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Raises before anything in `module` changes. torch would load what fits, and then raise."""
    for each, start in _walk(module, prefix):
        if isinstance(each, InferenceModule):
            try:
                each._check_own_state(state, start)
            except (TypeError, ValueError) as error:
                _refuse(module, error)
        for name, held in _plain_tensors(each).items():
            given = state.get(start + name)
            if isinstance(given, Tensor) and held.dim() and given.shape != held.shape:
                shapes = f"{list(given.shape)}, but this module holds {list(held.shape)}"
                _refuse(module, f"{start}{name} has shape {shapes}; build a new module for it")


def _check_keys(module: InferenceModule, state: Mapping[str, Any]) -> None:
    walked = list(_walk(module, ""))
    if len(walked) < len(list(module.named_modules(remove_duplicate=False))):
        return  # Only loading shows which keys such a module takes.
    needed, optional = set[str](), set[str]()
    for each, start in walked:
        needed.update(start + name for name in _plain_tensors(each))
        optional.add(f"{start}_extra_state")
        if isinstance(each, InferenceModule):
            needed.update(start + name for name in each._keys())
            optional.update(start + name for name in each._placement())
    problems = {"Missing": needed - state.keys(), "Unexpected": state.keys() - needed - optional}
    if found := [f"{kind} key(s) {sorted(keys)}" for kind, keys in problems.items() if keys]:
        _refuse(module, f"{'; '.join(found)}; build a new module for other formats or biases")
