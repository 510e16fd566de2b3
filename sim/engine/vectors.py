"""Vector arithmetic as LLVM IR, with ordinary operators, and the instruction sets that it can be written for."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from bittrue.graphs.errors import InputError

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class Value:
    """A scalar or a vector of integers. Scalars and Python integers are spread over the other operand's lanes."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value

    @property
    def lanes(self) -> int:
        return int(getattr(self.ir.type, "count", 0))

    def _new(self, value: Any) -> "Value":
        return Value(self.builder, value)

    def _like(self, other: "Value | float") -> Any:
        if not isinstance(other, Value):
            return self.ir.type([other] * self.lanes if self.lanes else other)
        return other.to(self.ir.type.element).spread(self.lanes).ir if self.lanes > other.lanes else other.ir

    def __add__(self, other: "Value | int") -> "Value":
        return self._new(self.builder.add(self.ir, self._like(other)))

    def __sub__(self, other: "Value | int") -> "Value":
        return self._new(self.builder.sub(self.ir, self._like(other)))

    def __mul__(self, other: "Value | int") -> "Value":
        return self._new(self.builder.mul(self.ir, self._like(other)))

    def __and__(self, other: "Value | int") -> "Value":
        return self._new(self.builder.and_(self.ir, self._like(other)))

    def __xor__(self, other: "Value | int") -> "Value":
        return self._new(self.builder.xor(self.ir, self._like(other)))

    def __lshift__(self, other: "Value | int") -> "Value":
        return self._new(self.builder.shl(self.ir, self._like(other)))

    def __rshift__(self, other: "Value | int") -> "Value":
        return self._new(self.builder.ashr(self.ir, self._like(other)))

    def __lt__(self, other: "Value | int") -> "Value":
        return self._new(self.builder.icmp_signed("<", self.ir, self._like(other)))

    def choose(self, yes: "Value", no: "Value | int") -> "Value":
        return yes._new(self.builder.select(self.ir, yes.ir, yes._like(no)))

    def min(self, other: "Value | int") -> "Value":
        return (self < other).choose(self, other)

    def max(self, other: "Value | int") -> "Value":
        return (self._new(self._like(other)) < self).choose(self, other)

    def to(self, element: Any, *, signed: bool = True) -> "Value":
        """Each lane widened or cut to `element`."""
        wanted = ir.VectorType(element, self.lanes) if self.lanes else element
        if element.width <= getattr(self.ir.type, "element", self.ir.type).width:
            return self._new(self.builder.trunc(self.ir, wanted))
        return self._new((self.builder.sext if signed else self.builder.zext)(self.ir, wanted))

    def view(self, element: Any) -> "Value":
        """The same bits, as lanes of `element`."""
        lanes = self.lanes * self.ir.type.element.width // element.width
        return self._new(self.builder.bitcast(self.ir, ir.VectorType(element, lanes)))

    def spread(self, lanes: int) -> "Value":
        empty = ir.VectorType(self.ir.type, lanes)(None)
        first = self.builder.insert_element(empty, self.ir, I32(0))
        return self._new(self.builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None)))

    def pick(self, other: "Value", lanes: range) -> "Value":
        """Those lanes of the two vectors laid end to end."""
        return self._new(self.builder.shuffle_vector(self.ir, other.ir, self.constant(I32, list(lanes)).ir))

    def constant(self, element: Any, values: list[int]) -> "Value":
        return self._new(ir.VectorType(element, len(values))(values))

    def call(self, name: str, result: Any, *arguments: "Value") -> "Value":
        """An LLVM intrinsic, with this value as its first argument."""
        values = [argument.ir for argument in (self, *arguments)]
        kind = ir.FunctionType(result, [value.type for value in values])
        return self._new(self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), values))

    # A 64-bit scalar also serves as an address.

    def pointer(self, kind: Any) -> "Value":
        return self._new(self.builder.inttoptr(self.ir, kind.as_pointer()))

    def load(self, element: Any, lanes: int = 0) -> "Value":
        return self._new(
            self.builder.load(self.pointer(ir.VectorType(element, lanes) if lanes else element).ir, align=1)
        )

    def store(self, value: "Value") -> None:
        self.builder.store(value.ir, self.pointer(value.ir.type).ir, align=1)

    def prefetch(self) -> None:
        """Into the second-level cache. Any address is harmless."""
        self.pointer(I8).call("llvm.prefetch.p0", ir.VoidType(), *(self._new(I32(flag)) for flag in (0, 2, 1)))

    def offset(self, position: int) -> "Value":
        """Entry `position` of the table of 32-bit offsets at this address."""
        return (self + 4 * position).load(I32).to(I64)

    def when(self) -> AbstractContextManager[Any]:
        """A block that runs only if this comparison holds."""
        block: AbstractContextManager[Any] = self.builder.if_then(self.ir)
        return block

    @contextmanager
    def times(self) -> Iterator["Value"]:
        """A loop that runs this many times, and its counter."""
        with cgutils.for_range(self.builder, self.ir) as loop:
            yield self._new(loop.index)

    @contextmanager
    def few_times(self) -> Iterator["Value"]:
        """As `times`, for a count so small that unrolling would cost more than it saves."""
        module = self.builder.module
        with self.times() as counter:
            yield counter
            last = self.builder.block
        loop = module.add_metadata([last.name, module.add_metadata(["llvm.loop.unroll.disable"])])
        loop.operands = (loop, loop.operands[1])  # LLVM knows a loop's hints by their naming themselves first
        last.terminator.set_metadata("llvm.loop", loop)


class Variable:
    """A value that changes within a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._initial, self._slot = initial, cgutils.alloca_once_value(initial.builder, initial.ir)

    @property
    def value(self) -> Value:
        return self._initial._new(self._initial.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        new.builder.store(new.ir, self._slot)


def kernel(emit: Callable[..., None]) -> Any:
    """Make `emit(isa, *values)` callable from numba as `kernel(isa_name, (integers...))`."""
    count = len(inspect.signature(emit).parameters) - 1

    def typed(context: Any, name: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            unpacked = (Value(builder, builder.extract_value(values[1], i)) for i in range(count))
            emit(INSTRUCTION_SETS[name.literal_value], *unpacked)

        if not isinstance(name, numba.types.StringLiteral):
            return None
        return numba.void(name, numba.types.UniTuple(numba.int64, count)), generate

    typed.__name__ = typed.__qualname__ = emit.__name__
    return intrinsic(prefer_literal=True)(typed)


def _at(context: Any, address: Any, kind: Any) -> Any:
    """An address as a pointer to `kind`, for indexing."""
    pointer = numba.types.CPointer(kind.dtype)
    return pointer(numba.int64, kind), lambda context, b, _, values: b.inttoptr(
        values[0], context.get_value_type(pointer)
    )


at: Any = intrinsic(_at)


def _dot_vnni(sums: Value, x: Value, w: Value) -> Value:
    return sums.call("llvm.x86.avx512.vpdpbusd.512", sums.ir.type, x.view(I8), w.view(I8))


def _dot_avx2(sums: Value, x: Value, w: Value) -> Value:
    return sums + x.view(I8).call("llvm.x86.avx2.pmadd.ub.sw", sums.ir.type, w.view(I8))


def _dot_portable(sums: Value, x: Value, w: Value) -> Value:
    for byte in range(4):
        sums += ((x >> 8 * byte) & 255) * ((w << 24 - 8 * byte) >> 24)
    return sums


def _short_vnni(sums: Value, x: Value, w: Value) -> Value:
    return sums.call("llvm.x86.avx512.vpdpwssd.512", sums.ir.type, x.view(I16), w.view(I16))


def _short_avx2(sums: Value, x: Value, w: Value) -> Value:
    return sums + x.view(I16).call("llvm.x86.avx2.pmadd.wd", sums.ir.type, w.view(I16))


def _short_portable(sums: Value, x: Value, w: Value) -> Value:
    return sums + ((x << 16) >> 16) * ((w << 16) >> 16) + (x >> 16) * (w >> 16)


def _store_masked(address: Value, codes: Value, mask: Value) -> None:
    alignment = Value(address.builder, I32(1))
    codes.call(f"llvm.masked.store.v{codes.lanes}i8.p0", ir.VoidType(), address.pointer(codes.ir.type), alignment, mask)


def _store_blended(address: Value, codes: Value, mask: Value) -> None:
    address.store(mask.choose(codes, address.load(I8, codes.lanes)))


@dataclass(frozen=True)
class InstructionSet:
    """A tile is `pixels` by one or two vectors of `lanes` channels, which is what fits the registers.

    `dot` adds to each 32-bit lane the four products of its unsigned bytes in x and its signed bytes in w. Where it is
    `bundled`, it adds two products to each 16-bit lane instead, and the weights must suit that: see bundles.py.
    `short_product` adds to each 32-bit lane the two products of its signed 16-bit words.
    """

    features: tuple[str, ...]
    lanes: int
    pixels: int
    dot: Callable[[Value, Value, Value], Value]
    short_product: Callable[[Value, Value, Value], Value]
    store: Callable[[Value, Value, Value], None]
    bundled: bool = False


INSTRUCTION_SETS = {
    "vnni": InstructionSet(("avx512vnni", "avx512bw", "avx512vl"), 16, 8, _dot_vnni, _short_vnni, _store_masked),
    "avx2": InstructionSet(("avx2",), 8, 4, _dot_avx2, _short_avx2, _store_blended, bundled=True),
    "portable": InstructionSet((), 8, 4, _dot_portable, _short_portable, _store_blended),
}


def available_instruction_sets() -> list[str]:
    """Those of the CPU that numba compiles for, fastest first."""
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return [name for name, entry in INSTRUCTION_SETS.items() if all(f"+{f}" in features for f in entry.features)]


def choose_instruction_set(name: str | None) -> str:
    available = available_instruction_sets()
    if name not in (None, *available):
        raise InputError(f"This CPU has no {name!r} kernels. Choose from {available}.")
    return name or available[0]
