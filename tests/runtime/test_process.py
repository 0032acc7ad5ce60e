"""A process's first call and its last, when signals, forks, finalisers and the exit come in the middle of them."""

import sys
import textwrap

import pytest

from tests.support.process import run_python

# The merge has the smallest kernels. `when_imported` acts in the middle of an import.
PRELUDE = """
import faulthandler, gc, os, signal, sys, threading, time, torch, attnkit
faulthandler.dump_traceback_later(240, exit=True)
outs, lses = [torch.full((2, 1, 16), n) for n in (1.0, 3.0)], [torch.zeros(1, 2)] * 2

def call():
    assert attnkit.merge_attention_states(outs, lses)[0].eq(2).all()

def interrupt():
    signal.raise_signal(signal.SIGINT) if os.name == "nt" else os.kill(os.getpid(), signal.SIGINT)

def when_imported(module, action):
    pending = [action]
    sys.addaudithook(lambda event, args: event == "import" and args[0] == module and pending and pending.pop()())
    return pending
"""
IN_THE_BACKEND, IN_A_KERNEL = "attnkit.backends.cpu.panels", "attnkit.backends.cpu.attention.softmax"
IN_NUMBA = "numba.core.typing.templates"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
lazy_imports = pytest.mark.parametrize(
    "module", [IN_THE_BACKEND, pytest.param(IN_A_KERNEL, marks=pytest.mark.large), IN_NUMBA]
)


@pytest.fixture
def run(tmp_path):
    """With an empty cache if the script waits for Numba."""

    def run(script):
        environment = {"ATTNKIT_CACHE_DIR": str(tmp_path)} if IN_NUMBA in script else {}
        run_python(PRELUDE + textwrap.dedent(script), **environment)

    return run


@lazy_imports
def test_a_call_works_after_ctrl_c_in_the_first(run, module):
    run(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        when_imported({module!r}, interrupt)
        try:
            call()
        except KeyboardInterrupt:
            call()
        else:
            raise AssertionError("not interrupted")
    """)


@posix_only
@lazy_imports
def test_a_child_may_call_when_forked_during_the_first_call_of_another_thread(run, module):
    run(f"""
        begun = threading.Event()
        when_imported({module!r}, lambda: (begun.set(), time.sleep(0.2)))
        threading.Thread(target=call).start()
        begun.wait()
        if os.fork() == 0:
            signal.alarm(200)
            call()
            os._exit(0)
        assert os.wait()[1] == 0
    """)


@posix_only
@lazy_imports
def test_a_signal_handler_may_call_during_the_first_call(run, module):
    run(f"""
        handled = []
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(call()))
        when_imported({module!r}, lambda: os.kill(os.getpid(), signal.SIGUSR1))
        call()
        assert handled
    """)


def test_a_finaliser_may_call_during_a_compilation(run):
    run(f"""
        finalised = []

        class Garbage:
            def __del__(self):
                finalised.append(call())

        when_imported({IN_NUMBA!r}, lambda: Garbage() and None)
        call()
        assert finalised
    """)


def test_first_calls_leave_the_state_of_the_process_alone_and_import_nothing_in_the_open():
    run_python("""
        import gc, os, random, signal, sys, threading, warnings
        import numpy, torch

        def state():
            return (
                [signal.getsignal(number) for number in signal.valid_signals()],
                os.name == "posix" and signal.pthread_sigmask(signal.SIG_BLOCK, ()),
                (dict(os.environ), list(warnings.filters), threading.enumerate(), sys.getrecursionlimit()),
                (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), numpy.geterr()),
                (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            )

        gc.disable = gc.enable = None
        before = state()
        import attnkit
        assert state() == before
        from tests.support.samples import SAMPLES
        calls = [(sample, sample.make(9)) for sample in SAMPLES.values()]
        before, unguarded = state(), []

        def note(event, arguments):
            if event == "import" and threading.current_thread() is threading.main_thread():
                unguarded.append(arguments[0])

        sys.addaudithook(note)
        for sample, call in calls:
            sample.run(call)
        assert state() == before
        assert not unguarded, unguarded
    """)


@pytest.mark.parametrize(
    ("tokens", "gradient"), [(16, False), (1024, True), (32768, False)], ids=["short", "under autograd", "long"]
)
def test_the_process_exits_while_a_daemon_thread_calls(run, tokens, gradient):
    run(f"""
        x, begun = torch.randn(1, {tokens}, 4, 64, requires_grad={gradient}), threading.Event()

        def work():
            attnkit.flash_attn(x[:, :300], x[:, :300], x[:, :300])
            while True:
                attnkit.flash_attn(x, x, x) if begun.is_set() else begun.set()

        threading.Thread(target=work, daemon=True).start()
        begun.wait()
        time.sleep(0.1)
    """)


def test_the_process_exits_while_a_daemon_thread_compiles(run):
    run(f"""
        begun = threading.Event()
        when_imported({IN_NUMBA!r}, begun.set)
        threading.Thread(target=call, daemon=True).start()
        begun.wait()
    """)


def test_an_exit_handler_may_call_and_may_join_a_thread_that_does():
    run_python("""
        import atexit, faulthandler, os, threading
        faulthandler.dump_traceback_later(240, exit=True)
        stop, finished = threading.Event(), []

        @atexit.register  # before attnkit is imported, so it runs after attnkit's own
        def finish():
            stop.set()
            worker.join()
            attnkit.rms_norm(torch.ones(2, 8))
            os._exit(0 if finished else 1)

        import torch, attnkit

        def work():
            stop.wait()
            finished.append(attnkit.flash_attn(*[torch.ones(1, 1, 1, 16)] * 3))

        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        raise SystemExit(2)
    """)
