"""Finds where a file has each expert's matrices: apart, stacked, fused or transposed.

transformers' converters are read here and not run, since they would build a whole layer at once,
and take only floats.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from turnout._model.names import Names, Origin

_IN_LAYER = re.compile(r"(.*?\.\d+)\.(?:\w+\.)*?(?:moe\.experts|experts|moe)\.(.+)")
_LAYER = re.compile(r".*?\.\d+(?=\.)")


class Layer(Protocol):
    """What this needs of a `Site`."""

    path: str
    count: int
    gated: bool
    interleaved: bool

    @property
    def is_stacked(self) -> bool: ...
    def key(self, role: str, index: int = 0) -> str: ...
    def roles_with(self, role: str) -> tuple[str, ...]: ...
    def is_transposed(self, role: str) -> bool: ...


@dataclass(frozen=True)
class Place:
    """The matrices of some roles of a layer's experts."""

    roles: tuple[str, ...]  # Those whose outputs share a matrix.
    name: str  # Of the stack, or of each expert's matrix with {} for its number.
    first: int | None = None  # The number of the layer's first expert. None for a stack.
    transposed: bool = False
    interleaved: bool = False
    either_way: bool = False  # The shape tells whether it is transposed.
    origin: Origin | None = None  # If there is no way but to run its converter.

    def name_of(self, index: int) -> str:
        return self.name if self.first is None else self.name.replace("{}", str(self.first + index))


def _with_blank(name: str) -> str:
    """An expert's number is the last in its name, but for one in a leaf such as w1."""
    *_, number = re.finditer(r"(?<=[._])\d+(?=\.)", name)
    return f"{name[: number.start()]}{{}}{name[number.end() :]}"


def _converted(site: Layer, role: str, origin: Origin) -> Place | None:
    """Undoes the converter's steps, from the last. None if the file lacks the role."""
    roles, patterns = site.roles_with(role), origin.converter.source_patterns
    place = Place(roles, origin.names[0], None, site.is_transposed(role), site.interleaved)
    whole = replace(place, origin=origin)
    for kind, step in origin.steps()[::-1]:
        outputs = 2 if place.transposed else 1
        joins = len(patterns) == len(place.roles) and not place.interleaved
        if kind == "Transpose" and {step.dim0 % 3, step.dim1 % 3} == {1, 2}:
            flipped = place.transposed if step.check_dims else not place.transposed
            place = replace(place, transposed=flipped, either_way=step.check_dims)
        elif kind == "Interleave" and step.dim == outputs and step.inverse == place.interleaved:
            place = replace(place, interleaved=not place.interleaved)
        elif kind == "Concatenate" and step.dim == outputs and joins:
            place = replace(place, roles=(role,))
        elif kind == "MergeModulelist" and step.dim == 0:
            place = replace(place, first=0)
        elif kind == "ErnieFuseAndSplitTextVisionExperts" and joins:
            first = origin.keys.index(site.key(role)) * site.count
            place = replace(place, roles=(role,), first=first)
        elif not ("Dequantize" in kind and len(origin.names) == 1):  # That leaves floats alone.
            return whole
    names = origin.matches.get(patterns[roles.index(role) if place.roles != roles else 0])
    if not names:
        return None
    if place.first is not None:
        return replace(place, name=_with_blank(names[0]))
    return replace(place, name=names[0])


class Places:
    def __init__(
        self, names: Names, sites: Sequence[Layer], leaves: Mapping[str, Sequence[str]]
    ) -> None:
        """`leaves` has the usual names of each role's modules."""
        self._origins, self._leaves = names.origins, leaves
        self._found: dict[tuple[str, str], Place] = {}
        # Quantizers that cut a stack into modules also rename what holds them.
        layers: dict[str, Any] = {}
        for site in sites:
            if match := _LAYER.match(site.path):
                layers[match[0]] = None if match[0] in layers else site.path
        self._strays = dict(names.strays)
        for key, name in names.strays.items():
            if (match := _IN_LAYER.fullmatch(key)) and (path := layers.get(match[1])):
                self._strays.setdefault(f"{path}.{match[2]}", name)

    def _without_a_rule(self, site: Layer, role: str) -> Place | None:
        """Where quantizers put the matrices of a family that transformers keeps stacked."""
        pair = ("gate", "up") if site.gated and role != "down" else ()
        fused = [("gate_up_proj", pair)] if pair and len(site.roles_with(role)) == 2 else []
        for leaf, roles in (*((leaf, (role,)) for leaf in self._leaves[role]), *fused):
            place = Place(roles, "", interleaved=site.interleaved)
            for form in ("{}.LEAF", "LEAF.{}", "LEAFs.{}", "mlp.{}.LEAF"):
                key = f"{site.path}.{form.replace('LEAF', leaf)}.weight"
                for example in (0, site.count - 1):
                    if name := self._strays.get(key.replace("{}", str(example))):
                        return replace(place, name=_with_blank(name), first=0)
            for key in (f"{site.path}.{leaf}", f"{site.path}.{leaf}.weight"):
                if name := self._strays.get(key):
                    return replace(place, name=name, transposed=site.is_transposed(role))
        return None

    def _find(self, site: Layer, role: str) -> Place:
        if not site.is_stacked:
            found = (self._origins.get(site.key(role, index)) for index in (0, site.count - 1))
            name = next((origin.names[0] for origin in found if origin), site.key(role))
            return Place((role,), _with_blank(name), 0)
        origin, place = self._origins.get(site.key(role)), None
        if origin and origin.converter:
            place = _converted(site, role, origin)
        elif origin:
            roles, transposed = site.roles_with(role), site.is_transposed(role)
            place = Place(roles, origin.names[0], None, transposed, site.interleaved)
        missing = Place((role,), f"{site.path}.{{}}.{self._leaves[role][0]}.weight", 0)
        return place or self._without_a_rule(site, role) or missing

    def of(self, site: Layer, role: str) -> Place:
        if (site.path, role) not in self._found:
            self._found[site.path, role] = self._find(site, role)
        return self._found[site.path, role]
