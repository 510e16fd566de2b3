"""What a design will take of an FPGA, predicted from its plan without building it.

DSP blocks and memories follow the rules by which Yosys maps them. LUTs and flip-flops are weighted counts of the bits
in each kind of logic; `python -m benchmarks.hardware_resources fit` finds the weights. A stage adds its
own through `Stage.products` and `Stage.logic`, in these kinds:

    adders   bits of registered adders      selects  bits of two-way multiplexers
    sums     bits of accumulators           shifts   bits of shifters, times those of the amount
    control  bits of counters               lut, ff  those themselves
"""

import bisect
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Product, is_fixed
from bittrue.graphs.rounding import Rounding
from bittrue.hdl.arithmetic import Factor, code_bits, holding
from bittrue.hdl.devices import FAMILIES, Device, Resources
from bittrue.hdl.external import ADDRESS_BITS
from bittrue.hdl.planner import Design, Options, plan
from bittrue.hdl.stages.base import Stage
from bittrue.hdl.stages.move import MoveStage
from bittrue.hdl.stages.pointwise import PointwiseStage, WireStage, gain_factors
from bittrue.hdl.stages.unrolled import UnrolledStage
from bittrue.hdl.stages.windowed import WindowedStage, operand_bits, significand_bits, stored_format


@dataclass(frozen=True)
class _Memories:
    """A family's memories, with the costs by which Yosys chooses among them. Shapes are (depth, width)."""

    blocks: tuple[tuple[int, int], ...]
    block_cost: float
    distributed: tuple[tuple[int, int, int, float], ...] = ()
    """Also the LUTs and the cost of each."""


_BLOCKS = ((16384, 1), (8192, 2), (4096, 4), (2048, 9), (1024, 18), (512, 36))
_MEMORIES = {
    "ecp5": _Memories(_BLOCKS, 128, ((16, 4, 6, 4),)),
    "ice40": _Memories(((2048, 2), (1024, 4), (512, 8), (256, 16)), 64),
    "xc7": _Memories(_BLOCKS, 129, ((32, 6, 4, 8), (64, 3, 4, 8))),
    "xcup": _Memories(_BLOCKS, 129, ((32, 14, 8, 16), (64, 7, 8, 16))),
}
_ROM_BIT_COST = {"ecp5": 1 / 16, "ice40": 1 / 16, "xc7": 1 / 64, "xcup": 1 / 64}
_LARGE_RAM = (16384, 16, 2048)
"""The depth, width and cost of the UP5K's."""
_LUTS = {
    "xc7": {"control": 2.33, "shifts": 2.28, "adders": 0.647, "sums": 0.869, "padding": 2.03, "rom": 0.043},
    "xcup": {
        "control": 2.21,
        "requantizer": 0.2,
        "shifts": 2.04,
        "adders": 1.0,
        "sums": 1.69,
        "padding": 2.05,
        "rom": 0.0384,
    },
    "ice40": {
        "control": 2.53,
        "requantizer": 0.0348,
        "shifts": 2.85,
        "adders": 1.64,
        "sums": 3.2,
        "padding": 1.81,
        "selects": 0.932,
        "rom": 0.0796,
    },
    "ecp5": {"control": 3.6, "shifts": 4.61, "adders": 1.69, "sums": 2.99, "padding": 3.21, "selects": 1.07},
}
_FLIP_FLOPS = {
    "xc7": {"control": 2.19, "requantizer": 0.408, "adders": 1.34, "banks": 0.547, "sums": 1.05},
    "xcup": {"control": 2.0, "requantizer": 0.714, "adders": 3.77, "banks": 0.298, "sums": 3.34},
    "ice40": {"control": 1.93, "requantizer": 0.734, "adders": 3.92, "banks": 0.722, "sums": 3.46},
    "ecp5": {"control": 2.02, "requantizer": 0.875, "adders": 3.98, "banks": 0.538, "sums": 3.35},
}


def estimate(design: Design, target: str) -> Resources:
    counts = count_parts(design, target)
    lut, ff = (sum(weight * counts[kind] for kind, weight in table[target].items()) for table in (_LUTS, _FLIP_FLOPS))
    return Resources(
        round(lut) + counts["lut"], round(ff) + counts["ff"], *(counts[k] for k in ("dsp", "bram", "large_ram"))
    )


def advise(design: Design, device: Device) -> tuple[str, ...]:
    """Nothing if the design is predicted to fit. Otherwise what it lacks, and what to change."""
    used, limits = estimate(design, device.family), device.resources
    if not used.exceeding(limits):
        return ()
    return *device.shortfalls(used, "should take"), _remedy(design, device)


def _remedy(design: Design, device: Device) -> str:
    def fits(budget: int, options: Options = design.options) -> bool:
        try:
            smaller = plan(design.program, multipliers=budget, options=options)
        except InputError:  # room for other weights can raise the minimum
            return False
        return not estimate(smaller, device.family).exceeding(device.resources)

    if design.options.unroll:
        return "Leave out --unroll, or use fewer --bits."
    budgets = range(design.minimum, design.multipliers)
    if fitting := bisect.bisect_left(budgets, True, key=lambda budget: not fits(budget)):
        return f"It should fit with --multipliers {budgets[fitting - 1]}."
    if device.resources.large_ram:  # which Yosys takes only for words that fill it well, so fewer lanes may be worse
        for budget in range(max(min(design.multipliers, device.resources.dsp), design.minimum), design.minimum - 1, -1):
            if fits(budget, replace(design.options, load_weights=True)):
                return f"It should fit with --load-weights, which can use the large RAM, and --multipliers {budget}."
    return "Fewer multipliers are not enough. Use fewer --bits, a lower --on-chip-bits, or a larger part."


def count_parts(design: Design, target: str) -> Counter[str]:
    """Resources that can be counted exactly, under their own names, and bits of logic by kind."""
    counts: Counter[str] = Counter()
    for stage in design.stages:
        for depth, width in design.rams(stage):
            counts.update(_memory(depth, width, target, "ram"))
        for depth, width in stage.roms:
            counts.update(_memory(depth, width, target, "store" if design.loads else "rom"))
        for first, second, count in _multipliers(stage):
            blocks = _dsp_blocks(first, second, target)
            counts.update(dsp=count * blocks, shifts=0 if blocks else count * first * second)
        counts.update(control=2 * sum(depth.bit_length() for depth in design.fifo_depths[stage]))
        if isinstance(stage, UnrolledStage):
            adders = sum(stage.shape_of(n).width - max(t[1] for t in n.terms) for n in stage.graph.nodes if n.terms)
            scaled = stage.step.output.size * stage.requantization.scaled_shape.width
            counts.update(lut=(adders + scaled) * (2 if target == "ice40" else 1), ff=adders // 2 + 2 * scaled)
        elif not isinstance(stage, WireStage):
            counts.update(_logic(stage))
        if feed := stage.feed:  # a LUT holds two levels of a shifter on Xilinx, and one elsewhere
            muxes = feed.held_bits * feed.shifter_levels // (2 if target.startswith("xc") else 1)
            counts.update(lut=muxes + feed.held_bits + ADDRESS_BITS, ff=feed.held_bits + 3 * feed.width)
        counts.update(stage.logic)
    return counts


def _memory(depth: int, width: int, target: str, kind: str) -> dict[str, int]:
    memories = _MEMORIES[target]
    # A word's slices at different depths can share a block, as long as one port writes none or all of it.
    blocks, rows = min(
        (
            math.ceil(width * math.ceil(depth / d) / w)
            if kind == "rom"
            else math.ceil(width / w) * math.ceil(depth / d),
            -(-depth // d),
        )
        for d, w in memories.blocks
    )
    choices: list[tuple[float, dict[str, int]]] = [
        (blocks * memories.block_cost + 2, {"bram": blocks, "selects": width * (rows - 1)})
    ]
    if kind == "rom":
        choices.append((depth * width * _ROM_BIT_COST[target], {"rom": depth * width, "ff": width}))
    else:
        choices.append((depth * width, {"ff": (depth + 1) * width, "selects": depth * width}))
        for d, w, luts, cost in memories.distributed:
            rows = math.ceil(depth / d)
            parts = {"lut": math.ceil(width / w) * rows * luts, "ff": width, "selects": width * (rows - 1)}
            choices.append((width / w * rows * cost + width * (rows - 1) / 2, parts))
    if kind == "store" and target == "ice40":
        large = math.ceil(depth / _LARGE_RAM[0]) * math.ceil(width / _LARGE_RAM[1])
        choices.append((large * _LARGE_RAM[2], {"large_ram": large}))
    return min(choices, key=lambda choice: choice[0])[1]


def _dsp_blocks(first: int, second: int, target: str) -> int:
    if min(first, second) < 2 or first + second < (11 if target == "ice40" else 9 if target != "ecp5" else 0):
        return 0
    operands = zip(sorted((first, second), reverse=True), FAMILIES[target].dsp, strict=True)
    return math.prod(max(math.ceil((bits - 1) / (limit - 1)), 1) for bits, limit in operands)


def _multipliers(stage: Stage) -> Iterator[tuple[int, int, int]]:
    """The signed widths of both operands, and how many such there are."""
    step, requantization = stage.step, stage.requantization
    widths = [significand_bits(x.format, x.low, x.high) for x in step.inputs]
    unrolled = isinstance(stage, UnrolledStage)
    factors: list[tuple[Factor, int]] = [(requantization.factor, requantization.sum_shape.width)]
    for factor, bits in [*factors, *zip([] if unrolled else gain_factors(step), widths, strict=False)]:
        if factor.multipliers:
            values = factor.fields[factor.name]
            yield bits, holding(min(values.min(), -1), values).width, step.output.size if unrolled else 1
    if isinstance(step.op, Product):
        yield widths[0], widths[1], 1
    if isinstance(stage, WindowedStage) and stage.is_conv and not is_fixed(step.op):
        yield *operand_bits(step), stage.sweep.lanes // (1 + stage.packed)
    yield from stage.products


def _logic(stage: Stage) -> Counter[str]:
    step, r = stage.step, stage.requantization
    total, scaled = r.sum_shape.width, r.scaled_shape.width
    shift = r.constants.varying["shift"].width if "shift" in r.constants.varying else 0
    counts = Counter(control=3 * stage.queue_depth.bit_length(), requantizer=scaled * r.latency)
    if step.format.precision:
        shift += scaled.bit_length() // 2 * r.rounds
    counts.update(shifts=scaled * shift)
    if r.rounds and step.requantizer.rounding is Rounding.STOCHASTIC:
        counts.update(adders=32 * 32)
    if isinstance(stage, MoveStage):
        counts.update(control=sum(4 * ring.tensor.size.bit_length() for ring in stage.rings))
    elif isinstance(stage, PointwiseStage):
        counts.update(adders=total * len(step.inputs))
    elif isinstance(stage, WindowedStage):
        s, [x], address = stage.sweep, step.inputs, stage.buffering.words.bit_length()
        counts.update(control=4 * stage.buffering.capacity.bit_length() + 2 * s.cycles.bit_length())
        counts.update(banks=s.banks * (address + code_bits(x)), sums=s.sums * total)
        if any(s.geometry.window.pads):
            apart = s.crosses or (s.geometry.whole_rows and s.geometry.channels % s.terms)
            counts.update(padding=(s.banks * (1 + s.crosses) if apart else 1) * s.geometry.size.bit_length())
        if stage.is_conv and not is_fixed(step.op):
            weights = stored_format(step)
            term = min(total, max(-x.low, x.high).bit_length() + weights.high.bit_length() + 2)
            counts.update(adders=s.sums * (s.terms - 1) * term)
            if x.format.precision or weights.precision or not operand_bits(step)[0]:
                counts.update(shifts=s.lanes * term * term.bit_length() // 4)
        if stage.inexact:
            for register, units in (stage.inexact.path.accumulator, s.sums), (stage.inexact.path.products, s.lanes):
                if register:
                    counts.update(shifts=units * total * (3 * total.bit_length() if register.format.precision else 3))
    return counts
