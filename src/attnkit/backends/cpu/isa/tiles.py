"""AMX's instructions, and a model of them for its twin.

A thread has eight tile registers, whose shapes its tile configuration sets. Here each is 16 rows of 16 lanes, and a
lane holds one sum, two bfloat16 or four bytes. One instruction multiplies two tiles, and adds that to a third:

    c[m, n] += sum over k of a[m, k] . b[k, n]
"""

import struct
from collections.abc import Iterator
from enum import Enum
from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.simd.memory import HIGH_HALF
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, magnitude, read, select
from attnkit.problem.view import Element
from attnkit.runtime.instructions import fetch_add, on_stack
from attnkit.runtime.values import ADDRESS, F32, I8, I32, I64, Int, Pointer, as_int, call, counting, emit, loop, when

REGISTERS, ROW_BYTES = 8, 4 * LANES
TILE_BYTES = LANES * ROW_BYTES
_LAYOUT = struct.Struct("<BB14x8H16x8B8x")  # the palette, a row to resume at, each tile's bytes in a row, and its rows
CONFIGURATION = _LAYOUT.pack(1, 0, *[ROW_BYTES] * REGISTERS, *[LANES] * REGISTERS)
_SIGN, _LEAST_NORMAL = -(1 << 31), 1 << 23


class Product(Enum):
    """The multiply instructions."""

    BFLOAT16 = "tdpbf16ps"
    SIGNED = "tdpbssd"
    BY_UNSIGNED = "tdpbsud"
    """The bytes of `a` have signs, and those of `b` have none."""


def tile_unit() -> "Tiles":
    """Return the tile registers, for one microkernel. They hold nothing from an earlier one."""
    return EmulatedTiles() if isa().emulated else Tiles()


class Tiles:
    """Emits tile instructions. Registers are numbered at compile time, and strides are in bytes."""

    def zero(self, tile: int) -> None:
        _intrinsic("tilezero", I8(tile))

    def load(self, tile: int, source: Pointer[Any], stride: int = ROW_BYTES) -> None:
        _intrinsic("tileloadd64", I8(tile), source.ir, as_int(stride))

    def store(self, tile: int, target: Pointer[Any], stride: int = ROW_BYTES) -> None:
        _intrinsic("tilestored64", I8(tile), target.ir, as_int(stride))

    def multiply(self, product: Product, c: int, a: int, b: int) -> None:
        _intrinsic(product.value, I8(c), I8(a), I8(b))

    def claim(self) -> Pointer[Any]:
        """Give this thread our configuration, and return the one that it had, on the stack.

        oneDNN and PyTorch run on the same threads, and may remember what they last loaded. Loading is slow, so a
        stage inside another does not do it again.
        """
        before, ours = (on_stack(Element.INT8, _LAYOUT.size) for _ in range(2))
        self._store_configuration(before)
        with when(_is_ours(before), "==", 0):
            ours.write(_ours())
            self._load_configuration(ours)
        return before

    def restore(self, before: Pointer[Any]) -> None:
        """Undo `claim`. Tiles that nobody had configured are released, or each context switch would save their 8 KB."""
        palette = before[0]
        with when(palette, "==", 0):
            self._release()
        with when(palette, "!=", 0), when(_is_ours(before), "==", 0):
            self._load_configuration(before)

    def _store_configuration(self, target: Pointer[Any]) -> None:
        _intrinsic("sttilecfg", target.ir)

    def _load_configuration(self, source: Pointer[Any]) -> None:
        _intrinsic("ldtilecfg", source.ir)

    def _release(self) -> None:
        _intrinsic("tilerelease")


def _intrinsic(name: str, *arguments: ir.Value) -> None:
    call(f"llvm.x86.{name}", ir.VoidType(), *arguments)


def _ours() -> ir.Value:
    return ir.VectorType(I8, _LAYOUT.size)(list(CONFIGURATION))


def _is_ours(configuration: Pointer[Any]) -> Any:
    whole = ir.IntType(8 * _LAYOUT.size)
    return Int(emit().zext(emit().icmp_signed("==", configuration.read(whole), emit().bitcast(_ours(), whole)), I64))


class EmulatedTiles(Tiles):
    """The same in portable operations, after the pseudocode in Intel's manual. It refuses what the CPU would.

    Kernels have no thread-local memory, so the registers are on the stack, and each compiled stage only counts the
    threads that have configured tiles in it. A tile instruction traps if there are none.
    """

    def __init__(self) -> None:
        palette, resumed_row, *sizes = _LAYOUT.unpack(CONFIGURATION)
        shapes = set(zip(sizes[REGISTERS:], sizes[:REGISTERS], strict=True))
        if (palette, resumed_row, shapes) != (1, 0, {(LANES, ROW_BYTES)}):
            raise ValueError("only whole tiles of palette 1 are modelled")
        self._registers = on_stack(Element.INT8, REGISTERS * TILE_BYTES)

    def zero(self, tile: int) -> None:
        for _, row in self._rows(tile):
            row.write(filled(0.0).ir)

    def load(self, tile: int, source: Pointer[Any], stride: int = ROW_BYTES) -> None:
        for index, row in self._rows(tile):
            row.write(read(source.plus_bytes(index * stride), I32).ir)

    def store(self, tile: int, target: Pointer[Any], stride: int = ROW_BYTES) -> None:
        for index, row in self._rows(tile):
            target.plus_bytes(index * stride).write(read(row, I32).ir)

    def multiply(self, product: Product, c: int, a: int, b: int) -> None:
        if len({c, a, b}) < 3:
            raise ValueError(f"{product.value} needs three different tiles")
        for m, row in self._rows(c):
            left, right = self._row(a, m), self._row(b, 0)
            if product is Product.BFLOAT16:
                row.write(_add_pairs(read(row, F32), left, right).ir)
            else:
                row.write(_add_bytes(read(row, I32), left, right, product is Product.SIGNED).ir)

    def _row(self, tile: int, index: int) -> Pointer[Any]:
        if not 0 <= tile < REGISTERS:
            raise ValueError(f"there is no tile {tile}")
        return self._registers + (index * ROW_BYTES + tile * TILE_BYTES)

    def _rows(self, tile: int) -> Iterator[tuple[int, Pointer[Any]]]:
        with when(fetch_add(_configured_threads(), 0), "==", 0):
            call("llvm.trap", ir.VoidType())
        for index in counting(LANES):
            yield index, self._row(tile, index)

    def _store_configuration(self, target: Pointer[Any]) -> None:
        target.write(filled(0, I8, _LAYOUT.size).ir)

    def _load_configuration(self, source: Pointer[Any]) -> None:
        fetch_add(_configured_threads(), _is_ours(source))

    def _release(self) -> None:
        fetch_add(_configured_threads(), -1)


def _configured_threads() -> Pointer[int]:
    module, name = emit().module, "configured_threads"
    if name not in module.globals:
        count = ir.GlobalVariable(module, I64, name)
        count.initializer, count.linkage = I64(0), "linkonce_odr"
    return Pointer(emit().bitcast(module.globals[name], ADDRESS), Element.INT64)


def _operands(a: Pointer[Any], b: Pointer[Any], k: int) -> tuple[Vector, Vector]:
    return read(a + k * 4, I32, 1).shuffled([0] * LANES), read(b + k * ROW_BYTES, I32)


def _add_pairs(c: Vector, a: Pointer[Any], b: Pointer[Any]) -> Vector:
    """The pairs' first and second products are summed apart, from zero, and only then added together and to `c`."""

    def add_step(k: int, sums: list[Vector]) -> list[Vector]:
        halves = ([_flushed(half.bits_as(F32)) for half in (x << 16, x & HIGH_HALF)] for x in _operands(a, b, k))
        return [_flushed(fma(*terms)) for terms in zip(*halves, sums, strict=True)]

    first, second = loop(LANES, [filled(0.0)] * 2, add_step)
    return _flushed(_flushed(c) + _flushed(first + second))


def _flushed(x: Vector) -> Vector:
    """Denormals go in and come out as zeros, whatever the thread's floating-point mode."""
    return select(magnitude(x).bits_as(I32) < _LEAST_NORMAL, (x.bits_as(I32) & _SIGN).bits_as(F32), x)


def _add_bytes(c: Vector, a: Pointer[Any], b: Pointer[Any], b_is_signed: bool) -> Vector:
    """The sums wrap around, and never saturate."""

    def byte(lanes: Vector, index: int, is_signed: bool) -> Vector:
        top = lanes << 24 - 8 * index
        return Vector(emit().ashr(top.ir, top.like(24).ir)) if is_signed else top >> 24

    def add_step(k: int, sums: list[Vector]) -> list[Vector]:
        left, right = _operands(a, b, k)
        return [sum((byte(left, i, True) * byte(right, i, b_is_signed) for i in range(4)), sums[0])]

    return loop(LANES, [c], add_step)[0]
