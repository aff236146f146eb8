"""Times and sizes LoRA on the experts of a model of Qwen3-30B-A3B's sizes, with random weights.

python benchmarks/gpu/lora.py [--run step --run memory --run decode] [--small]

step     Forward, backward and AdamW over four layers and a small vocabulary, in turns with stock
         transformers' grouped_mm and PEFT in BF16 on the dequantized weights. The command fails if
         their gradients differ.
memory   The peak of three steps of the whole model, with gradient checkpointing, and with torch's
         allocator held to what a card of 24 GB has.
decode   `generate` of a model with the adapter and one without, in turns. Decoding's logits are
         compared with those of one pass over the whole text.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from decode import QWEN3_30B, SMALL, TOLERANCE, build, check, prompts, seconds
from torch import Tensor

import turnout
from turnout._checkpoint.projection import Projection
from turnout._generation.fusing import fuse
from turnout._model.dense import dense_weights
from turnout._model.packing import pack_linear

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
STEP_LAYERS, ROUNDS = 4, 7
GRADIENT_TOLERANCE = 0.1  # For the median expert. Rounding sends some tokens to other experts.
# The format of the dense layers, whether the adapter is float32, and the optimizer.
RECIPES = (
    ("int8", True, "Adafactor"),
    ("int4", True, "Adafactor"),
    ("int4", False, "AdamW"),
    (None, False, "Adafactor"),
    ("int4", True, "AdamW"),
)
LIMIT = 23.25 * 2**30  # What a card of 24 GB leaves beside CUDA's context.


def with_lora(model: Any, rank: int, in_float32: bool = True) -> Any:
    """Both factors are random, as after training."""
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=[], target_parameters=EXPERTS)
    with model.device:
        adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=in_float32)
    random = torch.Generator(model.device).manual_seed(0)
    for parameter in trained(adapted):
        parameter.data.normal_(0, 0.02, generator=random)
    return adapted


def trained(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def stepper(model: Any, ids: Tensor, name: str = "AdamW") -> Callable[[], float]:
    """Gives a function that takes a step, and returns its seconds."""
    options = {"fused": True} if name == "AdamW" else {}
    optimizer = getattr(torch.optim, name)(trained(model.train()), lr=1e-5, **options)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        assert loss.isfinite()  # It waits for the device.
        return time.perf_counter() - start

    return step


def gradient_error(model: Any, reference: Any, experts: int) -> float:
    """Of the worst factor, the median over its experts."""
    worst = 0.0
    own = dict(model.named_parameters())
    for name, expected in reference.named_parameters():
        if expected.requires_grad:
            found, wanted = (
                each.grad.view(experts, -1) if "lora_A" in name else each.grad.view(-1, experts).T
                for each in (own[name], expected)
            )
            errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
            worst = max(worst, float(errors.nanmedian()))
    return worst


def time_steps(fields: dict[str, Any], device: torch.device, options: Any) -> bool:
    with torch.no_grad():
        fields = fields | {"vocab_size": 1024}
        ours, stock = (build(fields, STEP_LAYERS, device, packed) for packed in (True, False))
        for name, weight in stock.named_parameters():
            if "experts" in name:
                weight.copy_(turnout.quantize(weight, "int4").dequantize())
    fuse(ours)
    stock.set_experts_implementation("grouped_mm")
    models = [with_lora(model, options.rank) for model in (ours, stock)]
    ids = prompts(ours, 1, options.tokens)
    steps = [stepper(model, ids) for model in models]
    for step in steps:
        step()
    error = gradient_error(models[0], models[1], fields["num_experts"])
    rounds = [[step() for step in steps] for _ in range(ROUNDS)]
    own, other = (1e3 * statistics.median(t) / STEP_LAYERS for t in zip(*rounds, strict=True))
    print(
        f"step of {options.tokens} tokens, ms a layer: Turnout {own:.2f}, stock {other:.2f}, "
        f"speed-up {other / own:.2f}; gradients differ by {error:.1%}"
    )
    if options.profile:
        with torch.profiler.profile() as profile:
            steps[0]()
        print(profile.key_averages().table("self_device_time_total", 45, max_name_column_width=70))
    return error < GRADIENT_TOLERANCE


def whole_model_step(
    fields: dict[str, Any], device: torch.device, options: Any, recipe: tuple[Any, bool, str]
) -> float:
    """The seconds of the third step."""
    dense, in_float32, optimizer = recipe
    with torch.no_grad():
        model = build(fields, options.layers, device, packed=True)
        for key in dense_weights(model, []) if dense else ():
            weight = Projection(turnout.quantize(model.get_parameter(key), dense))
            model.set_submodule(key.rpartition(".")[0], pack_linear(weight, model.dtype, device))
    fuse(model)
    model.gradient_checkpointing_enable()
    model = with_lora(model, options.rank, in_float32)
    step = stepper(model, prompts(model, 1, options.tokens // 2), optimizer)
    torch.cuda.empty_cache()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    return [step() for _ in range(3)][-1]


def size_steps(fields: dict[str, Any], device: torch.device, options: Any) -> bool:
    if on_gpu := device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.mem_get_info()[1])
    for recipe in RECIPES:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            last = whole_model_step(fields, device, options, recipe)
            result = (
                f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB, {last:.2f} s a step"
            )
        except torch.OutOfMemoryError:
            result = f"does not fit {LIMIT / 2**30} GiB"
        print(
            f"{options.tokens // 2} tokens, {recipe[0] or 'bfloat16'} dense layers, "
            f"{'float32' if recipe[1] else 'bfloat16'} adapter, {recipe[2]}: {result}",
            flush=True,
        )
    if on_gpu:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return True


@torch.no_grad()
def time_decoding(fields: dict[str, Any], device: torch.device, options: Any) -> bool:
    model, plain = (build(fields, options.layers, device, packed=True) for _ in range(2))
    fuse(model)
    fuse(plain)
    pair, tokens = (with_lora(model, options.rank).eval(), plain), options.tokens // 16
    errors = []
    for batch in (1, 16):
        ids = prompts(model, batch, 128)
        for each in pair:
            seconds(each, ids, 4)
        rounds = [[seconds(m, ids, tokens) - seconds(m, ids, 1) for m in pair] for _ in range(3)]
        own, other = map(statistics.median, zip(*rounds, strict=True))
        errors.append(check(model, ids)[0])
        print(
            f"batch {batch}, tokens/s: {batch * (tokens - 1) / own:.0f} with the adapter, "
            f"{batch * (tokens - 1) / other:.0f} without, {own / other:.2f} times as long; "
            f"logits differ by {errors[-1]:.1%}",
            flush=True,
        )
    return all(error < TOLERANCE for error in errors)


RUNS = {"step": time_steps, "memory": size_steps, "decode": time_decoding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run", choices=RUNS, action="append", help="all by default")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--layers", type=int, default=48, help="of the whole model")
    parser.add_argument("--tokens", type=int, default=4096, help="half for memory, 1/16 to decode")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="narrow layers, for a quick check")
    parser.add_argument("--profile", action="store_true", help="list the kernels of a step")
    options = parser.parse_args()
    device = torch.empty(0, device=options.device).device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    versions = (f"{each.__name__} {each.__version__}" for each in (torch, transformers, peft))
    print(f"{name}; {', '.join(versions)}; rank {options.rank}")
    fields = QWEN3_30B | (SMALL if options.small else {})
    if wrong := [run for run in options.run or RUNS if not RUNS[run](fields, device, options)]:
        sys.exit(f"error: wrong results from {', '.join(wrong)}")


if __name__ == "__main__":
    main()
