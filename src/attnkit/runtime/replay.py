"""Replay a launcher's repeated calls in native code, as a CUDA graph does a GPU's.

A small call would spend most of its time in Python: binding tensors, resetting counters and launching kernels. So once
calls repeat, with the same threads and scratch memory, the launcher lists what it does as a *script*, and one native
call plays that. The script stops at anything unexpected, before a result is written. The launcher then runs the call
after all, and either adapts or words the error.
"""

import ctypes
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Protocol

from attnkit.problem.view import Element, Operands
from attnkit.runtime import openmp
from attnkit.runtime.instructions import clear_bytes, invoke, local, pointer
from attnkit.runtime.kernel import Kernel, load
from attnkit.runtime.language import Target, Variant, constant, step
from attnkit.runtime.record import Record, pointer_to
from attnkit.runtime.strided import Bindings
from attnkit.runtime.threads import Buffers, available
from attnkit.runtime.torch_internals import tensor_abi
from attnkit.runtime.values import Pointer

_SET, _COPY, _CLEAR, _EXPECT, _LAUNCH = range(5)
_INT64 = constant(Element.INT64)
_FIRST_ITEM = tuple.__basicsize__


class Action(Record):
    verb: int
    target: int
    """The address of a field, or of a kernel's arguments."""
    value: int
    threads: int


class _Binding(Record):
    target: int
    item_size: int
    reach: int


class _Script(Record):
    handle_offset: int
    get_address: int
    get_offset: int
    get_size: int
    """The first four fields are `tensor_abi`."""
    fork: int
    fork_context: int
    tensors: int
    """The address of a Python tuple with a tensor for each binding."""
    bindings: Pointer[_Binding]
    binding_count: int
    actions: Pointer[Action]
    action_count: int
    finished: int


class _Answer(Record):
    number: int


def _field(record: Record, name: str) -> int:
    return ctypes.addressof(record) + getattr(type(record), name).offset


def assign(record: Record, name: str, value: int) -> Action:
    return Action(_SET, _field(record, name), value)


def copy(record: Record, name: str, source: Record, source_name: str) -> Action:
    return Action(_COPY, _field(record, name), _field(source, source_name))


def clear(address: int, size: int) -> Action:
    return Action(_CLEAR, address, size)


def expect(record: Record, *names: str) -> list[Action]:
    """Stop unless these fields hold what they do now."""
    return [Action(_EXPECT, _field(record, name), getattr(record, name)) for name in names]


def launch(kernel: Kernel, record: Record, team: int = 1) -> Action:
    return Action(_LAUNCH, ctypes.addressof(record), kernel.address, team)


class Launcher(Protocol):
    bindings: Bindings

    def run(self, operands: Operands, buffers: Buffers) -> None: ...

    def script(self, team: int) -> Sequence[Action]:
        """List what the last call did after binding, or nothing if that needs Python."""


class Replayer:
    """Runs a launcher's calls: in Python at first, and from its script once they repeat. It needs `tensor_abi`."""

    def __init__(self, make: Callable[..., Launcher], *arguments: Any) -> None:
        assert tensor_abi
        self._launcher, fork = make(*arguments), openmp.fork()
        self._script = _Script(*tensor_abi, fork=fork.address, fork_context=fork.context)
        self._play, self._address = load(play, Target()).run, ctypes.addressof(self._script)
        self._conditions: Any = None
        self._pick: Any = None

    def run(self, operands: Operands, buffers: Buffers) -> None:
        repeated = self._conditions == (buffers.ledger.layout, available())
        if repeated and self._pick:
            script, tensors = self._script, self._pick(operands)
            script.tensors = id(tensors)
            self._play(self._address)
            if script.finished:
                return
        self._pick = None
        self._launcher.run(operands, buffers)
        self._conditions = buffers.ledger.layout, (team := available())
        if repeated:
            self._record(self._launcher.script(team))

    def _record(self, actions: Sequence[Action]) -> None:
        script, bound = self._script, self._launcher.bindings.bound
        if actions and len(bound) > 1:
            bindings = [_Binding(_field(holder, "address"), size, reach) for _, holder, size, reach in bound]
            self._arrays = (_Binding * len(bound))(*bindings), (Action * len(actions))(*actions)
            script.bindings, script.actions = (pointer_to(ctypes.addressof(array)) for array in self._arrays)
            script.binding_count, script.action_count = len(bound), len(actions)
            self._pick = itemgetter(*(name for name, *_ in bound))


@step
def play(script: _Script) -> None:
    script.finished = _bind(script) and _act(script)


PLAYER = Variant(play, Target())


@step
def _bind(script: _Script) -> bool:
    """Do what `Bindings.bind` does, through PyTorch's C interface."""
    tensors = pointer(script.tensors + _FIRST_ITEM, _INT64)
    for index in range(script.binding_count):
        binding, handle = script.bindings[index], tensors[index] + script.handle_offset
        needed = _ask(script.get_offset, handle) * binding.item_size + binding.reach
        address = _ask(script.get_address, handle) if needed <= _ask(script.get_size, handle) else 0
        if not address:
            return False
        pointer(binding.target, _INT64)[0] = address
    return True


@step
def _ask(getter: int, handle: int) -> int:
    answer = local(_Answer)
    answer.number = 0
    invoke(getter, handle, answer)
    return answer.number


@step
def _act(script: _Script) -> bool:
    for index in range(script.action_count):
        action = script.actions[index]
        field = pointer(action.target, _INT64)
        if action.verb == _SET:
            field[0] = action.value
        elif action.verb == _COPY:
            field[0] = pointer(action.value, _INT64)[0]
        elif action.verb == _CLEAR:
            clear_bytes(action.target, action.value)
        elif action.verb == _EXPECT:
            if field[0] != action.value:
                return False
        elif action.threads == 1:
            invoke(action.value, action.target)
        else:
            invoke(script.fork, action.value, action.target, action.threads, script.fork_context)
    return True
