"""Spreads a budget of multipliers over the steps of a Program."""

import bisect
import re

from bittrue.graphs.errors import InputError
from bittrue.graphs.program import Program, Step
from bittrue.hdl.design import Design
from bittrue.hdl.foldings import Folding, Options, list_foldings, weight_bits
from bittrue.hdl.ports import axis_ports
from bittrue.hdl.reloading import with_room
from bittrue.hdl.stages.unrolled import UnrolledStage, check_unrollable

__all__ = ["Design", "Options", "plan"]

DEFAULT_MULTIPLIERS = 64
"""The budget when none is given, unless four times the minimum is more."""
MAX_MULTIPLIERS = 2**14
"""More than the DSP blocks of the largest FPGAs."""
MAX_WEIGHT_BITS = 2**29
"""More than the block RAM of the largest FPGAs."""


def plan(
    program: Program, *, multipliers: int | None = None, cycles: int | None = None, options: Options | None = None
) -> Design:
    """The fastest design within `multipliers`, or else the smallest that takes at most `cycles` for a frame."""
    options, request = options or Options(), {"multipliers": multipliers, "cycles": cycles}
    if options.unroll:
        return _unroll(program, options, request)
    axis_ports(program, options.stream_bits)  # refuses a stream that is too narrow
    on_chip = sum(weight_bits(step) for step in program.steps if not options.is_outside(step))
    if on_chip > MAX_WEIGHT_BITS:
        raise InputError(
            f"The weights take {on_chip:,} bits, and a design keeps at most {MAX_WEIGHT_BITS:,} on the chip. "
            "Use fewer bits or a smaller network."
        )
    if options.load_weights:
        program = with_room(program)
    choices = [list_foldings(step, options) for step in program.steps]
    largest = max(tensor.size for tensor in program.tensors.values())
    # The layers whose weights are outside share one port, which gives a beat a cycle.
    floor = max(largest, sum(max(f.feed.beats if f.feed else 0 for f in foldings) for foldings in choices))

    def choose(period: int) -> list[Folding]:
        return [next(folding for folding in foldings if folding.cycles <= period) for foldings in choices]

    def cost(period: int) -> int:
        return sum(folding.multipliers for folding in choose(period))

    fastest, slowest = (max([floor, *(foldings[end].cycles for foldings in choices)]) for end in (-1, 0))

    def fastest_within(budget: int) -> int:
        return fastest + bisect.bisect_left(range(fastest, slowest), True, key=lambda period: cost(period) <= budget)

    minimum = cost(slowest)
    if cycles is None:
        budget = max(DEFAULT_MULTIPLIERS, 4 * minimum) if multipliers is None else multipliers
        if budget < minimum:
            raise InputError(f"This network needs at least {minimum} multipliers, not {budget}. Raise --multipliers.")
        if budget > MAX_MULTIPLIERS:
            raise InputError(f"A design has at most {MAX_MULTIPLIERS} multipliers, not {budget}. Lower --multipliers.")
        cycles = fastest_within(budget)
    elif cycles < (least := fastest_within(MAX_MULTIPLIERS)):
        raise InputError(
            f"That frame rate leaves {cycles:,} cycles for a frame, and this network takes at least {least:,}. "
            "Lower --fps or raise --clock."
        )
    foldings = tuple(choose(cycles))
    period = max([largest, sum(f.feed.beats for f in foldings if f.feed), *(folding.cycles for folding in foldings)])
    stages = (foldings[k].build(_name(k, step), step, period) for k, step in enumerate(program.steps))
    return Design(program, period, foldings, tuple(stages), period <= fastest, minimum, options, request)


def _unroll(program: Program, options: Options, request: dict[str, int | None]) -> Design:
    if options != Options(unroll=True) or any(value is not None for value in request.values()):
        raise InputError("--unroll fixes the circuit's speed, ports and weights. Leave out the options that set them.")
    check_unrollable(program)
    stages = tuple(UnrolledStage(_name(k, step), step, 1) for k, step in enumerate(program.steps))
    counts = (stage.requantization.factor.multipliers * stage.step.output.size for stage in stages)
    foldings = tuple(Folding(1, count, UnrolledStage) for count in counts)
    return Design(program, 1, foldings, stages, False, sum(f.multipliers for f in foldings), options, request)


def _name(number: int, step: Step) -> str:
    return f"l{number}_{_identifier(step.name) or 'layer'}"


def _identifier(text: str) -> str:
    """The part of anyone's text that is safe in a name, in Verilog and on any file system."""
    return "_".join(re.findall(r"[a-z0-9]+", text.lower()))[-40:].strip("_")
