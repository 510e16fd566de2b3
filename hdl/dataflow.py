"""Arithmetic on one value at a time, as a graph whose products take turns on any number of multipliers.

Every value passes through the same schedule, and values start a multiple of `interval` cycles apart. So two products
can share a multiplier if their cycles differ modulo `interval`. An interval of 1 gives a plain pipeline.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from amaranth import Cat, Module, Mux, Shape, Signal, Value, signed
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bittrue.hdl.memories import Image, Rom


@dataclass(frozen=True, eq=False)
class Node:
    """`compute(*operands)`, or the word of `image` at an operand, or else the product of two, or else the input."""

    name: str
    shape: Shape
    operands: tuple["Node", ...] = ()
    compute: Callable[..., Value] | None = None
    image: Image | None = None

    @property
    def is_product(self) -> bool:
        return bool(self.operands) and not (self.compute or self.image)

    @property
    def cycles(self) -> int:
        """A multiplier has registers before it and after it."""
        return 2 if self.is_product else int(bool(self.operands))


class Flow:
    """Nodes in the order in which they get their turn. The first is the input."""

    def __init__(self, shape: Shape) -> None:
        self.input = Node("x", shape)
        self.nodes = [self.input]
        self.outputs: list[Node] = []
        self.products: dict[frozenset[Node], Node] = {}

    def logic(self, name: str, compute: Callable[..., Value], *operands: Node, shape: Shape | None = None) -> Node:
        """One cycle's work. `shape` is known to hold the result."""
        shape = compute(*(Signal(node.shape) for node in operands)).shape() if shape is None else shape
        return self._add(Node(name, shape, operands, compute))

    def read(self, name: str, image: Image, address: Node) -> Node:
        return self._add(Node(name, Shape(image.width), (address,), image=image))

    def product(self, a: Node, b: Node) -> Node:
        """Of two signed nodes. It is computed once, however often it is asked for."""
        if (pair := frozenset((a, b))) not in self.products:
            operands = (a, b) if a.shape.width >= b.shape.width else (b, a)
            shape = signed(a.shape.width + b.shape.width)
            self.products[pair] = self._add(Node(f"{a.name}_by_{b.name}", shape, operands))
        return self.products[pair]

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    @property
    def foldings(self) -> dict[int, int]:
        """From the slowest to the fastest, each interval that is worth having, with the multipliers that it takes."""
        count = len(self.products)
        intervals = [-(-count // multipliers) for multipliers in range(1, count + 1)] or [1]
        return {interval: -(-count // interval) for interval in intervals}


class Schedule:
    """The cycle in which each node starts: the first with its operands ready and, for a product, a multiplier free."""

    def __init__(self, flow: Flow, multipliers: int, interval: int) -> None:
        if interval < 1 or multipliers * interval < len(flow.products):
            raise ValueError(f"{len(flow.products)} products do not fit {multipliers} multipliers x {interval} cycles")
        self.flow, self.interval = flow, interval
        self.starts: dict[Node, int] = {}
        self.turns: list[list[Node]] = []
        """The products of each multiplier."""
        taken: Counter[int] = Counter()
        for node in flow.nodes:
            start = max(map(self.ready, node.operands), default=0)
            if node.is_product:
                start = next(cycle for cycle in itertools.count(start) if taken[cycle % interval] < multipliers)
                if taken[start % interval] == len(self.turns):
                    self.turns.append([])
                self.turns[taken[start % interval]].append(node)
                taken[start % interval] += 1
            self.starts[node] = start
        self.latency = max(map(self.ready, flow.outputs))

    @classmethod
    def quickest(cls, flow: Flow, multipliers: int | None = None) -> "Schedule":
        """The least latency on at most so many multipliers, and then the shortest interval that keeps it."""
        count = max(len(flow.products), 1)
        multipliers = multipliers or count
        alone = cls(flow, multipliers, 4 * len(flow.nodes)).latency
        schedules = (cls(flow, multipliers, interval) for interval in itertools.count(-(-count // multipliers)))
        return next(schedule for schedule in schedules if schedule.latency <= alone)

    @classmethod
    def densest(cls, flow: Flow, multipliers: int | None = None) -> "Schedule":
        """The shortest interval on at most so many multipliers, and the fewest multipliers that keep it."""
        interval = min(cycles for cycles, needed in flow.foldings.items() if needed <= (multipliers or needed))
        return cls(flow, flow.foldings[interval], interval)

    def ready(self, node: Node) -> int:
        return self.starts[node] + node.cycles

    def lasts(self, node: Node) -> int:
        """For how many cycles a result stays where it was made."""
        return self.interval if node.compute or node.image else 1

    @property
    def operand_bits(self) -> list[tuple[int, int]]:
        """The signed widths of both operands of each multiplier."""
        widths = ([max(node.operands[side].shape.width for node in turns) for side in (0, 1)] for turns in self.turns)
        return [(first, second) for first, second in widths]

    @property
    def register_bits(self) -> int:
        """Those of results and of their delayed copies, without the multipliers' own."""
        needed = dict.fromkeys(self.flow.nodes, 0) | dict.fromkeys(self.flow.outputs, self.latency)
        for node, start in self.starts.items():
            needed |= {operand: max(needed[operand], start) for operand in node.operands}
        waits = {node: max(cycle + 1 - self.ready(node) - self.lasts(node), 0) for node, cycle in needed.items()}
        copies = {node: bool(node.compute) - (-wait // self.interval) for node, wait in waits.items()}
        return self.latency + sum(int(node.shape.width) * count for node, count in copies.items())

    @property
    def logic_bits(self) -> int:
        """Those of adders and the like, and of the choices before shared multipliers."""
        choices = sum((len(turns) - 1) * sum(bits) for turns, bits in zip(self.turns, self.operand_bits, strict=True))
        return choices + sum(int(node.shape.width) for node in self.flow.nodes if node.compute)


class FlowCircuit(wiring.Component):
    """Takes values on the stream `i`. `schedule.latency` cycles later, `valid` is high and the results are on `y`.

    It never stalls. `i.ready` is low only in cycles in which a value would meet an earlier one in a multiplier.
    `name` starts the names of the hex images.
    """

    def __init__(self, schedule: Schedule, name: str) -> None:
        self.schedule, self.name, flow = schedule, name, schedule.flow
        shape = max((node.shape for node in flow.outputs), key=lambda shape: shape.width)
        results = {"y": Out(shape).array(len(flow.outputs)), "valid": Out(1)}
        super().__init__({"i": In(stream.Signature(flow.input.shape)), **results})

    def elaborate(self, platform: Any) -> Module:
        m, schedule, interval = Module(), self.schedule, self.schedule.interval
        # One bit for each cycle of the schedule says whether a value is there. It is the only state that is reset.
        later = Signal(max(schedule.latency, interval), name="under_way")
        present = [self.i.valid & self.i.ready, *later]
        m.d.sync += later.eq(Cat(present[:-1]))
        busy = max([interval - 1, *(schedule.starts[node] for node in schedule.flow.products.values())])
        clashes = [present[cycle] for cycle in range(busy + 1) if cycle % interval]
        m.d.comb += self.i.ready.eq(~Cat(clashes).any() if clashes else 1)

        def register(name: str, shape: Shape, value: Value, cycle: int) -> Signal:
            signal = Signal(shape, name=name, reset_less=True)
            m.d.sync += signal.eq(Mux(present[cycle], value, signal) if interval > 1 else value)
            return signal

        def at(node: Node, cycle: int) -> Value:
            """A node's result in `cycle`: where it was made, or in a chain of copies that each keep it for a time."""
            last = schedule.ready(node) + schedule.lasts(node) - 1
            chain, copy = copies[node], -(-max(cycle - last, 0) // interval)
            for n in range(len(chain), copy + 1):
                chain.append(register(f"{node.name}_{n}", node.shape, chain[-1], last + (n - 1) * interval))
            return chain[copy]

        copies = {node: [Signal(node.shape, name=node.name)] for node in schedule.flow.nodes}
        m.d.comb += copies[schedule.flow.input][0].eq(self.i.payload)
        for node, start in schedule.starts.items():
            if node.compute:
                value = node.compute(*(at(operand, start) for operand in node.operands))
                copies[node] = [register(node.name, node.shape, value, start)]
            elif node.image:
                m.submodules[node.name] = rom = Rom(f"{self.name}_{node.name}", node.image)
                m.d.comb += [rom.address.eq(at(node.operands[0], start)), rom.read.eq(present[start])]
                copies[node] = [rom.data]
        for number, (turns, widths) in enumerate(zip(schedule.turns, schedule.operand_bits, strict=True)):
            a, b = (Signal(signed(bits), name=f"operand{number}", reset_less=True) for bits in widths)
            product = Signal(signed(sum(widths)), name=f"product{number}", reset_less=True)
            cycles = [schedule.starts[node] for node in turns]
            for side, operand in enumerate((a, b)):
                values = [at(node.operands[side], cycle) for node, cycle in zip(turns, cycles, strict=True)]
                m.d.sync += operand.eq(_one_of(values, [present[cycle] for cycle in cycles]))
            m.d.sync += product.eq(a * b)
            m.d.comb += [copies[node][0].eq(product) for node in turns]
        results = zip(self.y, schedule.flow.outputs, strict=True)
        m.d.comb += [
            self.valid.eq(present[schedule.latency]),
            *(y.eq(at(node, schedule.latency)) for y, node in results),
        ]
        return m


def _one_of(values: Sequence[Value], chosen: Sequence[Value]) -> Value:
    """At most one is chosen."""
    if len(values) == 1:
        return values[0]
    if len(values) == 2:
        return Mux(chosen[0], *values)
    return functools.reduce(operator.or_, (Mux(flag, value, 0) for flag, value in zip(chosen, values, strict=True)))
