"""Real processes on loopback, which run a test's functions as the ranks of one Gloo group."""

import multiprocessing
import os
import pickle
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = 60  # seconds: ranks may have to compile a kernel

# Ranks are forked from one process that has paid for the imports, and has never started a thread.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["attnkit.distributed", "pytest", "torch.fx.experimental.symbolic_shapes"])


class World:
    def __init__(self, size, folder):
        self.size, (self._pipes, far_ends) = size, zip(*(_context.Pipe() for _ in range(size)), strict=True)
        self._processes = [
            _context.Process(target=_serve, args=(rank, size, folder / "store", end), daemon=True)
            for rank, end in enumerate(far_ends)
        ]
        for process, end in zip(self._processes, far_ends, strict=True):
            process.start()
            end.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join(PATIENCE)

    def outcomes(self, function, *arguments, **keywords):
        """What the call returned or raised on each rank. For one that died, an EOFError."""
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, arguments, keywords)))
        return [self._answer(pipe) for pipe in self._pipes]

    def run(self, function, *arguments, **keywords):
        outcomes = self.outcomes(function, *arguments, **keywords)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def _answer(self, pipe):
        if not pipe.poll(PATIENCE):
            self.__exit__()  # so that later tests fail at once
            raise TimeoutError("a rank hangs")
        try:
            return pickle.loads(pipe.recv_bytes())
        except EOFError as error:
            return error


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Longer than a test waits, so that no timeout passes for an error that was noticed.
    timeout = timedelta(seconds=2 * PATIENCE)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=size, timeout=timeout)
    while True:
        function, arguments, keywords = pickle.loads(pipe.recv_bytes())
        try:
            outcome = function(*arguments, **keywords)
        except Exception as error:
            traceback.print_exc()
            outcome = error.with_traceback(None)
        pipe.send_bytes(pickle.dumps(outcome))
