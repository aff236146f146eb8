"""`load_state_dict` for a packed model, from the float weights of a stock one, as a trainer has."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _IncompatibleKeys

from turnout._base.arguments import check_tensor
from turnout._checkpoint import CheckpointError
from turnout._checkpoint.files import NOT_FINITE, Tensors, is_finite
from turnout._model.checkpoint import Reader
from turnout._model.inventory import Inventory, Slot, as_held, linear_slot, rounding_type
from turnout._weights.formats import FLOAT_FORMATS

# The keys that only a packed model's own state has.
_OWN_KEY = re.compile(r"(^|\.)parts\.\d+\.|\.weight\.(codes|scales|zeros|global_scales)$")


class _Update:
    """Reads a state as it would a checkpoint, so the names of published files serve too."""

    def __init__(self, model: Any, state: Mapping[str, Any]) -> None:
        self.held = Inventory(model, "load_state_dict with stock names")
        given = {name: check_tensor(name, value).detach() for name, value in state.items()}
        tensors = Tensors.held(Path("the state"), given)
        self.reader = Reader(self.held.stock, self.held.sites, tensors, None)
        self.missing: dict[str, None] = {}

    def _other(self, key: str) -> Tensor | None:
        reader = self.reader
        source = key if reader.has(key) else reader.tied_to(key)
        if source is None:
            self.missing[key] = None
            return None
        value = reader.read_other(source)
        assert isinstance(value, Tensor), "without a method, a quantized tensor is refused"
        return value

    def weights(self) -> Iterator[tuple[str, Slot, dict[str, Tensor]]]:
        """Each slot that gets new weights, with a name for messages."""
        reader = self.reader
        for key, linear in self.held.linears.items():
            if (weight := self._other(key)) is not None:
                yield key, linear_slot(linear), {"weight": weight}
        for site in reader.sites:
            for index in range(site.count):
                given: dict[str, Any] = {}
                for role in site.roles:
                    if not reader.has_expert(site, index, role):
                        self.missing[site.key(role, index)] = None
                    elif role not in given:
                        roles = reader.read_roles(site, index, role, with_bias=False)
                        given |= {each: projection.weight for each, projection in roles.items()}
                for slot in self.held.slots(site, index):
                    if weights := {role: given[role] for role in slot.roles if role in given}:
                        yield f"expert {index} of {site.path}", slot, weights

    def floats(self) -> list[tuple[Tensor, Tensor]]:
        """Each of the model's other tensors that gets a new value, with that value."""
        reader, held, pairs = self.reader, self.held, []
        for key in reader.others.keys() - held.linears.keys():
            if (value := self._other(key)) is not None and key not in held.tables:
                pairs.append((held.plain(key), value))
        for site in (site for site in reader.sites if site.has_bias):
            for index in range(site.count):
                for slot in held.slots(site, index):
                    for role in slot.roles:
                        own, value = slot.extra(role, "bias"), reader.read_biases(site, index, role)
                        if value is None:
                            self.missing[site.bias_key(role, index)] = None
                        elif own is not None:
                            pairs.append((own, value))
        return pairs

    def check_weights(self) -> None:
        tried = set()
        for name, slot, weights in self.weights():
            for role, weight in weights.items():
                if (spec := slot.spec(role)).format in FLOAT_FORMATS:
                    continue
                if not is_finite(weight.to(rounding_type(spec, weight))):
                    raise ValueError(f"{name} {NOT_FINITE}")
                if spec not in tried:  # `quantize` does not make every form that files have.
                    tried.add(spec)
                    as_held(slot, role, weight)


@torch.no_grad()
def load_state_dict(
    model: Any,
    load_own: Callable[..., Any],
    state_dict: Mapping[str, Any],
    strict: bool = True,
    assign: bool = False,
) -> Any:
    """`load_own` is torch's method, which takes a state under Turnout's own names.

    Everything is checked before anything changes. Then one expert at a time is quantized and packed
    where the old one lay, so a captured CUDA graph sees the new weights.
    """
    if not isinstance(state_dict, Mapping) or any(map(_OWN_KEY.search, map(str, state_dict))):
        return load_own(model, state_dict, strict, assign)
    if assign:
        raise ValueError("assign is True, but stock weights are packed in place; leave it out")
    start = f"the state does not fit {type(model).__name__}"
    try:
        update = _Update(model, state_dict)
        update.check_weights()
        floats = update.floats()
    except (CheckpointError, ValueError, TypeError) as error:
        raise RuntimeError(f"{start}: {str(error).removeprefix('the state: ')}") from error
    missing, unexpected = sorted(update.missing), sorted(update.reader.tensors.unread)
    problems = {"Missing": missing, "Unexpected": update.reader.needed(unexpected)}
    if strict and (found := [f"{kind} key(s) {keys}" for kind, keys in problems.items() if keys]):
        raise RuntimeError(f"{start}: {'; '.join(found)}; pass strict=False to load a part")
    for _, slot, weights in update.weights():
        slot.write({role: as_held(slot, role, weight) for role, weight in weights.items()})
    for own, value in floats:
        own.copy_(value)
    return _IncompatibleKeys(missing, problems["Unexpected"])
