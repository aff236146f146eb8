"""Makes a loaded model fast, while `generate` stays transformers' own.

`fuse` changes how norms, attention functions and MoE blocks run. Within `generate`, steps of one
token a sequence go to a shadow of the model, whose attention and blocks are made for them.
"""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin

from turnout._base.collector import release_free_memory
from turnout._base.pickling import in_saved_models
from turnout._dispatch import autocast
from turnout._dispatch.registry import needs_dispatcher
from turnout._generation import blocks, limits, step_attention
from turnout._generation.attention import FastAttention, speed_up_attention
from turnout._generation.capture import turns
from turnout._generation.modules import Mixin, has_global_hooks, is_watched, mix_in
from turnout._generation.norms import fuse_norm
from turnout._generation.step import Step, Unsuitable, kind_of
from turnout._generation.step_attention import Shared
from turnout._generation.step_cache import why_unsuitable
from turnout._generation.step_model import StepModel
from turnout._offload.experts import OffloadedExperts
from turnout._parallel.expert_parallel import ExpertParallel

log = logging.getLogger("turnout")

_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def is_captured(device: torch.device) -> bool:
    return device.type == "cuda"


def _why_eager(model: Any, modules: dict[str, nn.Module], inputs: dict[str, Any]) -> str | None:
    config = model.config.get_text_config(decoder=True)
    if not any(isinstance(module, FastAttention) for module in modules.values()):
        return "its attention is not of the kind that transformers lets others replace"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"attn_implementation is {config._attn_implementation!r}"
    for name in _OUTPUTS:
        if inputs.get(name) or getattr(config, name, False):
            return f"{name} is set"
    for name, value in inputs.items():
        if not isinstance(value, Tensor | Cache | int | None):
            return f"its input {name} is a {type(value).__name__}"
    if model.training or autocast.is_on() or needs_dispatcher() or has_global_hooks():
        return "it is in training mode, or under autocast, a tracer or a global hook"
    for path, module in modules.items():
        if is_watched(module):
            return f"{path or 'the model'} has a hook, or a forward of its own"
        if isinstance(module, ExpertParallel) and is_captured(model.device):
            return "its experts are spread over several ranks"
    return None


# For each model, by the kinds of its modules: what `Step` has tried, and what was logged.
_history: WeakKeyDictionary[nn.Module, dict[Any, set[Any]]] = WeakKeyDictionary()


class _Generation:
    """Sees each forward pass of one call of `generate`."""

    def __init__(self, model: Any) -> None:
        self.model, self.new_tokens = model, 0
        self.shape: tuple[int, int] | None = None  # Sequences and tokens, for an error's message.
        self._cache: Any = None
        self._step: Step | None = None
        self._schedule = next(
            (each.schedule for each in model.modules() if isinstance(each, OffloadedExperts)), None
        )
        self.finish_step: Callable[[], None] = lambda: None
        self._is_eager = self._has_run = False

    def add_criterion(self, criteria: list[Any]) -> None:
        """Offloaded experts may fail while the host queues the sampling of their step.

        `generate` consults its stopping criteria after that, but before it streams the token.
        """

        def never(*_: Any, **__: Any) -> bool:
            self.finish_step()
            return False

        if self._schedule is not None:
            criteria.append(never)

    def release(self) -> None:
        if self._step is not None:
            self._step.cache.release()
        self._step = None

    def _start(self, inputs: dict[str, Any]) -> Step:
        model, modules = self.model, dict(self.model.named_modules())
        if why := why_unsuitable(self._cache) or _why_eager(model, modules, inputs):
            raise Unsuitable(why)
        if self._schedule is not None:
            self._schedule.claim_cpus()
        is_fixed = is_captured(model.device)
        compiles = is_fixed and model.compiles_layers
        own = StepModel(model, self._cache, is_fixed)
        if compiles and not own.has_step_layers:
            self._log(
                "compiles no layer, since its layers or their attention have a form of their own"
            )
        kinds = model.device, model.dtype, compiles, *map(type, modules.values())
        tried = _history.setdefault(model, {}).setdefault(kinds, set())
        return Step(own, own.cache, inputs, self.new_tokens - 1, tried, compiles)

    def _log(self, message: str) -> None:
        """On a GPU the loss is large, so the first time is a warning."""
        logged = _history.setdefault(self.model, {}).setdefault("logged", set())
        warns = is_captured(self.model.device) and message not in logged
        logged.add(message)
        log.log(
            logging.WARNING if warns else logging.INFO, "%s %s", type(self.model).__name__, message
        )

    def forward(self, inputs: dict[str, Any]) -> Any:
        """The outputs, or None where the model's own forward pass is to run."""
        self.finish_step()
        cache = next((value for value in inputs.values() if isinstance(value, Cache)), None)
        ids = inputs.get("input_ids")
        is_step = self.shape is not None and ids is not None and ids.shape[1] == 1
        given = inputs.get("inputs_embeds") if ids is None else ids
        if given is not None:
            before = self.shape[1] if self.shape and cache is not None else 0
            self.shape = len(given), before + given.shape[1]
        if not is_step:
            self.release()
            limits.check_prompt(self.model, inputs, cache)
        if not is_step or self._cache is None:  # Some models make their cache themselves.
            self._cache = cache
        if not self._is_eager and (cache is None or given is None) and self._has_run:
            self._log("decodes on the slower eager path, since it has no cache, or has an encoder")
            self._is_eager = True
        self._has_run = True
        if not is_step or self._is_eager or cache is not self._cache:
            return None
        if self._step is not None and self._step.kind != kind_of(inputs):
            self.release()
        try:
            self._step = self._step or self._start(inputs)
            if self._schedule is None:
                return self._step(inputs)
            with self._schedule.step() as self.finish_step:
                outputs = self._step(inputs)
                self._schedule.blank_if_failed(outputs.logits)
            return outputs
        except Unsuitable as why:
            self._log(f"decodes on the slower eager path, since {why}")
        self.release()
        self._is_eager = True
        return None


_running: ContextVar[_Generation | None] = ContextVar("generation", default=None)


@in_saved_models
class FastGeneration(Mixin):
    compiles_layers = False

    def __call__(self: Any, *arguments: Any, **named: Any) -> Any:
        running = None if arguments or torch.compiler.is_compiling() else _running.get()
        if running is None or running.model is not self:
            return self.stock.__call__(self, *arguments, **named)
        turns.stop_sampling()
        if (outputs := running.forward(named)) is None:
            outputs = self.stock.__call__(self, **named)
        turns.start_sampling()
        return outputs

    def _validate_generated_length(self: Any, config: Any, length: int, *rest: Any) -> None:
        """The first place where `generate` knows how many tokens it may write."""
        self.stock._validate_generated_length(self, config, length, *rest)
        if (running := _running.get()) is not None and running.model is self:
            running.new_tokens = config.max_length - length

    def _get_stopping_criteria(self: Any, *arguments: Any, **named: Any) -> Any:
        criteria = self.stock._get_stopping_criteria(self, *arguments, **named)
        if (running := _running.get()) is not None and running.model is self:
            running.add_criterion(criteria)
        return criteria

    @functools.wraps(GenerationMixin.generate, assigned=("__doc__",))
    def generate(self: Any, *arguments: Any, **named: Any) -> Any:
        running = _Generation(self)
        restore = limits.restorer(next((v for v in named.values() if isinstance(v, Cache)), None))
        token = _running.set(running)
        try:
            outputs = self.stock.generate(self, *arguments, **named)
            running.finish_step()
            return outputs
        except (RuntimeError, MemoryError) as error:
            if not limits.is_out_of_memory(error):
                raise
            cause = str(error).partition(" GPU ")[0]
        finally:
            _running.reset(token)
            turns.stop_sampling()
            running.release()
        # Out here the first error is gone, and with it the frames that held the memory.
        shape = running.shape
        del running, token
        restore()
        raise limits.memory_error(self, shape, cause)


@torch.no_grad()
def fuse(model: Any, compile: bool = False) -> str:
    """Changes the model in place, and says what of it was fused."""
    counts: Counter[str] = Counter()
    for module in list(model.modules()):
        counts["norms"] += fuse_norm(module)
        speed_up_attention(module)
        if "q_proj" in module._modules:  # This also joins q, k and v.
            counts["attention layers"] += bool(step_attention.for_decoding(module, Shared()))
            if model.device.type == "cpu":
                release_free_memory()  # Where they lay before.
        elif blocks.form_of(module):
            mix_in(module, blocks.FusedBlock)
            counts["MoE blocks"] += 1
    if model.can_generate():
        mix_in(model, FastGeneration)
        model.compiles_layers = compile
        if isinstance(own := vars(model).get("generate"), functools.partial):
            vars(model)["generate"] = functools.partial(
                FastGeneration.generate, model, **own.keywords
            )
    return "fused " + (", ".join(f"{n} {kind}" for kind, n in counts.items() if n) or "nothing")
