"""What `selftest` and `bench` tell the owner of a CPU with AMX. No tile instruction runs."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import attnkit
from attnkit.backends import current_choice
from attnkit.backends.cpu import isa
from attnkit.bench.worker import WorkerDiedError
from attnkit.cli import advice, bench, selftest


@pytest.fixture
def owner(monkeypatch, command):
    """Runs a command on a mocked CPU, given AMX's error as a share of the limit, and its times over the default's."""
    monkeypatch.setattr(isa, "host_features", lambda: frozenset(isa.ISAS["amx"].needs))
    monkeypatch.setattr(isa.amx, "_ask_linux", lambda: 0)
    monkeypatch.setattr(bench, "measure", lambda *_: None)
    worker = SimpleNamespace(ask=lambda function, *arguments: function(None, *arguments))
    monkeypatch.setattr(advice, "fresh_worker", lambda _: nullcontext(worker))
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(advice, "time", clock)

    def run(*words, error=lambda: 0.5, times=(0.25, 0.5)):
        def taking(time):
            return lambda: setattr(clock, "now", clock.now + (time if current_choice().isa == "amx" else 1))

        case = SimpleNamespace(name="a  call", share_of_allowed_error=lambda name: error() if name == "amx" else 0.5)
        monkeypatch.setattr(selftest, "_cases", lambda _: [case])
        monkeypatch.setattr(advice, "_timed_calls", lambda: dict(zip("AB", map(taking, times), strict=True)))
        result = command(*words)
        return result.exit_code, " ".join(result.output.split())

    return run


def crash():
    raise WorkerDiedError("killed by SIGILL")


@pytest.mark.parametrize("words", [["selftest"], ["bench", "P1"]], ids=["selftest", "bench"])
@pytest.mark.parametrize(
    ("found", "said"),
    [
        ({}, "Its speed over avx512's is 4.00x for A, 2.00x for B. Turn it on: set ATTNKIT_ISA=amx."),
        ({"times": (0.25, 2)}, "4.00x for A, 0.50x for B. Leave it off."),
        ({"times": (0.99, 1)}, "1.01x for A, 1.00x for B. Leave it off."),
        ({"error": lambda: 1.5}, "It fails 1 of the self-test's calls, such as: a call. Leave it off."),
        ({"error": lambda: float("nan")}, "such as: a call. Leave it off."),
        ({"error": crash}, "It could not run: killed by SIGILL. Leave it off."),
    ],
    ids=["right and faster", "partly slower", "no faster", "wrong", "NaN", "a crash"],
)
def test_amx_is_advised_only_if_it_is_right_and_faster(owner, words, found, said):
    status, output = owner(*words, **found)
    assert status == 0
    assert output.endswith(said)


def test_amx_that_is_on_is_judged_too(owner):
    with attnkit.backend("cpu", isa="amx"):
        assert owner("selftest")[1].endswith("Keep it on.")
        status, output = owner("selftest", error=lambda: 2)
    assert status == 1
    assert output.endswith("Turn it off: unset ATTNKIT_ISA.")


def test_other_cpus_and_a_named_isa_get_no_advice(owner, monkeypatch):
    assert owner("selftest", "--isa", "avx2")[1].endswith("All 1 calls passed")
    monkeypatch.setattr(isa, "host_features", lambda: frozenset(isa.ISAS["avx512bf16"].needs))
    assert owner("selftest")[1].endswith("All 1 calls passed")
