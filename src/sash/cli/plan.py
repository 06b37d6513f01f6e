"""`sash plan`."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Annotated

from typer import Argument, Option

from sash.analysis.plan import COMPARED, Cost, Design, cost_of
from sash.cli import arguments, terminal
from sash.cli.flags import Given, with_flags
from sash.cli.sizes import parse_bytes, parse_count, show_bytes
from sash.engine.config import EngineConfig
from sash.errors import SashError
from sash.kernels.paging import FLOAT_DTYPES
from sash.system.machine import free_memory
from sash.topology import KeyShape, Topology
from sash.window import Window

_SHAPE = "A shape, in place of MODEL"
_CONTEXT = 32 << 10


@with_flags("lossy", EngineConfig, only=["window", "pattern", "quantize", "kv_dtype"])
def plan(
    model: Annotated[
        str | None, Argument(help="As for generate. Only its config or header is read.")
    ] = None,
    context: Annotated[
        int | None,
        Option(parser=parse_count, metavar="TOKENS", help="As 8192, or 8k. By default up to 32k."),
    ] = None,
    memory: Annotated[
        int | None,
        Option(
            parser=parse_bytes, metavar="BYTES", help="As 24GB or 24GiB. By default what is free."
        ),
    ] = None,
    compare: Annotated[
        bool, Option("--compare", help="Set full, uniform, 1:1 and 5:1 layouts side by side.")
    ] = False,
    dtype: Annotated[
        str,
        Option(help="float32, bfloat16 or float16. auto is the config's, or for a shape bfloat16."),
    ] = "auto",
    chunk_size: Annotated[int, Option(min=1, help="Prompt tokens read at once.")] = 512,
    as_json: arguments.AsJson = False,
    plot: arguments.Plot = None,
    layers: Annotated[int | None, Option(min=1, max=4096, rich_help_panel=_SHAPE)] = None,
    kv_heads: Annotated[int | None, Option(min=1, max=4096, rich_help_panel=_SHAPE)] = None,
    head_dim: Annotated[int | None, Option(min=1, max=4096, rich_help_panel=_SHAPE)] = None,
    heads: Annotated[
        int | None,
        Option(min=1, max=4096, help="For FLOPs. By default --kv-heads.", rich_help_panel=_SHAPE),
    ] = None,
    weights: Annotated[
        int | None,
        Option(parser=parse_bytes, metavar="BYTES", help="For --memory.", rich_help_panel=_SHAPE),
    ] = None,
    *,
    lossy: Given,
) -> None:
    """Work out what a model or a layout costs: cache, reads, attention and reach."""
    window, pattern = lossy.get("window"), lossy.get("pattern")
    quantize, kv_dtype = lossy.get("quantize"), lossy.get("kv_dtype")
    if dtype not in ("auto", *FLOAT_DTYPES):
        raise SashError(f"--dtype must be auto, {', '.join(FLOAT_DTYPES)}, not {dtype}")
    if kv_dtype not in (None, "int8"):
        raise SashError(f"--kv-dtype must be int8, not {kv_dtype}")
    if compare and pattern:
        raise SashError("--compare has patterns of its own, so it cannot go with --pattern")
    shape = {"--layers": layers, "--kv-heads": kv_heads, "--head-dim": head_dim}
    smaller: dict[str, Design] = {}
    if model:
        if given := [
            flag
            for flag, value in (shape | {"--heads": heads, "--weights": weights}).items()
            if value
        ]:
            raise SashError(f"{given[0]} contradicts MODEL, whose config gives the shape")
        design, smaller = _from_config(model, dtype, quantize)
    elif layers and kv_heads and head_dim:
        if (heads := heads or kv_heads) % kv_heads:
            raise SashError(f"--heads {heads} is not a multiple of --kv-heads {kv_heads}")
        if weights and weights < 1e6:
            raise SashError("--weights takes bytes, as 14GB, and not a count of parameters")
        if quantize:
            raise SashError("--quantize needs a MODEL; for a shape, give --weights")
        shapes = (KeyShape(Window.of(None), kv_heads, head_dim),) * layers
        topology = Topology(shapes, tuple(range(layers)))
        design = Design("Layout", topology, heads, dtype.replace("auto", "bfloat16"), weights or 0)
    else:
        missing = ", ".join(flag for flag, value in shape.items() if not value)
        raise SashError(f"give a MODEL, or a shape, which lacks {missing}")

    design = replace(design, dtype=kv_dtype or design.dtype)
    if compare:
        designs = _compared(design, window)
        if model and design.topology not in [layout.topology for layout in designs]:
            designs.insert(0, replace(design, name="Its own"))
    elif window or pattern is not None:
        name = f"{model}, in a layout not its own" if model else design.name
        designs = [design.with_layout(name, window, pattern)]
    else:
        designs = [design]
    context = context or min(_CONTEXT, design.max_length or _CONTEXT)
    memory = memory or free_memory()
    costs = [cost_of(layout, context, chunk_size, memory) for layout in designs]
    if as_json:
        print(json.dumps([asdict(cost) for cost in costs] if compare else asdict(costs[0])))
    else:
        _print(costs, design.heads)
        if not compare:
            print(_verdict(designs[0], smaller, costs[0], chunk_size))
    if plot:
        from sash.analysis.plots import plot_plan

        baseline = [] if compare else [design.with_layout("Full attention", None, "G")]
        title = f"{model or f'{layers} layers, {kv_heads} key heads of {head_dim}'}, {design.dtype}"
        plot_plan(baseline + designs, context, plot, title)


def _from_config(model: str, dtype: str, quantize: str | None) -> tuple[Design, dict[str, Design]]:
    """Also returns the same model under each option that makes its weights smaller."""
    from sash.checkpoint.open import open_checkpoint
    from sash.model.config import spec_of
    from sash.model.fit import expected_dtype

    checkpoint = open_checkpoint(model)
    stored, dtype = spec_of(checkpoint), expected_dtype(checkpoint, dtype)

    def design(dtype: str, quantize: str | None) -> Design:
        spec = stored.quantized(quantize, None)
        held, read = (spec.weight_bytes(dtype, active=active) for active in (False, True))
        heads, learned = spec.layers[0].heads, spec.names.positions is not None
        return Design(model, spec.topology, heads, dtype, held, read, spec.positions, learned)

    smaller = {"--dtype bfloat16": design("bfloat16", quantize)}
    for name in ("int8", "int4"):
        with suppress(SashError):  # they are quantized already
            smaller[f"--quantize {name}"] = design(dtype, name)
    return design(dtype, quantize), smaller


def _verdict(design: Design, smaller: dict[str, Design], cost: Cost, chunk_size: int) -> str:
    """If it does not fit, names the mildest option with which it would."""
    assert cost.fit
    memory, longest = cost.fit.memory_bytes, cost.fit.longest_context
    if cost.total_bytes <= memory:
        return f"It fits in {show_bytes(memory)}."
    ways = {flag: replace(other, topology=design.topology) for flag, other in smaller.items()}
    if design.dtype == "int8":
        ways = {flag: replace(way, dtype="int8") for flag, way in ways.items()}
    else:
        with_cache = {"": design} | ways
        ways |= {
            f"{flag} --kv-dtype int8".strip(): replace(way, dtype="int8")
            for flag, way in with_cache.items()
        }
    advice = []
    for flags in sorted(
        ways, key=lambda flags: ("int4" in flags, "quantize" in flags, "kv" in flags)
    ):
        if (total := cost_of(ways[flags], cost.context, chunk_size).total_bytes) <= memory:
            advice.append(f"With {flags} it would, at {show_bytes(total)}.")
            break
    advice += [f"As it is, a context of {longest:,} fits."] if longest else []
    return " ".join(
        [f"It does not fit in {show_bytes(memory)}.", *(advice or ["No option would."])]
    )


def _compared(design: Design, window: int | None) -> list[Design]:
    designs = []
    for name, pattern in COMPARED.items():
        if not window and not design.topology.local_window:
            raise SashError(
                "--compare needs a --window, since there is no local layer to take it from"
            )
        try:
            designs.append(design.with_layout(name, window if "L" in pattern else None, pattern))
        except SashError as error:
            terminal.console.print(f"{name} is left out: {error}", style="dim")
    return designs


def _print(costs: list[Cost], heads: int) -> None:
    rows: list[list[str]] = []

    def row(label: str, cell: Callable[[Cost], str]) -> None:
        rows.append([label, *map(cell, costs)])

    def by_kind(label: str, local: bool, show: Callable[..., str]) -> None:
        kinds = [[k for k in cost.kinds if (k.window is not None) == local] for cost in costs]
        if any(kinds):
            rows.append([label, *(" + ".join(map(show, group)) or "-" for group in kinds)])

    binary_too = len(costs) == 1
    by_kind("Local layers", True, lambda kind: f"{kind.layers}, W={kind.window:,}")
    by_kind("Global layers", False, lambda kind: str(kind.layers))
    row("Cache", lambda cost: show_bytes(cost.kv_bytes, binary_too))
    for name, local in (("local", True), ("global", False)):
        by_kind(f"  in {name} layers", local, lambda kind: show_bytes(kind.kv_bytes, binary_too))
    row("  as allocated", lambda cost: show_bytes(cost.allocated_kv_bytes, binary_too))
    row("  with full attention", lambda cost: show_bytes(cost.full_kv_bytes, binary_too))
    row("Cache read a token", lambda cost: show_bytes(cost.read_bytes_per_token))
    for name, local in (("local", True), ("global", False)):
        by_kind(f"  in a {name} layer", local, lambda kind: show_bytes(kind.read_bytes_per_layer))
    if costs[0].weight_bytes:
        row("Weights", lambda cost: show_bytes(cost.weight_bytes, binary_too))
    if costs[0].weight_bytes_per_token:
        row("  read a token", lambda cost: show_bytes(cost.weight_bytes_per_token))
    row("Total", lambda cost: show_bytes(cost.total_bytes, binary_too))
    row("Attention pairs", lambda cost: f"{cost.attention_pairs:.3e}")
    row(
        "  fewer than full",
        lambda cost: f"{1 - cost.attention_pairs / cost.full_attention_pairs:.1%}",
    )
    row(f"  FLOPs, {heads} heads", lambda cost: f"{cost.attention_flops:.3e}")
    row(
        "Receptive field",
        lambda cost: f"{cost.receptive_field:,}" if cost.receptive_field else "all",
    )
    row("Worst replay", lambda cost: f"{cost.worst_replay:,}")
    if fit := costs[0].fit:
        rows.append([f"In {show_bytes(fit.memory_bytes)}", *[""] * len(costs)])
        row("  longest context", _longest)
        row("  streams", lambda cost: f"{cost.fit.streams:,}" if cost.fit else "")
    heading = f"{costs[0].context:,} tokens, {costs[0].dtype}"
    terminal.print_table([heading, *(cost.name for cost in costs)], rows)
    for cost in costs:
        if cost.max_length and cost.context > cost.max_length:
            warning = f"{cost.name}: the model ends at {cost.max_length:,} positions"
            terminal.console.print(warning, style="yellow")


def _longest(cost: Cost) -> str:
    if cost.fit is None or (longest := cost.fit.longest_context) is None:
        return "no end"
    return f"all {longest:,}" if longest == cost.max_length else f"{longest:,}"
