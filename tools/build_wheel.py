"""Build a wheel that holds the kernels of `attnkit warmup --training --quantised`, compiled for every tuned ISA.

Any machine can compile for any target, but cannot run the result. So the warm-up's calls are rehearsed with a kernel
that does nothing, which shows the variants that they need.
"""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated
from unittest import mock

import typer
from rich.progress import track

import attnkit
from attnkit.backends.cpu import isa as instruction_sets
from attnkit.backends.cpu.isa import ISAS, Isa
from attnkit.cli.warmup import ANY_MODEL, small_calls
from attnkit.runtime import cache, kernel, openmp
from attnkit.runtime.compiler import object_code
from attnkit.runtime.language import Target, Variant, loadable_triple, step

ROOT = Path(__file__).parents[1]


@step
def do_nothing(record: int) -> None:
    pass


def variants_of(isa: Isa) -> set[Variant]:
    needed, load, idle = set(), kernel._load, kernel.Kernel(object_code(Variant(do_nothing, Target())))

    def rehearse(*variants: Variant) -> kernel.Kernel:
        needed.update(variants)
        return load(variants[0]) if type(variants[0].target) is Target else idle  # a planner runs anywhere

    with (
        mock.patch.multiple(kernel, _load=rehearse, _loaded={}),
        mock.patch.object(instruction_sets, "select", return_value=isa),
        attnkit.backend("cpu", isa=repr(isa)),
    ):
        for dtype in ANY_MODEL.dtypes:
            for _, call in small_calls(ANY_MODEL, dtype, training=True, quantised=True):
                call()
    return needed


def build(variants: set[Variant], destination: Path) -> None:
    with tempfile.TemporaryDirectory() as stage:
        shutil.copytree(ROOT / "src", Path(stage, "src"), ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, stage)
        (folder := Path(stage, "src", "attnkit", cache.PRECOMPILED.name)).mkdir()
        for variant in track(sorted(variants, key=Variant.describe), "Compiling"):
            path = folder / cache.precompiled_name(variant)
            path.write_bytes(cache.sealed(path, object_code(variant)))
        command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", destination.resolve()]
        subprocess.run(command, cwd=stage, check=True)


def main(
    isa: Annotated[list[str] | None, typer.Option(help="Repeatable.", show_default="every tuned one")] = None,
    triple: Annotated[list[str] | None, typer.Option(help="Repeatable.", show_default="this system's")] = None,
    out: Path = ROOT / "dist",
) -> None:
    tuned = {name: found for name, found in ISAS.items() if found.triple == Target.triple and found.needs}
    triples, architecture = set(map(loadable_triple, triple or [Target.triple])), Target.triple.partition("-")[0]
    if set(isa or ()) - set(tuned):
        raise typer.BadParameter(f"the choices are {', '.join(tuned)}", param_hint="--isa")
    if any(each.partition("-")[0] != architecture for each in triples):
        raise typer.BadParameter(f"the architecture must be this machine's, {architecture}", param_hint="--triple")
    sets = [each for name in isa or tuned for each in (tuned[name], *tuned[name].extended())]
    for_windows = {Variant(openmp.start_team, Target()), Variant(openmp.run_in_team, Target())}
    needed = for_windows.union(*map(variants_of, sets))
    build({x._replace(target=replace(x.target, triple=each)) for x in needed for each in triples}, out)


if __name__ == "__main__":
    typer.run(main)
