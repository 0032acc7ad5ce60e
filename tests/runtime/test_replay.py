"""Repeated calls, which native code replays, against the same calls through their launchers."""

import pytest
import torch

import attnkit
from attnkit.runtime.strided import Bindings
from tests.support.accuracy import assert_identical
from tests.support.process import stop_replays, threads
from tests.support.samples import SAMPLES, THREADED, with_fresh_targets

_REPLAYED = ("flash_attn, prefill", "flash_attn, decode", "linear", "rms_norm", "rope", "swiglu", "write_kv_cache")


def in_python(run):
    with pytest.MonkeyPatch.context() as patch:
        stop_replays(patch)
        return run()


def repeat(run):
    for _ in range(3):
        run()


@pytest.mark.parametrize("length", [5, THREADED])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_replay_reads_and_writes_its_own_tensors(name, length):
    sample = SAMPLES[name]
    earlier, call = sample.make(length), sample.make(length)
    with threads(3):
        repeat(lambda: sample.run(with_fresh_targets(earlier)))
        assert_identical(sample.run(with_fresh_targets(call)), in_python(lambda: sample.run(with_fresh_targets(call))))


@pytest.mark.parametrize("name", _REPLAYED)
def test_repeated_calls_skip_their_launcher(name, monkeypatch):
    sample = SAMPLES[name]
    call = sample.make(5)
    repeat(lambda: sample.run(call))
    monkeypatch.setattr(Bindings, "bind", lambda *_: pytest.fail("the launcher ran"))
    sample.run(call)


def test_lengths_threads_and_scratch_memory_may_change_between_replays():
    q, k, lengths = torch.randn(2, 1, 4, 32), torch.randn(2, 9000, 1, 32), torch.tensor([0, 0])

    def run():
        return attnkit.flash_attn(q, k, k, seqused_kv=lengths)

    for count, first, second in ((2, 5, 0), (2, 9000, 3), (2, 9000, 9000), (5, 9000, 9000), (1, 7, 9000), (2, 0, 0)):
        lengths[:] = torch.tensor([first, second])
        with threads(count):
            found = [run() for _ in range(4)]
            assert_identical(found, [in_python(run)] * 4)
            repeat(run)
            with threads(count + 9):  # which moves the scratch memory
                attnkit.flash_attn(k[:, :9], k[:, :9], k[:, :9])
            assert_identical(run(), found[0])


def test_a_replay_refuses_what_the_launcher_would():
    q, k, lengths = torch.randn(1, 1, 2, 16), torch.randn(1, 8, 2, 16), torch.tensor([8])
    repeat(lambda: attnkit.flash_attn(q, k, k, seqused_kv=lengths))
    with pytest.raises(ValueError, match="seqused_kv"):
        attnkit.flash_attn(q, k, k, seqused_kv=lengths + 1)
    for held in (0, 4 * q.numel() + 4 * 7 - 1):
        repeat(lambda: attnkit.flash_attn(q, k, k, seqused_kv=lengths))
        shrunk = torch.randn(7 + q.numel())[7:].view(q.shape)
        shrunk.untyped_storage().resize_(held)
        with pytest.raises(ValueError, match=f"q needs 156 bytes, but its storage holds {held}"):
            attnkit.flash_attn(shrunk, k, k, seqused_kv=lengths)
