"""Hooks Turnout into transformers and PEFT without importing them, which is slow."""

import functools
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from turnout._layers.moe import without_packed_state


def _forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    from turnout.integrations._stock import forward

    return forward(module, hidden_states, top_k_index, top_k_weights)


def _register_forward(module: ModuleType) -> None:
    if hasattr(module, "ExpertsInterface"):
        module.ExpertsInterface.register("turnout", _forward)


def _ignores_the_option(model: Any, model_class: type) -> bool:
    """Whether a model has experts of its own making, as Llama 4 and Switch do.

    A model without experts accepts the option, because it may be a part of one that has them.
    """
    home = type(model).__module__
    return not model._can_set_experts_implementation() and any(
        isinstance(each, type)
        and each.__module__ == home
        and not issubclass(each, model_class)
        and re.search(r"(Experts|MoE|Moe)(Block)?$", name)
        for name, each in getattr(sys.modules.get(home), "__dict__", {}).items()
    )


def _refuse_where_ignored(module: ModuleType) -> None:
    model_class = module.PreTrainedModel
    stock = getattr(model_class, "get_correct_experts_implementation", None)
    if stock is None:
        return

    @functools.wraps(stock)
    def checked(self: Any, requested_experts: str | None) -> Any:
        if requested_experts == "turnout" and _ignores_the_option(self, model_class):
            raise ValueError(
                f'{type(self).__name__} would ignore experts_implementation="turnout", because its '
                "experts do not take that option; leave it out, and for Llama 4 or Switch use "
                "turnout.from_pretrained or turnout.integrations.transformers.replace_experts"
            )
        return stock(self, requested_experts)

    model_class.get_correct_experts_implementation = checked


def _is_packed(model: Any) -> bool:
    packing = sys.modules.get("turnout._model.packing")  # Without it, nothing has been packed.
    return packing is not None and any(isinstance(m, packing.Replacement) for m in model.modules())


def _serve_packed_models(model_class: Any) -> None:
    """Other models save and load as before.

    A layer does not know which models contain it, and transformers writes its first files before it
    asks the layers for their state. So these methods are patched into `PreTrainedModel`.
    """
    stock_save, stock_load = model_class.save_pretrained, model_class.load_state_dict

    @functools.wraps(stock_save)
    def save(self: Any, *arguments: Any, **options: Any) -> Any:
        if getattr(self, "_hf_peft_config_loaded", False):  # It writes only the adapter.
            return without_packed_state()(stock_save)(self, *arguments, **options)
        if not _is_packed(self):
            return stock_save(self, *arguments, **options)
        from turnout._model.saving import save_pretrained

        return save_pretrained(self, *arguments, **options)

    @functools.wraps(stock_load)
    def load(self: Any, *arguments: Any, **options: Any) -> Any:
        if not _is_packed(self) or hasattr(self, "peft_config"):
            return stock_load(self, *arguments, **options)
        from turnout._model.updating import load_state_dict

        return load_state_dict(self, stock_load, *arguments, **options)

    model_class.save_pretrained, model_class.load_state_dict = save, load
    model_class.load_adapter = without_packed_state()(model_class.load_adapter)


def _patch_models(module: ModuleType) -> None:
    _refuse_where_ignored(module)
    _serve_packed_models(module.PreTrainedModel)


def _serve_lora(module: ModuleType) -> None:
    """PEFT has no table of targets, so its search for them is patched."""
    stock = module.LoraModel.inject_adapter

    @functools.wraps(stock)
    def inject(self: Any, model: Any, adapter_name: str, *arguments: Any, **options: Any) -> Any:
        if not _is_packed(model):
            return stock(self, model, adapter_name, *arguments, **options)
        from turnout.integrations.peft import like_stock

        with like_stock(model, self.peft_config[adapter_name]):
            return stock(self, model, adapter_name, *arguments, **options)

    module.LoraModel.inject_adapter = inject


def _spare_packed_weights(module: ModuleType) -> None:
    for name in ("save_pretrained", "load_adapter"):
        setattr(module.PeftModel, name, without_packed_state()(getattr(module.PeftModel, name)))


_HOOKS = {
    "peft.peft_model": _spare_packed_weights,
    "peft.tuners.lora.model": _serve_lora,
    "transformers.integrations.moe": _register_forward,
    "transformers.modeling_utils": _patch_models,
}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _HOOKS[self.name](module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _HOOKS else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def register() -> None:
    """Hooks into each module now if transformers has loaded it, and otherwise when it does."""
    for name in _HOOKS.keys() & sys.modules.keys():
        _HOOKS[name](sys.modules[name])
    sys.meta_path.insert(0, _Finder())
