"""A report as a picture."""

import json
from inspect import signature
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure, FigureBase

from attnkit.cli.bench import chart
from attnkit.cli.bench.results import CliffResult, Comparison, Report, Timing

_TITLE, _BAR, _AROUND_BARS = 0.7, 0.22, 0.5  # inches
# Text stays text, which keeps an SVG small. The salt and the lack of a date make it the same each time.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "attnkit",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "text.color": chart.INK,
}
_UNDATED = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


def save(report: Report, path: Path) -> None:
    """On white, so that it reads on a dark page too."""
    with matplotlib.style.context(["default", _STYLE]):
        _draw(report).savefig(path, dpi=130, metadata=_UNDATED.get(path.suffix.lower()))


def redraw(picture: str, *json_files: str) -> None:
    """The named workloads of saved runs on one machine. Of several runs of a workload, the last is drawn."""
    runs = [json.loads(Path(name).read_text()) for name in json_files]
    if any(run["machine"] != runs[0]["machine"] for run in runs):
        raise ValueError(f"the runs differ in their machine or its settings: {[run['machine'] for run in runs]}")
    comparisons = {}
    for saved in (saved for run in runs for saved in run["comparisons"]):
        saved["timings"] = [Timing(**timing) for timing in saved["timings"]]
        comparisons[saved["workload"]] = Comparison(*(saved[name] for name in signature(Comparison).parameters))
    save(Report(runs[0]["machine"], comparisons=list(comparisons.values())), Path(picture))


def _draw(report: Report) -> Figure:
    """The workloads in one chart, and then a panel for the cliffs of each phase and for each group of speed-ups."""
    rows = [*map(chart.named, report.comparisons), *((case.model, case.comparison) for case in report.sweep)]
    panels = [
        (f"Cliffs in {phase}: share of the nearest round shape's rate", cliffs)
        for phase, cliffs in _by_phase(report.cliffs)
    ] + [(f"{group.capitalize()}: keys per second, relative", pairs) for group, pairs in _by_phase(report.speedups)]
    heights = _TITLE, chart.height(rows) if rows else 0, *(_panel_height(pairs) for _, pairs in panels)
    figure = Figure((chart.WIDTH, sum(heights)))
    grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    _title(figure.add_subfigure(grid[0]), report)
    if rows:
        chart.draw(figure.add_subfigure(grid[1]), rows)
    for place, panel in enumerate(panels, 2):
        _panel(figure.add_subfigure(grid[place]), *panel)
    return figure


def _title(figure: FigureBase, report: Report) -> None:
    machine = report.machine
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] != 1)}"
    where = machine.get("gpu") or f"{machine['cpu']}, {machine['isa']}, {threads}"
    figure.text(0.02, 0.5, f"attnkit on {where}", size=13, weight="bold")
    versions = "attnkit {attnkit}, {backend} backend; PyTorch {torch}".format(**machine)
    figure.text(0.02, 0.2, versions, size=8.5, color=chart.GREY)


def _by_phase(pairs: list[CliffResult]) -> list[tuple[str, list[CliffResult]]]:
    phases = dict.fromkeys(pair.phase for pair in pairs)
    return [(phase, [pair for pair in pairs if pair.phase == phase]) for phase in phases]


def _panel_height(pairs: list[CliffResult]) -> float:
    return len(pairs) * _BAR + _AROUND_BARS


def _panel(figure: FigureBase, title: str, pairs: list[CliffResult]) -> None:
    margin, shares = _AROUND_BARS / _panel_height(pairs), [pair.share for pair in pairs]
    axes = figure.add_axes((0.45, margin / 4, 0.53, 1 - margin))
    names = [f"{pair.shape}, against {pair.nearest}" for pair in pairs]
    bars = axes.barh(range(len(pairs)), shares, tick_label=names, color=chart.WIN, alpha=0.5)
    axes.bar_label(bars, fmt="{:.0%}", padding=3, size=8.5)
    axes.axvline(1, color=chart.GREY, linewidth=0.6, linestyle=":")
    axes.set(xlim=(0, 1.15 * max(1, *shares)), ylim=(len(pairs) - 0.5, -0.5), xticks=[])
    axes.tick_params(labelsize=8.5, length=0)
    axes.spines[:].set_visible(False)
    figure.text(0.02, 1 - margin * 0.6, title, size=10, weight="bold")
