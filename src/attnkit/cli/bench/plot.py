"""A report as a picture."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from attnkit.cli.bench.libraries import ATTNKIT
from attnkit.cli.bench.results import CliffResult, Comparison, Report, fastest
from attnkit.cli.bench.tables import duration, heading

_COLUMNS = 3
_PANEL_INCHES = (4.4, 2.3)
_OURS, _PEER = "#d1495b", "#8d99ae"


def save(report: Report, path: Path) -> None:
    """A panel for each workload, for the cliffs of each phase and for each group of speed-ups."""
    phases = list(dict.fromkeys(cliff.phase for cliff in report.cliffs))
    groups = list(dict.fromkeys(pair.phase for pair in report.speedups))
    count = len(report.comparisons) + len(phases) + len(groups) + len(report.sweep)
    rows, columns = -(-count // _COLUMNS), min(count, _COLUMNS)
    figure = Figure((max(columns, 1.5) * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + 0.4), layout="constrained")
    figure.suptitle(heading(report), fontsize=11)
    panels = (figure.add_subplot(rows, columns, index + 1) for index in range(count))
    for comparison in report.comparisons + [case.comparison for case in report.sweep]:
        _comparison(next(panels), comparison)
    for phase in phases:
        _cliffs(next(panels), phase, [cliff for cliff in report.cliffs if cliff.phase == phase])
    for group in groups:
        _speedups(next(panels), group, [pair for pair in report.speedups if pair.phase == group])
    figure.savefig(path, dpi=130)


def _comparison(axes: Axes, comparison: Comparison) -> None:
    libraries = {timing.library for timing in comparison.timings}
    forms = ([timing for timing in comparison.timings if timing.library == library] for library in libraries)
    best = sorted(filter(None, map(fastest, forms)), key=lambda timing: timing.seconds)
    bars = axes.barh(
        [timing.library for timing in best],
        [comparison.floor_seconds[comparison.bound] / timing.seconds for timing in best],
        color=[_OURS if timing.library == ATTNKIT.name else _PEER for timing in best],
    )
    axes.bar_label(bars, [duration(timing.seconds) for timing in best], padding=3, fontsize=8)
    _finish(axes, f"{comparison.workload}: {comparison.description}", f"share of the {comparison.bound} ceiling")


def _cliffs(axes: Axes, phase: str, cliffs: list[CliffResult]) -> None:
    bars = axes.barh([cliff.shape for cliff in cliffs], [cliff.share for cliff in cliffs], color=_OURS)
    axes.bar_label(bars, fmt="{:.0%}", label_type="center", color="white", fontsize=8)
    _finish(axes, f"Cliffs in {phase}", "share of the nearest round shape's rate")


def _speedups(axes: Axes, group: str, pairs: list[CliffResult]) -> None:
    names = [f"{pair.shape}\nagainst {pair.nearest}" for pair in pairs]
    bars = axes.barh(names, [pair.share for pair in pairs], color=_OURS)
    axes.bar_label(bars, fmt="{:.0%}", label_type="center", color="white", fontsize=8)
    _finish(axes, group.capitalize(), "keys per second, relative")


def _finish(axes: Axes, title: str, label: str) -> None:
    axes.set_title(title, fontsize=9, loc="left")
    axes.set_xlabel(label, fontsize=8)
    axes.set_xlim(0, max(1.05, axes.get_xlim()[1]))
    axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(labelsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
