"""`turnout bench`."""

from __future__ import annotations

import importlib.util
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from turnout import _native
from turnout._base.devices import default_device, has_fp8
from turnout._base.saving import is_writable, save_file
from turnout._bench import cases, catalog, peers, roofline, summary
from turnout._bench.baseline import NAME as BASELINE
from turnout._bench.cases import Request
from turnout._bench.catalog import Case
from turnout._bench.running import reason
from turnout._bench.spec import LayerSpec

_ROW = "{:<15}{:>7}  {:<8}{:>11}{:>13}{:>7}{:>8}  {}"


def split_list(values: list[str] | None) -> list[str]:
    """The distinct items of an option that may be repeated, or hold a list with commas."""
    return list(dict.fromkeys(item.strip() for value in values or [] for item in value.split(",")))


def parse_tokens(values: list[str]) -> list[int]:
    for value in values:
        if not value.isdecimal() or int(value) == 0:
            raise ValueError(f"--tokens {value} is not a batch size; use a whole number from 1 up")
    return list(dict.fromkeys(map(int, values)))


def parse_device(name: str | None) -> torch.device:
    """A device that Turnout runs on: the one named, or else the default one."""
    if not name:
        return default_device()
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (name == "cuda" or index.isdecimal()):
        raise ValueError(f"--device {name} is not known; use cpu, cuda or cuda:N")
    if int(index or 0) >= (found := torch.cuda.device_count()):
        raise ValueError(f"--device {name} is not there, as torch sees {found} GPUs; use cpu")
    device = torch.device("cuda", int(index or 0))
    try:
        _native.describe(device)
    except (RuntimeError, ValueError) as failure:
        raise ValueError(f"{failure}; --device cpu runs without it") from failure
    return device


def _check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Refuses now what would otherwise fail after the measurements."""
    for option, path in (("--json", json_path), ("--plot", plot_path)):
        if path and not is_writable(path):
            raise ValueError(
                f"{option} {path} cannot be written; name a file that you may write, in an "
                "existing folder"
            )
    if plot_path is None:
        return
    if json_path and json_path.resolve() == plot_path.resolve():
        raise ValueError(f"--json and --plot both name {plot_path}; give each a file of its own")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; run: pip install matplotlib")
    from turnout._bench.plot import file_types

    if plot_path.suffix[1:].lower() not in file_types():
        raise ValueError(f"--plot {plot_path} must end in one of .{', .'.join(file_types())}")


def choose_layers(
    layers: list[str],
    models: list[str],
    formats: list[str],
    computes: list[str],
    routings: list[str],
    standard: bool,
) -> tuple[list[LayerSpec], list[str]]:
    """The layers and routings that the options ask for. No layers, if they name none."""
    given = {"--model": models, "--format": formats, "--compute": computes, "--routing": routings}
    from_logits = [option for option, values in given.items() if values] + ["--all"] * standard
    if not from_logits:
        return catalog.find_layers(layers), [catalog.MODEL_ROUTING]
    if layers:
        raise ValueError(
            f"--layer {layers[0]} has its own shape, format and routing, but {from_logits[0]} "
            "asks for cases from logits; give only one of the two"
        )
    catalog.check_names("--routing", routings, catalog.ROUTINGS)
    formats = formats or ([] if standard or computes else ["bf16", "int4"])
    pairs = catalog.choose_pairs(formats, computes, standard)
    models = models or list(catalog.STANDARD_MODELS[: None if standard else 1])
    return catalog.layers_from_logits(models, pairs), routings or ["uniform"]


def _heading(spec: LayerSpec) -> str:
    shape = spec.shape
    traits = {
        "from logits": spec.from_logits,
        f"{spec.routing.scoring} routing": not spec.from_logits,
        f"{spec.routing.num_groups} groups of experts": spec.routing.num_groups > 1,
        "gated " * spec.shared_gate + "shared expert": spec.shared,
        "biases, clamped SwiGLU": spec.oai,
        "zero points": spec.zero_points,
    }
    return (
        f"\n{spec.name}: {shape.top_k} of {shape.experts} experts, {shape.hidden} x {shape.inner}, "
        f"{', '.join(trait for trait, has in traits.items() if has)}\n"
    ) + _ROW.format(
        "format/compute", "tokens", "routing", "µs", "roofline µs", "ratio", "error", ""
    )


def _row(case: Case, baseline_us: float | None) -> str:
    figures = ["-"] * 4
    if case.us and case.floor_us:
        figures[:3] = f"{case.us:,.1f}", f"{case.floor_us:,.1f}", f"{case.us / case.floor_us:.2f}"
    if case.rel_err is not None:
        figures[3] = f"{case.rel_err:.2%}"
    note = f"{case.impl} {case.config}" if case.config else case.impl
    if case.untested:
        note += f" untested: {case.error}"
    elif case.error:
        note += f" FAILED: {case.error}"
    elif case.us and baseline_us:
        note += f", {baseline_us / case.us:.2f}x"
    return _ROW.format(f"{case.format}/{case.compute}", case.tokens, case.routing, *figures, note)


def _print_peaks(request: Request) -> None:
    device = request.device
    computes = dict.fromkeys(
        ["bf16"] * request.baseline + [spec.compute for spec in request.layers]
    )
    rates = (f"{c} {roofline.operations_per_second(device, c) / 1e12:,.2f} TOP/s" for c in computes)
    bandwidth = roofline.read_bytes_per_second(device) / 1e9
    print(f"peaks: read {bandwidth:,.0f} GB/s, {', '.join(rates)}", flush=True)


def _print_means(done: list[Case]) -> None:
    if between_us := next((case.between_us for case in done if case.between_us), None):
        print(f"\nThe {between_us} µs of an ordinary kernel before each layer were subtracted.")
    for table in summary.tables(done):
        print()
        for label, *figures in table:
            print(f"{label:<{len(table[0][0])}}" + "".join(f"{text:>14}" for text in figures))


def _choose_peers(names: list[str], baseline: bool, layers: list[LayerSpec]) -> list[str]:
    pairs = {spec.pair for spec in layers}
    wanted = names or list(peers.PEERS) * baseline
    return [name for name, peer in peers.PEERS.items() if name in wanted and pairs & {*peer.pairs}]


def _load_peers(names: list[str], device: torch.device) -> list[str]:
    """Prints each peer's version, or why it is untested, and returns those that can run."""
    loaded = []
    for name in names:
        peer = peers.PEERS[name]
        try:
            if device.type != peer.device_type:
                raise ValueError(f"it does not run on {device.type}")
            state = peer.load()
            loaded.append(name)
        except Exception as failure:  # A build for another torch or CUDA fails in many ways.
            state = f"untested: {reason(failure)}"
        print(f"peer {name}: {state}", flush=True)
    return loaded


def _as_json(done: list[Case]) -> bytes:
    lines = ",\n".join(json.dumps(case.record()) for case in done if not case.untested)
    return f"[\n{lines}\n]\n".encode()


def _save_json(done: list[Case], path: Path) -> None:
    try:
        save_file(path, _as_json(done))
    except OSError as failure:
        print(_as_json(done).decode(), end="", file=sys.stderr)
        raise OSError(f"{failure}; its cases are printed above") from failure


def _run(request: Request, new_json: Path | None) -> list[Case]:
    """`new_json` gets each case as it is measured, so that a run that is stopped keeps them."""
    console = Console(highlight=False, soft_wrap=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    # Redrawn only between measurements: a thread that animates would disturb them.
    progress = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    done: list[Case] = []
    baselines: dict[tuple[str, int, str], float | None] = {}
    with progress:
        task = progress.add_task("", total=request.case_count)
        for case in cases.run(
            request, lambda s: progress.update(task, description=s, refresh=True)
        ):
            if not done or done[-1].model != case.model:
                console.out(_heading(next(s for s in request.layers if s.name == case.model)))
            batch = (case.model, case.tokens, case.routing)
            console.out(_row(case, baselines.get(batch)))
            if case.impl == BASELINE and not case.error:
                baselines[batch] = case.us
            done.append(case)
            progress.advance(task)
            if new_json:
                with suppress(OSError):  # The last attempt, after the run, reports it.
                    save_file(new_json, _as_json(done))
    return done


def bench(
    layer: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Real layers: {', '.join([*catalog.LAYER_SETS, *catalog.LAYERS])}.",
            show_default="standard, or on a CPU its first layer",
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help="A model's name, or its shape as ExKxHxI.", show_default="qwen3-30b-a3b"),
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(help="Weights, as `turnout info` lists them.", show_default="bf16,int4"),
    ] = None,
    compute: Annotated[
        list[str] | None,
        typer.Option(
            help="Activations, as `turnout info` lists them.", show_default="the format's usual one"
        ),
    ] = None,
    tokens: Annotated[
        list[str] | None, typer.Option(help="Batch sizes.", show_default="1,8,64,512")
    ] = None,
    routing: Annotated[
        list[str] | None,
        typer.Option(help="uniform, skewed (Zipf) or same (experts).", show_default="uniform"),
    ] = None,
    standard: Annotated[
        bool, typer.Option("--all", help="The 168 cases from logits; options narrow them.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a usable GPU, or cpu")
    ] = None,
    baseline: Annotated[
        bool, typer.Option(help="Also time torch's grouped_mm in bf16, and installed peers.")
    ] = True,
    peer: Annotated[
        list[str] | None,
        typer.Option(help=f"Only these peers: {', '.join(peers.PEERS)}, or none."),
    ] = None,
    back_to_back: Annotated[
        bool, typer.Option("--back-to-back", help="On a GPU, put no other kernel between layers.")
    ] = False,
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the cases here.")] = None,
    plot_path: Annotated[Path | None, typer.Option("--plot", help="Draw them here.")] = None,
) -> None:
    """Time MoE layers on random weights with a cold cache, and check their error.

    Real layers run from hidden states, with the model's router, format, biases and shared expert.
    With --model, --format, --compute, --routing or --all, a plain layer runs from router logits.

    Options take lists: --tokens 1,8,64. The exit status is 1 if any of Turnout's cases fails.
    """
    layers, routings = choose_layers(
        split_list(layer),
        split_list(model),
        split_list(format),
        split_list(compute),
        split_list(routing),
        standard,
    )
    sizes = parse_tokens(split_list(tokens)) or catalog.STANDARD_TOKENS[: None if standard else 4]
    _check_outputs(json_path, plot_path)
    catalog.check_names("--peer", split_list(peer), [*peers.PEERS, "none"])
    target = parse_device(device)
    layers = layers or catalog.find_layers(["standard"])[: None if target.type == "cuda" else 1]
    if "fp8" in split_list(compute) and not has_fp8(target):
        raise ValueError(
            f"--compute fp8 needs a GPU of compute capability 8.9 or later, which {target} is "
            "not; use --compute bf16"
        )
    layers = catalog.adapt_layers(layers, target)
    wanted = _choose_peers(split_list(peer), baseline, layers)

    print(_native.describe(target), flush=True)
    with torch.cuda.device(target if target.type == "cuda" else -1):  # Peers use the current GPU.
        loaded = _load_peers(wanted, target)
        request = Request(target, layers, sizes, routings, baseline, loaded, not back_to_back)
        _print_peaks(request)
        # An existing file is replaced only at the end, so a stopped run leaves it as it was.
        done = _run(request, None if json_path and json_path.exists() else json_path)
    _print_means(done)
    passed = [case for case in done if not case.error]
    try:
        if json_path:
            _save_json(done, json_path)
    finally:
        if plot_path and passed:
            from turnout._bench import plot

            plot.save(passed, plot_path)
    ours = [case for case in done if case.impl == "turnout"]
    if failed := sum(case.error is not None for case in ours):
        raise RuntimeError(f"{failed} of {len(ours)} cases failed")
