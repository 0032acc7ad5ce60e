"""A report as a picture. Only `--plot` imports this module, since it needs matplotlib.

Whole models come first, as speed-ups over stock transformers. The kernels' chart has a row for each workload, with
every peer's time over attnkit's. Cliffs and other speed-ups follow as bars.
"""

import json
import math
from collections.abc import Callable, Sequence
from inspect import signature
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D

from attnkit.bench.catalogue import MODELS
from attnkit.bench.peers import LLAMA_CPP
from attnkit.bench.report import BenchReport, Comparison, PairResult, Timing, duration, fastest
from attnkit.bench.workloads.model import PATCHED, STOCK

_INK, _GREY, _WIN = "#1f2328", "#656d76", "#0969da"
_TITLE, _BAR, _AROUND_BARS = 0.7, 0.22, 0.5  # inches
# Text stays text, which keeps an SVG small. The salt and the lack of a date make it the same each time.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "attnkit",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "text.color": _INK,
}
_UNDATED = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_WIDTH, _ROW, _ABOVE, _BELOW = 9.0, 0.38, 0.3, 0.85  # inches
_LOSS, _STRIPE = "#cf222e", "#f6f8fa"
_NAMES_AT, _SCALE_AT, _SCALE_WIDTH, _VERDICTS_AT, _TIMES_AT = 0.02, 0.34, 0.36, 0.73, 0.98  # shares of the width
_SLOWEST = 8  # peers beyond this are drawn at the edge
_MODEL_ROW, _LEGEND = 0.5, 0.35  # inches
_LEVEL = 0.02  # far less than two runs differ by

_PEERS = {
    "torch": ("PyTorch", "o", "#ee4c2c"),
    "zentorch": ("zentorch", "s", "#1f2328"),
    "vllm": ("vLLM", "D", "#d4a72c"),
    "openvino": ("OpenVINO", "^", "#8250df"),
    "onnxruntime": ("ONNX Runtime", "v", "#1a7f37"),
    "pace": ("AMD PACE", "P", "#8c959f"),
}
_WORKLOADS = {
    "P1": "Causal prefill",
    "P2": "Ragged prefill",
    "P3": "Non-causal attention",
    "P4": "Sliding window",
    "D1": "Batched decode",
    "D2": "Long decode",
    "D3a": "MLA decode, 128 heads",
    "D3b": "MLA decode, 16 heads",
    "D4": "Tiny decode",
    **{f"D{number}": "Decode" for number in range(5, 13)},
    **{f"C{number}": "Small SDPA call" for number in range(1, 7)},
    "N1": "Add and RMSNorm",
    "N2": "Add, RMSNorm and int8",
    "N3": "RMSNorm of one row",
    "M1": "MLA preprocessing",
    "M2": "MLA layer",
    **dict.fromkeys(("L1", "L2", "L3", "L4"), "Linear layer"),
}
_RUNNERS = {
    STOCK: ("stock transformers", "#afb8c1"),
    PATCHED: ("attnkit.patch(model)", _WIN),
    LLAMA_CPP.name: ("llama.cpp", "#d4a72c"),
}

_ModelTimes = dict[tuple[str, str], dict[str, Timing]]
"""For a workload's name and description, the timing of each of `_RUNNERS` that ran it."""
_Row = tuple[str, Comparison]
"""A row of the chart: a title and its comparison."""


def save(report: BenchReport, path: Path) -> None:
    """Draw a report to a file, on white, so that it reads on a dark page too."""
    with matplotlib.style.context(["default", _STYLE]):
        _draw(report).savefig(path, dpi=130, metadata=_UNDATED.get(path.suffix.lower()))


def redraw(picture: str, *json_files: str) -> None:
    """Draw the named workloads of runs that one machine saved as JSON. Of several runs of one, the last is drawn."""
    runs = [json.loads(Path(name).read_text()) for name in json_files]
    if any(run["machine"] != runs[0]["machine"] for run in runs):
        raise ValueError(f"the runs differ in their machine or its settings: {[run['machine'] for run in runs]}")
    comparisons = {}
    for saved in (saved for run in runs for saved in run["comparisons"]):
        saved["timings"] = [Timing(**timing) for timing in saved["timings"]]
        comparisons[saved["workload"]] = Comparison(*(saved[name] for name in signature(Comparison).parameters))
    models = [
        PairResult(**saved | {side: Timing(**saved[side]) for side in ("timing", "nearest_timing")})
        for run in runs
        for saved in run["speedups"]
        if saved["phase"] in MODELS
    ]
    save(BenchReport(runs[0]["machine"], comparisons=list(comparisons.values()), speedups=models), Path(picture))


def _draw(report: BenchReport) -> Figure:
    """Draw the two charts, and then a panel for the cliffs of each phase and each group of speed-ups."""
    models, others = _model_times(report.speedups), [pair for pair in report.speedups if pair.phase not in MODELS]
    rows = [(_WORKLOADS.get(each.workload.partition("-")[0], each.workload), each) for each in report.comparisons]
    rows += [(case.model, case.comparison) for case in report.sweep]
    panels = _by_phase(report.cliffs, lambda phase: f"Cliffs in {phase}: share of the nearest round shape's rate")
    panels += _by_phase(others, lambda group: f"{group[0].upper()}{group[1:]}: relative speed")
    charts = _models_height(models) if models else 0, _chart_height(rows) if rows else 0
    heights = _TITLE, *charts, *(_panel_height(pairs) for _, pairs in panels)
    figure = Figure((_WIDTH, sum(heights)))
    grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    _title(figure.add_subfigure(grid[0]), report)
    if models:
        _draw_models(figure.add_subfigure(grid[1]), models)
    if rows:
        _draw_chart(figure.add_subfigure(grid[2]), rows)
    for place, panel in enumerate(panels, 3):
        _panel(figure.add_subfigure(grid[place]), *panel)
    return figure


def _title(figure: FigureBase, report: BenchReport) -> None:
    machine = report.machine
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] != 1)}"
    where = machine.get("gpu") or f"{machine['cpu']}, {machine['isa']}, {threads}"
    figure.text(0.02, 0.5, f"attnkit on {where}", size=13, weight="bold")
    versions = "attnkit {attnkit}, {backend} backend; PyTorch {torch}".format(**machine)
    figure.text(0.02, 0.2, versions, size=8.5, color=_GREY)


def _model_times(pairs: list[PairResult]) -> _ModelTimes:
    """Gather each model's timings. Stock transformers has no quantised weights, so there its float model counts."""
    models: _ModelTimes = {}
    stock = {pair.phase: pair.nearest_timing for pair in pairs if pair.phase in MODELS and pair.nearest == STOCK}
    for pair in pairs:
        if pair.phase in stock:
            timings = models.setdefault((pair.phase, pair.shape), {})
            timings |= {STOCK: stock[pair.phase], PATCHED: pair.timing}
            if pair.nearest == LLAMA_CPP.name:
                timings[pair.nearest] = pair.nearest_timing
    return models


def _models_height(models: _ModelTimes) -> float:
    return _LEGEND + len(models) * _MODEL_ROW


def _draw_models(figure: FigureBase, models: _ModelTimes) -> None:
    """Draw three bars for each model, whose lengths are speeds over that of stock transformers."""
    tall = 1 - _LEGEND / _models_height(models)
    table, scale = figure.add_axes((0, 0, 1, tall)), figure.add_axes((_SCALE_AT, 0, _TIMES_AT - _SCALE_AT, tall))
    legend = {}
    for place, ((name, description), timings) in enumerate(models.items()):
        _name_row(table, place, MODELS[name].model.rpartition("/")[2], description)
        for level, (runner, (title, colour)) in enumerate(_RUNNERS.items(), -1):
            if timing := timings.get(runner):
                speed = timings[STOCK].seconds / timing.seconds
                legend[title] = bar = scale.barh(place + level * 0.27, speed, 0.24, color=colour)
                factor = f"{speed:.1f}\N{MULTIPLICATION SIGN}, " * (runner != STOCK)
                label = factor + duration(timing.seconds) + ", inaccurate" * (not timing.accurate)
                scale.bar_label(bar, [label], padding=3, size=7.5, weight="bold" if runner == PATCHED else "normal")
    for axes, width in ((table, 1), (scale, 1.15 * scale.get_xlim()[1])):
        axes.set(xlim=(0, width), ylim=(len(models) - 0.5, -0.5))
        axes.set_axis_off()
    bars, corner = [bar[0] for bar in legend.values()], (_SCALE_AT - 0.01, 1)
    figure.legend(bars, legend, frameon=False, fontsize=9, ncols=3, loc="upper left", bbox_to_anchor=corner)
    figure.text(_NAMES_AT, (1 + tall) / 2, "Speed over stock transformers; longer is faster", size=8.5, color=_GREY)


def _name_row(table: Axes, place: int, title: str, details: str) -> None:
    if place % 2 == 0:
        table.axhspan(place - 0.5, place + 0.5, _NAMES_AT / 2, 1 - _NAMES_AT / 2, color=_STRIPE, linewidth=0)
    table.text(_NAMES_AT, place - 0.04, title, size=10)
    table.text(_NAMES_AT, place + 0.32, details, size=7.5, color=_GREY)


def _by_phase(pairs: list[PairResult], title: Callable[[str], str]) -> list[tuple[str, list[PairResult]]]:
    phases = dict.fromkeys(pair.phase for pair in pairs)
    return [(title(phase), [pair for pair in pairs if pair.phase == phase]) for phase in phases]


def _panel_height(pairs: list[PairResult]) -> float:
    return len(pairs) * _BAR + _AROUND_BARS


def _panel(figure: FigureBase, title: str, pairs: list[PairResult]) -> None:
    margin, shares = _AROUND_BARS / _panel_height(pairs), [pair.share for pair in pairs]
    axes = figure.add_axes((0.45, margin / 4, 0.53, 1 - margin))
    names = [f"{pair.shape}, against {pair.nearest}" for pair in pairs]
    bars = axes.barh(range(len(pairs)), shares, tick_label=names, color=_WIN, alpha=0.5)
    axes.bar_label(bars, fmt="{:.0%}", padding=3, size=8.5)
    axes.axvline(1, color=_GREY, linewidth=0.6, linestyle=":")
    axes.set(xlim=(0, 1.15 * max(1, *shares)), ylim=(len(pairs) - 0.5, -0.5), xticks=[])
    axes.tick_params(labelsize=8.5, length=0)
    axes.spines[:].set_visible(False)
    figure.text(0.02, 1 - margin * 0.6, title, size=10, weight="bold")


def _chart_height(rows: Sequence[_Row]) -> float:
    return _ABOVE + len(rows) * _ROW + _BELOW


def _draw_chart(figure: FigureBase, rows: Sequence[_Row]) -> None:
    """Draw attnkit beside its peers, on a figure of `_WIDTH` by `_chart_height(rows)` inches."""
    bottom, tall = _BELOW / _chart_height(rows), len(rows) * _ROW / _chart_height(rows)
    table, scale = figure.add_axes((0, bottom, 1, tall)), figure.add_axes((_SCALE_AT, bottom, _SCALE_WIDTH, tall))
    table.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    table.set_axis_off()
    table.text(_VERDICTS_AT, -0.7, "Against the fastest peer", size=8.5, color=_GREY)
    table.text(_TIMES_AT, -0.7, "Time", size=8.5, color=_GREY, ha="right")
    _lay_out(scale, [comparison for _, comparison in rows])
    drawn: dict[str, Line2D] = {}
    for place, (title, comparison) in enumerate(rows):
        _describe(table, place, title, comparison)
        drawn |= _mark(scale, place, comparison)
    if drawn:
        handles = [drawn[library] for library in _PEERS | drawn if library in drawn]
        options = {"frameon": False, "fontsize": 9, "handletextpad": 0, "columnspacing": 1.2}
        figure.legend(handles=handles, loc="lower center", ncols=len(handles), **options)


def _lay_out(scale: Axes, comparisons: list[Comparison]) -> None:
    """Set up the axis of ratios. It is logarithmic, so a loss by some factor is as long as a win by the same."""
    ratios = [math.log2(comparison.ratio) for comparison in comparisons if comparison.ratio]
    least, most = math.floor(min([-1, *ratios])), math.ceil(max([math.log2(_SLOWEST), *ratios]))
    powers = range(least, most + 1)
    labels = [f"{'≥' * (power == most)}{2.0**power:g}\N{MULTIPLICATION SIGN}" for power in powers]
    scale.set(xlim=(least - 0.01, most + 0.01), ylim=(len(comparisons) - 0.5, -0.5))
    scale.set(yticks=[], facecolor="none", axisbelow=True)
    scale.set_xticks(powers, labels, size=8.5, color=_GREY)
    scale.set_xlabel("A peer's time over attnkit's, in its fastest accurate form", size=8.5, color=_GREY)
    scale.tick_params(length=0)
    scale.grid(axis="x", color="#d0d7de", linewidth=0.5)
    scale.spines[:].set_visible(False)
    scale.axvline(0, color=_INK, linewidth=1)
    scale.text(-0.06, -0.7, "← slower", size=8.5, color=_LOSS, ha="right")
    scale.text(0.06, -0.7, "attnkit is faster →", size=8.5, color=_WIN)


def _describe(table: Axes, place: int, title: str, comparison: Comparison) -> None:
    """Write a row's text: the workload on the left, and the verdict and attnkit's time on the right."""
    _name_row(table, place, title, f"{comparison.workload}: {comparison.description}")
    verdict, colour = _verdict(comparison)
    table.text(_VERDICTS_AT, place - 0.04, verdict, size=10, color=colour, weight="bold")
    if peer := comparison.fastest_peer:
        its_time = f"{_peer(peer.library)[0]}, {duration(peer.seconds)}"
        table.text(_VERDICTS_AT, place + 0.32, its_time, size=7.5, color=_GREY)
    table.text(_TIMES_AT, place - 0.04, duration(comparison.ours.seconds), size=10, ha="right")


def _verdict(comparison: Comparison) -> tuple[str, str]:
    ratio = comparison.ratio
    if not comparison.ours.accurate:
        return "inaccurate", _LOSS
    if ratio is None or abs(ratio - 1) < _LEVEL:
        return "no peer" if ratio is None else "level", _GREY
    factor = f"{max(ratio, 1 / ratio):.2f}\N{MULTIPLICATION SIGN}"
    return (f"{factor} faster", _WIN) if ratio > 1 else (f"{factor} slower", _LOSS)


def _mark(scale: Axes, place: int, comparison: Comparison) -> dict[str, Line2D]:
    """Draw a bar up to the fastest peer and a marker for each peer, and return the markers."""
    if comparison.ratio:
        scale.barh(place, math.log2(comparison.ratio), 0.56, color=_verdict(comparison)[1], alpha=0.5, linewidth=0)
    markers = {}
    for library in dict.fromkeys(timing.library for timing in comparison.timings):
        best = fastest([timing for timing in comparison.timings if timing.library == library])
        if best and library != comparison.ours.library:
            name, shape, colour = _peer(library)
            at = min(math.log2(best.seconds / comparison.ours.seconds), scale.get_xticks()[-1])
            (marker,) = scale.plot(at, place, shape, color=colour, markersize=6.5, label=name, clip_on=False)
            marker.set(markeredgecolor="white", markeredgewidth=0.5, zorder=4 if best is comparison.fastest_peer else 3)
            markers[library] = marker
    return markers


def _peer(library: str) -> tuple[str, str, str]:
    """Return a peer's printed name, and its marker's shape and colour."""
    return _PEERS.get(library, (library, "X", _GREY))
