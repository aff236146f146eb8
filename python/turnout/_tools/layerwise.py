"""Runs a checkpoint's model in float32, holding one layer's dense weights and one expert at a time.

Every input must pass a layer before the next layer is read. Families hand their layers all kinds of
state, so the model's own `forward` runs for each input, on a thread that pauses before each layer.
Only one thread runs at a time.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread, current_thread
from typing import Any

import torch
from torch import Tensor, nn

from turnout._checkpoint.projection import Projection
from turnout._model import packing, skeleton
from turnout._model.checkpoint import Checkpoint
from turnout._model.sites import Expert, Site
from turnout._tools.visits import Visit, visit_experts

_WINDOWS_A_READ = 32  # Each has a thread while the weights are read.

# Takes a value from each paused pass, and gives each its reply, if they need any.
Action = Callable[[list[Any]], Sequence[Any] | None]


class _Cancelled(BaseException):
    pass


class _Pass(Thread):
    """A call that can pause at any depth. `action` is what it waits for, or None at its end."""

    def __init__(self, call: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self._call = call
        self._requests: SimpleQueue[tuple[Action | None, Any]] = SimpleQueue()
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self.action: Action | None = None
        self.value: Any = None
        self.start()

    def run(self) -> None:
        try:
            self._wait()
            with torch.no_grad():
                self._requests.put((None, self._call()))
        except BaseException as error:
            self._requests.put((None, error))

    def _wait(self) -> Any:
        if (reply := self._replies.get()) is _Cancelled:
            raise _Cancelled
        return reply

    @staticmethod
    def pause(action: Action, value: Any = None) -> Any:
        own = current_thread()
        assert isinstance(own, _Pass)
        own._requests.put((action, value))
        return own._wait()

    def resume(self, reply: Any) -> None:
        self._replies.put(reply)
        self.action, self.value = self._requests.get()
        if isinstance(self.value, BaseException):
            raise self.value

    def cancel(self) -> None:
        self._replies.put(_Cancelled)
        self.join()


def _in_step(calls: Sequence[Callable[[], Any]]) -> Generator[Any, None, None]:
    """Each call's result. The last stretch of a call runs only when its result is asked for."""
    passes = [_Pass(call) for call in calls]
    try:
        replies: Sequence[Any] | None = None
        while True:
            for index, each in enumerate(passes):
                each.resume(None if replies is None else replies[index])
                if each.action is not passes[0].action:
                    raise ValueError("the model's layers depend on its input, so it must fit whole")
                if each.action is None:
                    yield each.value
                    each.value = None
            if passes[0].action is None:
                return
            replies = passes[0].action([each.value for each in passes])
    finally:
        for each in passes:
            each.cancel()


class _PausingExperts(nn.Module):
    def __init__(self, action: Action) -> None:
        super().__init__()
        self.action = action

    def forward(self, *routes: Tensor) -> Any:
        return _Pass.pause(self.action, routes)


class Layerwise:
    """`on_experts(site, x, ids, visits)` sees each layer's experts run on all inputs at once."""

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        read_expert: Callable[[Site, int], Expert] | None = None,
        on_experts: Callable[[Site, Tensor, Tensor, Iterator[Visit]], None] = lambda *_: None,
    ) -> None:
        self._checkpoint = checkpoint = Checkpoint(folder, dtype=torch.float32)
        self._device, self._on_experts = device, on_experts
        self._read_expert = read_expert or checkpoint.read_expert
        self.model = model = checkpoint.model
        checkpoint.check_sizes()
        skeleton.compute_tables(checkpoint.config_file, model, checkpoint.tensors)
        for key, buffer in list(model.named_non_persistent_buffers()):
            self._set(key, buffer.to(device))
        for site in checkpoint.sites:
            part = _PausingExperts(partial(self._run_experts, site))
            packing.install(model, site, packing.RoutedExperts([part], None))
        for path, source in checkpoint.tied_sites.items():
            packing.share_experts(model, path, source)
        layers: dict[str | None, list[str]] = {None: []}
        for key in checkpoint.others:
            layers.setdefault(self._layer_of(key), []).append(key)
        self._held: list[str] = []
        self._load(layers.pop(None))
        for layer, keys in layers.items():
            hook = partial(self._pause_before, partial(self._enter_layer, keys))
            model.get_submodule(layer).register_forward_pre_hook(hook, prepend=True)

    def _layer_of(self, key: str) -> str | None:
        """The outermost item of a list of modules that holds this tensor."""
        names = key.split(".")
        for end in range(1, len(names) - 1):
            if isinstance(self.model.get_submodule(".".join(names[:end])), nn.ModuleList):
                return ".".join(names[: end + 1])
        return None

    def _set(self, key: str, value: Tensor) -> None:
        path, _, leaf = key.rpartition(".")
        owner = self.model.get_submodule(path)
        setattr(owner, leaf, nn.Parameter(value, False) if leaf in owner._parameters else value)

    def _load(self, keys: list[str]) -> None:
        checkpoint, values = self._checkpoint, dict[str, Tensor]()
        for key in keys:
            source = key if checkpoint.has(key) else checkpoint.tied_to(key) or key
            if source not in values:
                value = checkpoint.read_other(source)
                value = value.dequantize() if isinstance(value, Projection) else value
                values[source] = value.to(self._device, checkpoint.others[key].dtype)
            self._set(key, values[source])

    def _enter_layer(self, keys: list[str], _: list[Any]) -> None:
        for key in self._held:
            self._set(key, self._checkpoint.others[key])
        self._load(keys)
        self._held = keys

    @staticmethod
    def _pause_before(action: Action, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        _Pass.pause(action, arguments)

    def _run_experts(self, site: Site, routes: list[tuple[Tensor, ...]]) -> Sequence[Tensor]:
        x, ids, weights = map(torch.cat, zip(*routes, strict=True))
        y = torch.zeros_like(x)
        visits = visit_experts(site, partial(self._read_expert, site), x, ids, weights, y)
        self._on_experts(site, x, ids, visits)
        for _ in visits:
            pass
        return torch.split(y, [len(each[0]) for each in routes])

    def watch(self, path: str, on_input: Callable[[Tensor], None]) -> None:
        """`on_input` gets the rows that a linear layer reads, from all inputs at once."""

        def action(arguments: list[tuple[Tensor, ...]]) -> None:
            on_input(torch.cat([each[0].flatten(0, -2) for each in arguments]))

        hook = partial(self._pause_before, action)
        self.model.get_submodule(path).register_forward_pre_hook(hook)

    def _call(self, ids: Tensor) -> Any:
        ids = ids.to(self._device)
        decoder = {"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {}
        return self.model(input_ids=ids, use_cache=False, **decoder)

    def outputs(self, batches: Sequence[Tensor]) -> Generator[Any, None, None]:
        """The model's output for each batch of token ids. The weights are read once."""
        return _in_step([partial(self._call, ids) for ids in batches])


def reference_logits(
    folder: Path, windows: Sequence[Tensor], device: torch.device
) -> Iterator[Tensor]:
    """Of a checkpoint's weights in float32, layer by layer, for each window."""
    model = Layerwise(folder, device)
    for first in range(0, len(windows), _WINDOWS_A_READ):
        with closing(model.outputs(windows[first : first + _WINDOWS_A_READ])) as outputs:
            yield from (output.logits for output in outputs)
