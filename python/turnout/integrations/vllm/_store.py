"""A layer's packed experts, held in parameters of one of vLLM's modules.

vLLM sleeps, offloads and balances load by moving parameters, each with a row for each expert. New
weights are written to the same addresses, which its CUDA graphs have captured.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.reload.lifecycle import weight_update_active
from vllm.utils.torch_utils import get_accelerator_view_from_cpu_tensor

from turnout._checkpoint import CheckpointError
from turnout._layers.moe import Experts
from turnout._model.packing import RoutedExperts, StagedExperts
from turnout._parallel.split import split_down
from turnout._weights.formats import FLOAT_FORMATS
from turnout._weights.packed import unpack
from turnout.integrations.vllm._declared import Declared
from turnout.integrations.vllm._reading import (
    BATCH_BYTES,
    OPTIONAL,
    Batch,
    Raw,
    Reader,
    bytes_of,
    kind_of,
    packed_in,
)

# The largest buffers have vLLM's names, by which --cpu-offload-params selects them.
_NAMES = {"_up": "w13_weight", "up._weight": "w13_weight"}
_NAMES |= {"_down": "w2_weight", "down._weight": "w2_weight"}
# Where the config does not say, memory is first set aside for the smallest format.
_SMALLEST = Declared(format="int4", group_size=128)


def _described(part: nn.Module) -> str:
    spec = next(iter(packed_in(part)[0]._layouts.values())).specs[0]
    extras = [name for name, _ in part.named_buffers() if name not in _NAMES]
    extras += ["zero points"] * spec.has_zeros + [f"{spec.scale_type} scales"]
    return f"{spec.format} in groups of {spec.group_size or 'a row'}, with {', '.join(extras)}"


class Store:
    def __init__(self, owner: nn.Module, reader: Reader, declared: Declared | None) -> None:
        self.reader, self._owner, self._declared = reader, owner, declared
        self._experts: RoutedExperts | None = None
        self.fused: Experts | None = None  # If all the experts are in one.
        self._slots: list[tuple[dict[str, Any], str, str]] = []  # Buffers, key, parameter.
        self._places: dict[int, tuple[int, int]] = {}  # Each expert's part and row.
        self._needed: dict[int, dict[str, set[str]]] = {}  # Its suffixes, by role.
        self._arrived: dict[int, Raw] = defaultdict(dict)
        self._complete: set[int] = set()  # Those of them that lack nothing.
        self._written = 0  # In this update.
        self._is_deferring = False
        vars(owner)["_skip_layerwise_reload"] = True
        for name, buffer in reader.stand_in(declared or _SMALLEST, 0).named_buffers():
            if name in _NAMES:
                self._parameter(_NAMES[name], reader.shapes.count, buffer)

    def _parameter(self, name: str, count: int, like: Tensor) -> Tensor:
        """With `count` rows like those of `like`. One that vLLM has offloaded stays so."""
        shape, held = (count, *like.shape[1:]), self._owner._parameters.get(name)
        if held is None:
            held = nn.Parameter(like.new_empty(shape), requires_grad=False)
            self._owner.register_parameter(name, held)
        elif held.shape != shape:
            held.data = held.new_empty(0)
            if getattr(held, "_vllm_is_uva_offloaded", False):
                host = torch.empty(shape, dtype=like.dtype, device="cpu", pin_memory=True)
                held.data = get_accelerator_view_from_cpu_tensor(host)
            else:
                held.data = held.new_empty(shape)
        return held

    def _adopt(self, batches: list[Batch]) -> None:
        """Makes the parameters, and the modules that run on them, from the first load."""
        kinds: dict[Hashable, list[Batch]] = defaultdict(list)
        for batch in batches:
            kinds[kind_of(batch[0])].append(batch)
        count, parts = self.reader.shapes.count, []
        table = torch.full((len(kinds), count + 1), -1, dtype=torch.int32, device="cpu")
        for number, alike in enumerate(kinds.values()):
            part, ids = alike[0][0], sorted(index for _, ids in alike for index in ids)
            self._places |= {index: (number, row) for row, index in enumerate(ids)}
            table[number, ids] = torch.arange(len(ids), dtype=torch.int32, device="cpu")
            for path, buffer in part.named_buffers():
                name = self._name(number, path)
                self._parameter(name, len(ids), buffer)
                module, _, key = path.rpartition(".")
                self._slots.append((part.get_submodule(module)._buffers, key, name))
            for batch in alike:
                self._copy(*batch)
            for packed in packed_in(part):
                for key, layout in list(packed._layouts.items()):
                    packed._set_packed(key, packed._packed(key), layout.changed(experts=len(ids)))
            if isinstance(part, StagedExperts):
                part.num_experts = len(ids)
            parts.append(part)
        self._experts = RoutedExperts(parts, table.to(self.reader.device) if parts[1:] else None)
        self.fused = parts[0] if len(parts) == 1 and isinstance(parts[0], Experts) else None
        self.bind()

    @staticmethod
    def _name(part: int, path: str) -> str:
        return (
            _NAMES[path]
            if not part and path in _NAMES
            else f"turnout{part}_{path.replace('.', '_')}"
        )

    def _copy(self, packed: nn.Module, ids: list[int]) -> None:
        places = [self._places[index] for index in ids]
        part, first = places[0]
        is_one_run = places == [(part, first + offset) for offset in range(len(ids))]
        runs = [(0, len(ids))] if is_one_run else [(start, 1) for start in range(len(ids))]
        for path, buffer in packed.named_buffers():
            for start, length in runs:
                part, row = places[start]
                held = self._owner.get_parameter(self._name(part, path))
                held.data[row : row + length] = buffer[start : start + length]

    def bind(self) -> None:
        """Before each call, since vLLM's offloading without UVA swaps the parameter objects."""
        parameters = self._owner._parameters
        for buffers, key, name in self._slots:
            buffers[key] = parameters[name]

    def kinds(self) -> list[Hashable]:
        return [] if self._experts is None else list(map(kind_of, self._experts.parts))

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, out: Tensor | None
    ) -> Tensor:
        assert self._experts is not None
        self.bind()
        if self.fused is not None:
            return self.fused.forward(x, ids, weights, expert_map, out)
        if expert_map is not None:
            inside = ids.long().clamp(0, len(expert_map) - 1)
            ids = expert_map[inside].masked_fill(inside != ids, -1)
        y = self._experts.forward(x, ids, weights)
        return y if out is None else out.copy_(y)

    def receive(self, index: int, role: str, suffix: str, tensor: Tensor) -> None:
        """Takes a whole tensor of the checkpoint."""
        if self._experts is None:  # vLLM's default loader has only mapped it from the file.
            self._arrived[index].setdefault(role, {})[suffix] = tensor.cpu()
            return
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
            raise CheckpointError(
                f"{self.reader.stem(index, role)}.{suffix} has no values, as under use_load_plan, "
                "but --quantization turnout packs whole tensors; send them without a plan"
            )
        raw = self._arrived[index]
        raw.setdefault(role, {})[suffix] = tensor.detach().clone()  # Senders reuse their buffers.
        if all(raw.get(role, {}).keys() >= each for role, each in self._needed[index].items()):
            self._complete.add(index)
            is_last = self._written + len(self._complete) >= self.reader.shapes.count
            if is_last or len(self._complete) * bytes_of(raw) >= BATCH_BYTES:
                self._write(self._complete)
        self._settle()

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Around a call that may bring many tensors."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
        self._settle()

    def _settle(self) -> None:
        """Outside an update that vLLM will finish, what has come takes effect at once."""
        if self._experts is not None and not (self._is_deferring or weight_update_active()):
            self._write(self._complete | self._completed_with_held())
            self._written = 0

    def _completed_with_held(self) -> set[int]:
        """As in vLLM, a 16-bit expert keeps those of its tensors that an update leaves out."""
        experts = self.fused
        if experts is None or experts._layouts["_up"].specs[0].format not in FLOAT_FORMATS:
            return set()
        ids = self._arrived.keys() - self._complete
        ids = {index for index in ids if self._needed[index]["down"] <= {"weight", "bias"}}
        for index in ids:
            for role, held in self._held(experts, index):
                self._arrived[index][role] = held | self._arrived[index].get(role, {})
        return ids

    def _held(self, experts: Experts, index: int) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """A 16-bit expert as a file would have it, with zeros for the other ranks' channels."""
        reader = self.reader
        self.bind()
        for key, roles in experts._projections.items():
            data = experts.get_buffer(key)[index, None].to(reader.device)
            for role, stack in zip(roles, unpack(data, experts._layouts[key]), strict=True):
                assert isinstance(stack, Tensor)
                weight, is_down = stack.new_zeros(reader.shapes.shape(role)), role == "down"
                channels = split_down(weight if is_down else weight.T, 1, reader.rank, reader.size)[
                    0
                ]
                share, every = slice(channels.start, channels.stop), slice(None)
                weight[(every, share) if is_down else share] = stack[0]
                tensors = {"weight": weight}
                if "bias" in self._needed[index][role]:
                    tensors["bias"] = weight.new_zeros(len(weight))
                    if (biases := experts._buffers[f"{role}_bias"]) is not None:
                        tensors["bias"][every if is_down else share] = biases[index]
                yield role, tensors

    def _write(self, ids: Iterable[int]) -> None:
        assert self._experts is not None
        arrived = {index: self._arrived.pop(index) for index in ids}
        self._complete -= arrived.keys()
        self._written += len(arrived)
        for packed, batch in self.reader.pack(arrived):
            for number, index in {self._places[index][0]: index for index in batch}.items():
                if kind_of(packed) != kind_of(held := self._experts.parts[number]):
                    raise CheckpointError(
                        f"the new {self.reader.stem(index, 'up')} is {_described(packed)}, but the "
                        f"model holds {_described(held)}; start vLLM from the new checkpoint"
                    )
            self._copy(packed, batch)

    def fill_with_dummies(self) -> None:
        assert self._declared is not None
        self.reader.scale_type, ids = self._declared.scale_type, range(self.reader.shapes.count)
        suffixes = {*self._declared.suffixes, *["bias"] * self.reader.shapes.has_bias}
        self._needed = dict.fromkeys(ids, dict.fromkeys(self.reader.shapes.roles, suffixes))
        expert = self.reader.stand_in(self._declared, 1e-3)  # As vLLM's own dummy weights.
        self._adopt([(expert, [index]) for index in ids])

    def discard(self) -> None:
        """Forgets what has come and is not yet written."""
        self._arrived.clear()
        self._complete.clear()
        self._written = 0

    def finish(self) -> None:
        """Ends a load or an update. It raises for an expert that has come only in part."""
        if self._experts is None:
            arrived = {index: self._arrived[index] for index in range(self.reader.shapes.count)}
            for index, raw in arrived.items():
                self._needed[index] = {role: raw[role].keys() - {"weight_shape"} for role in raw}
            self._adopt(list(self.reader.pack(arrived)))
        else:
            self._completed_with_held()
            self._write([index for index in self._arrived if not self._is_leftover(index)])
        self.discard()

    def _is_leftover(self, index: int) -> bool:
        """Tensors that are not needed may come after their expert has been written."""
        raw, needed = self._arrived[index], self._needed[index]
        return all(raw[role].keys() <= OPTIONAL - needed[role] for role in raw)
