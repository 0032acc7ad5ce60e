"""Run one step of checking the Triton backend on a GPU. `make gpu-test` and its kin call this; see docs/gpu.md.

A step is a list of jobs. Each has its own process and time limit, so a kernel that hangs or faults costs one job.
Logs and verdicts are saved as they come. The step stops when its time is up, and its next run does what is left.
"""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

from attnkit.backends import why_no_kernels
from attnkit.bench.gpu import WORKLOADS

ROOT = Path(__file__).parents[1]
STEPS = ("test", "bench", "test-untried", "tune")
UNTRIED = (
    "gradients",
    "backward",
    "derivatives",
    "dropout",
    "linear",
    "rope",
    "swiglu",
    "sparse",
    "indices",
    "indexer",
)
"""Words in the paths of the tests of what has only run in Triton's interpreter."""
TRITON_TESTS = ("test_cuda.py", "test_unchecked_contents.py", "test_backward.py", "test_sparse.py")
PASSED, FAILED, TIMED_OUT, UNFINISHED = "passed", "FAILED", "TIMED OUT", "unfinished"
_NO_TESTS = 5  # pytest's exit status
_GRACE_SECONDS = 10
_MOST_WORKERS = 8
_TUNING_TRIES = 10


class Job(NamedTuple):
    name: str
    arguments: list[str]
    """Python's."""
    seconds: float = 300
    is_timing: bool = False
    """Whether it needs the GPU to itself. Its output is then shown, too."""
    tries: int = 1
    """How often to start it, if it saves its progress and goes on past what made it fail."""


def jobs_of(step: str, folder: Path) -> list[Job]:
    if step == "bench":
        bench = ["-m", "attnkit.cli", "bench", "--device", "cuda", "--rounds", "3", "--json"]
        return [Job(name, [*bench, f"{folder / name}.json", name], is_timing=True) for name in WORKLOADS]
    if step == "tune":
        tune = ["benchmarks/tune_tiles.py", "--trials", str(folder / "trials.json")]
        return [
            Job("targets", ["benchmarks/gpu_targets.py"], is_timing=True),
            Job("tiles", tune, float("inf"), is_timing=True, tries=_TUNING_TRIES),
        ]
    files = [f"tests/backends/triton/{name}" for name in TRITON_TESTS]
    shared = sorted(path for path in ROOT.glob("tests/ops/**/test_*.py") if "backend" in path.read_text("utf-8"))
    files += [path.relative_to(ROOT).as_posix() for path in shared]
    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-k", "triton"]
    tests = [
        Job(file.removeprefix("tests/").removesuffix(".py").replace("/", "."), [*pytest, file], 480)
        for file in files
        if any(word in file for word in UNTRIED) == (step == "test-untried")
    ]
    selftest = Job("selftest", ["-m", "attnkit.cli", "selftest", "--device", "cuda"], 480)
    return [selftest, *tests] if step == "test" else tests


def run_job(job: Job, log: Path, deadline: float) -> str:
    """Return the job's verdict. One that the step's deadline stops is unfinished, and keeps what it has compiled."""
    if time.monotonic() >= deadline:
        return UNFINISHED
    with log.open("w") as output:
        verdicts = (run_process(job, output, deadline) for _ in range(job.tries))
        return next((verdict for verdict in verdicts if verdict != FAILED), FAILED)


def run_process(job: Job, output: TextIO, deadline: float) -> str:
    left = deadline - time.monotonic()
    settings = {"ATTNKIT_TEST_GPU": "1", "TRITON_INTERPRET": "0", "PYTHONUNBUFFERED": "1"}
    settings |= {} if job.is_timing else {"OMP_NUM_THREADS": "1"}
    command, environment = [sys.executable, *job.arguments], os.environ | settings
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output) as process:
        try:
            return PASSED if process.wait(min(job.seconds, left)) in (0, _NO_TESTS) else FAILED
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # so that it can report what it has
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()
            return TIMED_OUT if job.seconds <= left else UNFINISHED


def run_step(jobs: list[Job], folder: Path, seconds: float) -> bool:
    """Run the jobs that have not passed yet, those that failed last. Return whether all have passed now."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline, saved = time.monotonic() + seconds, folder / "verdicts.json"
    verdicts = {job.name: UNFINISHED for job in jobs} | (json.loads(saved.read_text()) if saved.exists() else {})
    left = [job for job in jobs if verdicts[job.name] != PASSED]
    left.sort(key=lambda job: verdicts[job.name] != UNFINISHED)
    workers = 1 if any(job.is_timing for job in jobs) else min(os.cpu_count() or 1, _MOST_WORKERS)  # they compile
    print(f"{len(left)} of {len(jobs)} jobs to run. Their logs go to {folder}", flush=True)
    pool = ThreadPoolExecutor(workers)
    try:
        running = {pool.submit(run_job, job, folder / f"{job.name}.log", deadline): job for job in left}
        for future in as_completed(running):
            job, verdict = running[future], future.result()
            if job.is_timing and (log := folder / f"{job.name}.log").exists():
                print(log.read_text("utf-8", "replace"), end="")
            if verdict != UNFINISHED:
                verdicts[job.name] = verdict
                saved.write_text(json.dumps(verdicts, indent=2) + "\n")
                print(f"{verdict:<10} {job.name}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)

    print(f"\n{sum(verdicts[job.name] == PASSED for job in jobs)} of {len(jobs)} jobs have passed.")
    for verdict in (FAILED, TIMED_OUT, UNFINISHED):
        if names := [job.name for job in jobs if verdicts[job.name] == verdict]:
            print(f"{verdict}: {', '.join(names)}")
    if UNFINISHED in verdicts.values():
        print("The time is up. Run the same command again to go on.")
    elif TIMED_OUT in verdicts.values():
        print("Compiled kernels are kept, so a job that was slow and did not hang gets further if it is run again.")
    return all(verdicts[job.name] == PASSED for job in jobs)


def why_no_gpu() -> str | None:
    if not torch.version.cuda:
        return f"{sys.executable} has torch {torch.__version__}, which is not a CUDA build"
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no GPU; the driver may be too old for that build"
    return why_no_kernels(torch.device("cuda", 0))


def describe_gpu() -> tuple[str, str]:
    """Return the GPU's name, and the versions. Some builds of torch bring Triton in a package of another name."""
    import triton

    return torch.cuda.get_device_name(0), f"torch {torch.__version__}, Triton {triton.__version__}"


def results_folder(gpu: str, versions: str) -> Path:
    """Return a folder for this GPU and this code, so that no verdict outlives a change of either."""
    digest = hashlib.sha256(versions.encode())
    for path in sorted(path for part in ("src", "tests", "benchmarks") for path in (ROOT / part).rglob("*.py")):
        digest.update(path.read_bytes())
    return ROOT / "build" / "gpu" / f"{'-'.join(gpu.split())}-{digest.hexdigest()[:8]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("--minutes", type=float, default=9.5, help="when to stop (default: %(default)s)")
    given = parser.parse_args()
    if reason := why_no_gpu():
        sys.exit(f"This step needs an NVIDIA GPU that the triton backend serves: {reason}. See docs/gpu.md.")
    gpu, versions = describe_gpu()
    print(f"{gpu}, {versions}")
    folder = results_folder(gpu, versions) / given.step
    sys.exit(0 if run_step(jobs_of(given.step, folder), folder, 60 * given.minutes) else 1)


if __name__ == "__main__":
    main()
