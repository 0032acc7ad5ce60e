import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import attnkit
from attnkit.cli import plan_plot
from tests.backends.cpu.planner.pairs import covered_pairs


def test_the_table_shows_the_plan(command):
    words = "plan --q-lens 2x1,600 --kv-lens 9000,2x700 --num-heads 8 --num-kv-heads 2 --head-dim 128 --workers 5"
    result = command(
        *words.split(), *["--sparse-mode", 4, "--pre-tokens", 99, "--next-tokens", -3, "--layout-q", "BNSD"]
    )
    band = {"sparse_mode": 4, "pre_tokens": 99, "next_tokens": -3, "layout_q": "BNSD"}
    plan = attnkit.plan([1, 1, 600], [9000, 700, 700], num_heads=8, num_kv_heads=2, head_dim=128, workers=5, **band)
    rows = [line.split() for line in result.output.splitlines() if "#" in line]
    assert [(row[0], row[2]) for row in rows] == [(str(w), f"{n:,}") for w, n in enumerate(covered_pairs(plan))]
    assert f"{plan.imbalance:.3f} times the mean" in result.output


@pytest.mark.parametrize("lengths", ["--kv-lens 900,0", "--kv-lens 0", "--kv-lens 0x5", "--q-lens 1 --kv-lens 300x999"])
def test_the_picture_is_written(command, tmp_path, lengths):
    assert command("plan", *lengths.split(), "--workers", 40, "--plot", tmp_path / "plan.png").exit_code == 0
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_each_colour_covers_its_workers_share_of_the_picture():
    plan = attnkit.plan(2048, 2048, num_heads=2, sparse_mode=3, workers=3)
    canvas = FigureCanvasAgg(plan_plot.draw(plan, "A title"))
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())
    areas = np.array([(pixels == colour).all(-1).sum() for colour in plan_plot._colours(3)(range(3), bytes=True)])
    assert areas / areas.sum() == pytest.approx(covered_pairs(plan) / covered_pairs(plan).sum(), rel=0.1)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--kv-lens 5,-1", "'-1' is not a length"),
        ("--kv-lens 5 --q-lens x3", "'x3' is not a length"),
        ("--kv-lens 5,6 --q-lens 3x1", "kv_lens has 2 entries"),
        ("--kv-lens 5 --num-heads 4 --num-kv-heads 3", "num_heads is 4"),
        ("--kv-lens 99999999999x5", "at most 1048576"),
        ("--kv-lens 2000000000", "q_lens and kv_lens give"),
        ("--kv-lens 999x1 --num-heads 65536", "a batch_size of 999"),
        ("--kv-lens 5 --workers 0", "workers is 0"),
        ("--kv-lens 5 --plot out.txt", "must end in one of .png"),
        ("--kv-lens 5 --plot missing/out.png", "cannot write to missing/out.png"),
    ],
)
def test_bad_flags_are_refused(command, words, complaint):
    result = command("plan", *words.split())
    assert result.exit_code == 2
    assert complaint in result.output
