"""Runs transformers' conversion rules on a checkpoint's names, to find each weight's origin."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

# The tensors of a quantized matrix go by the name that its float weight would have.
_PART = re.compile(
    r"\.(qweight|qzeros|scales|g_idx|SCB|weight_(packed|scale|scale_inv|scale_2|global_scale|shape"
    r"|zero_point|g_idx|format)|weight\.(absmax|quant_|nested_)[\w.]*)$"
)
_STACKED_CODES = re.compile(r"_(weight|(weight_)?packed|blocks|qweight)$")


def float_name(name: str) -> str:
    return _PART.sub(".weight", name)


@dataclass
class Origin:
    """The tensors in a file from which one or several of a model's tensors are made."""

    keys: list[str]  # In the model.
    converter: Any = None
    # Names in the file, by the converter's source pattern that each matches.
    matches: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def names(self) -> list[str]:
        """In the order in which a converter joins them."""
        patterns = self.converter.source_patterns if self.converter else self.matches
        return [name for pattern in patterns for name in self.matches.get(pattern, ())]

    def steps(self) -> list[tuple[str, Any]]:
        """The converter's operations, each with the name of its class."""
        operations = self.converter.operations if self.converter else ()
        return [(type(operation).__name__, operation) for operation in operations]

    def convert(self, model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By key, from `tensors` by name."""
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.matches.items():
            for name in names:
                converter.add_tensor(self.keys[0], name, pattern, tensors[name])
        results = converter.convert(self.keys[0], model=model, config=model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}


class Names:
    """`origins` is by the model's keys. `strays` has the file's other names, by their new ones."""

    def __init__(self, model: Any, state: Mapping[str, Tensor], names: Iterable[str]) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._prefix, self._state = model.base_model_prefix, dict(state)
        self._roots = {key.partition(".")[0] for key in state}
        self.origins: dict[str, Origin] = {}
        self.strays: dict[str, str] = {}
        for given in sorted(set(map(float_name, names)), key=dot_natural_key):
            for name in dict.fromkeys((given, _STACKED_CODES.sub("", given))):
                key, pattern = self._place(name, converters)
                if key in state:
                    self._add(name, key, pattern, by_pattern.get(pattern))
                    break
            else:
                self.strays.setdefault(self.renamed(given), given)

    def _rename(self, name: str, renamings: Sequence[Any], converters: Sequence[Any]) -> Any:
        return rename_source_key(name, [*renamings], [*converters], self._prefix, self._state)

    def _place(self, name: str, converters: Sequence[Any]) -> tuple[str, Any]:
        key, pattern = self._rename(name, self._renamings, converters)
        if key not in self._state and name in self._state:
            return name, None
        # A quantizer may have turned a stack of experts into a module with a weight.
        if key not in self._state and key.removesuffix(".weight") in self._state:
            return key.removesuffix(".weight"), pattern
        return key, pattern

    def _add(self, name: str, key: str, pattern: Any, converter: Any) -> None:
        if key not in self.origins:
            targets = converter.target_patterns if converter else [key]
            origin = Origin([key.replace(targets[0], each) for each in targets], converter)
            self.origins |= {each: origin for each in origin.keys if each not in self.origins}
        origin = self.origins[key]
        # A second tensor for the same place stays unread, and is reported as that.
        if origin.converter is converter and (
            "*" in (pattern or "") or not origin.matches[pattern]
        ):
            origin.matches[pattern].append(name)

    def renamed(self, name: str) -> str:
        """Without converters. The saved model may differ from this one in having a head."""
        key: str = self._rename(name, self._renamings, ())[0]
        if key.partition(".")[0] in self._roots:
            return key
        prefix = f"{self._prefix}."
        return key.removeprefix(prefix) if key.startswith(prefix) else prefix + key
