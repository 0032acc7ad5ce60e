"""One call, made from its seed, and all that is checked of it."""

import dis
import inspect
import math
import traceback
from contextlib import nullcontext
from itertools import chain
from random import Random
from unittest.mock import patch

import torch

import attnkit
from attnkit.backends.cpu.attention import launch
from tests.fuzz import int8
from tests.fuzz.arena import Arena
from tests.fuzz.closeness import assert_close
from tests.fuzz.mutations import Mutator, overlapping
from tests.fuzz.operators import OPERATORS
from tests.support.memory import map_tensors
from tests.support.process import THREAD_COUNTS, threads

_LARGE_SHARE = 0.02
_MOST_LISTED_ROWS = 1 << 20  # a plan's tables grow with its rows


class Trial:
    def __init__(self, seed, name=None):
        self._random = random = Random(seed)
        torch.default_generator.manual_seed(seed)
        self.name = name or random.choices([*OPERATORS], [operator.share for operator in OPERATORS.values()])[0]
        self._operator = OPERATORS[self.name]
        self._function = self._operator.function or getattr(attnkit, self.name)
        self._threads = random.choice(THREAD_COUNTS[1:]) if random.random() < _LARGE_SHARE else 1
        self._kind = random.choices(["valid", "mutated", "overlapping"], [40, 55, 5])[0]
        self._dispatched = random.random() < 0.15
        self._valid = self._call = self._operator.make(random, self._threads > 1)
        self._tall = seed % 2  # no call here is long enough to get tall row blocks by itself
        self._log, self._comparable = [], True

    def __str__(self):
        def described(x):
            if not torch.is_tensor(x):
                return f"[{', '.join(map(described, x))}]" if isinstance(x, list) else repr(x)[:60]
            return f"{x.dtype}{list(x.shape)}{x.stride() if x.layout is torch.strided else ''}".removeprefix("torch.")

        arguments = ", ".join(f"{name}={described(x)}" for name, x in self._call.items() if name != "metadata")
        how = f"{self._kind} {self._log}, {self._threads} threads{', through the dispatcher' * self._dispatched}"
        return f"{self.name}({arguments}): {how}"

    def run(self):
        """Returns "accepted" or "refused". A fault is an `AssertionError`."""
        with Arena(self._random) as arena:
            self._prepare(arena)
            try:
                with arena.watching():
                    returned = self._invoke()
            except Exception as error:
                self._check_refusal(error, arena)
                return "refused"
            assert self._kind != "overlapping", "stray write: a target that overlaps another argument was accepted"
            results = self._outcome(returned)
            assert arena.undo(self._targets()), "stray write: outside the targets and the results"
            self._check_results(returned, results)
            return "accepted"

    def _prepare(self, arena):
        random, copies = self._random, {}

        def placed(x):
            """One tensor under two names stays one. Unused storage holds NaN, unless a mutation could bring it in."""
            if id(x) not in copies:
                values = _tamed(x) if self._kind == "mutated" else x
                copies[id(x)] = x, arena.placed(values, awkward=random.random() < 0.3)
            return copies[id(x)][1]

        self._call = map_tensors(placed, self._valid)
        if self._kind == "overlapping":
            call = overlapping(random, self._call, self._operator.targets(self._call))
            self._call, self._kind = (call, self._kind) if call else (self._call, "valid")
        elif self._kind == "mutated":
            if random.random() < 0.2:  # whatever is cached must not let the next call through
                self._invoke()
            parameters = [*inspect.signature(self._function).parameters]
            mutator = Mutator(
                random, arena, parameters, lambda: map_tensors(placed, self._operator.make(random, False))
            )
            self._log = mutator.log
            for _ in range(random.choice([1, 1, 1, 2])):
                self._call = mutator.mutated(self._call)
            self._comparable = mutator.comparable

    def _invoke(self):
        tall = patch.object(launch, "_TALL_BLOCKS_EACH", 0) if self._tall else nullcontext()
        with tall, threads(self._threads), torch.device("cpu") if self._dispatched else nullcontext():
            returned = self._seeded_call()
        on_meta = any(torch.is_tensor(x) and x.is_meta for x in self._call.values())
        if (
            isinstance(returned, attnkit.Plan)
            and not on_meta
            and sum(returned.q_lens) * returned.num_heads < _MOST_LISTED_ROWS
        ):
            assert len(returned.loads) == returned.workers  # which runs the planner
        return returned

    def _seeded_call(self):
        """So that dropout without a seed of its own draws the same one on each backend."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return self._function(**self._call)

    def _check_refusal(self, error, arena):
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        where = f"{error!r} at {frame.f_code.co_filename}:{frame.f_lineno}"
        assert arena.undo([]), f"stray write: before {where}"
        assert self._kind != "valid", f"wrong result: a valid call raised {where}"
        deliberate = frame.f_globals["__name__"].startswith("attnkit") and _stopped_at_raise(error.__traceback__)
        assert deliberate, f"unclear error: {where}"
        assert type(error) in (ValueError, NotImplementedError), f"unclear error: {where}"

    def _targets(self):
        """But not one whose memory was freed, which a call without tokens accepts: reading it would crash."""
        given = [x for name in self._operator.targets(self._call) if torch.is_tensor(x := self._call.get(name))]
        return [x for x in given if not x.numel() or x.untyped_storage().nbytes()]

    def _outcome(self, returned):
        """Copies of the results, and then of the targets."""
        results = returned if isinstance(returned, tuple) else [returned] if torch.is_tensor(returned) else []
        others = [target for target in self._targets() if not any(target is result for result in results)]
        return [x.detach().clone() for x in (*results, *others) if x is not None]

    def _check_results(self, returned, results):
        """A mutated call may mean what no formula here covers, so the reference backend judges it."""
        operator, valid = self._operator, self._kind == "valid"
        if valid and operator.check_plan:
            return operator.check_plan(returned, self._valid)
        expected = operator.formula(self._valid) if valid and operator.formula else self._on_the_reference()
        if self._comparable and (slack := operator.slack(self._call)) < math.inf:
            coded = int8.multiplies_in_int8(self.name, self._call)
            others = int8.references(self.name, self._on_the_reference) if coded else ()
            assert_close(results, chain([(expected, 0)], others), slack)

    def _on_the_reference(self):
        try:
            with attnkit.backend("reference"):
                return self._outcome(self._seeded_call())
        except ValueError as error:
            raise AssertionError(f"wrong result: the reference refuses the call with {error!r}") from None


def _tamed(x):
    """Without what marks unused memory: NaN, an infinite E8M0 scale, or equal keys, whose weights all round alike."""
    if x.dtype == torch.uint8:
        return x.where(x != 255, 127)
    if x.dtype == torch.int8:
        return x.where(x != 127, torch.randint_like(x, -127, 128))
    return x.float().nan_to_num(0.5, math.inf, -math.inf).to(x.dtype) if x.is_floating_point() else x


def _stopped_at_raise(trace):
    """Rather than inside some other operation, whose message would not name the argument."""
    while trace.tb_next:
        trace = trace.tb_next
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
