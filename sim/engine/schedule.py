"""A whole Program as one list of jobs over one arena."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import MAX_BITS, Minifloat, Scaled
from bittrue.graphs.ops import (
    Array,
    Conv,
    Lookup,
    Move,
    Pool,
    Shape,
    Shrink,
    Sum,
    Transform,
    Window,
    compact,
    constants_of,
)
from bittrue.graphs.program import Program, Requantizer, Step, Tensor
from bittrue.graphs.rounding import RANDOM_BITS, Rounding
from bittrue.sim.engine import machine
from bittrue.sim.engine.jobs import can_translate, copy_jobs, tile_jobs, transfer_jobs, translate_jobs
from bittrue.sim.engine.machine import Job
from bittrue.sim.engine.memory import Buffer, Coding, aligned, allocate
from bittrue.sim.engine.products import needs_words
from bittrue.sim.engine.tiles import SIGN_BIT
from bittrue.sim.engine.vectors import InstructionSet

_CACHE_BYTES = 2**18  # a block's tensors, leaving most of a second-level cache to the weights
_MAX_BLOCK = 32
DENSE_BLOCK = 64  # samples for each reading of weights that no cache holds
_CACHED_WEIGHTS = 2**21
_SMALL_TENSOR = 2**15
_MAX_ARENA_BYTES = 2**31 - 2**27  # offsets have 32 bits
_OVERRUN = 128  # a vector may reach past the last buffer


class _Task(NamedTuple):
    step: Step
    inputs: list[Buffer]
    output: Buffer
    first_channel: int = 0
    words: Buffer | None = None

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.inputs, self.output, *([self.words] if self.words else [])]


class Schedule:
    """`jobs` reads the Program's inputs and writes the tensors in `wanted`, for `block` samples at a time."""

    def __init__(self, program: Program, wanted: Sequence[str], isa: InstructionSet) -> None:
        buffers = {name: _buffer(tensor) for name, tensor in program.tensors.items()}
        tasks = [
            task
            for step in program.steps
            for task in _tasks(step, [buffers[x.name] for x in step.inputs], buffers[step.name])
        ]
        self.inputs = [buffers[source.tensor.name] for source in program.inputs]
        self.outputs = {name: buffers[name] for name in wanted}
        uses = [self.inputs, *(task.buffers for task in tasks), list(self.outputs.values())]
        everything = {buffer for group in uses for buffer in group}
        borders = _borders(program)
        for buffer in everything:
            buffer.border = borders.get(buffer.shape, buffer.border)
        footprint = allocate(uses)
        if footprint > _MAX_ARENA_BYTES:
            raise InputError(
                f"One sample needs {footprint:,} bytes at once, past the limit of 2 GiB. Use smaller inputs."
            )
        self.block = _block_size(program, footprint, isa)
        for buffer in everything:
            buffer.start, buffer.samples = buffer.start * self.block, self.block

        self._tables: list[Array] = []  # jobs hold only their addresses
        jobs: list[Job] = []
        for number, (source, buffer) in enumerate(zip(program.inputs, self.inputs, strict=True)):
            jobs += transfer_jobs(machine.READ, number, buffer, source.port.restore(buffer.places()[None]))
        for step, inputs, output, first_channel, words in tasks:
            if isinstance(step.op, Move):
                jobs += copy_jobs(step.op, inputs, output)
            elif can_translate(step, inputs[0]):
                jobs += translate_jobs(step, inputs[0], output)
            else:
                jobs += tile_jobs(step, inputs, output, isa, first_channel, words)
        for number, buffer in enumerate(self.outputs.values(), len(self.inputs)):
            jobs += transfer_jobs(machine.WRITE, number, buffer, buffer.places())
        self.jobs = np.array([self._link(job) for job in jobs], machine.JOB)
        # A transform's two lines take as much room as a pass for each of its values.
        sizes = [step.op.size for step in program.steps if isinstance(step.op, Transform)]
        self.scratch = footprint * self.block + _OVERRUN
        self.arena_bytes = (
            self.scratch + machine.TOTALS_BYTES + machine.PASS_BYTES * max([*self.jobs["pass_count"], *sizes])
        )

    def _link(self, job: Job) -> tuple[int, ...]:
        if "weights" in job:
            job["starts"] = job["starts"] + self._keep(job["weights"])
        return tuple(self._keep(job.get(name, 0)) for name in machine.JOB.names or ())

    def _keep(self, value: int | Array) -> int:
        if not isinstance(value, np.ndarray):
            return value
        self._tables.append(aligned(value))
        return self._tables[-1].ctypes.data


def _buffer(tensor: Tensor) -> Buffer:
    return Buffer(tensor.shape, Coding.holding(tensor.low, tensor.high))


def _integers(low: int) -> Scaled:
    return Scaled(MAX_BITS, signed=False, zero=-low)


def fits_bytes(step: Step) -> bool:
    """Whether the byte kernels can do a step."""
    if not (step.fits_words and step.is_exact) or step.output.is_wide:
        return False
    if isinstance(step.op, Transform | Shrink) and not _sums_fit_32_bits(step):
        return False
    if step.only_picks:
        return True
    span = max(x.high for x in step.inputs) - min(x.low for x in step.inputs)
    flushes = isinstance(step.format, Minifloat) and not step.format.subnormals
    by_ordinal = isinstance(step.op, Lookup) and step.inputs[0].format.precision
    r = step.requantizer
    draws_too_wide = r.rounding is Rounding.STOCHASTIC and (step.format.precision or r.shift.max() > 62 - RANDOM_BITS)
    return not (span >= 2**32 or flushes or by_ordinal or step.format.wrap or draws_too_wide)


def _sums_fit_32_bits(step: Step) -> bool:
    numbers = [
        *constants_of(step.op),
        *(end - step.bias for end in step.exact_range),
        *([x.low, x.high] for x in step.inputs),
    ]
    return all(np.abs(np.asarray(each, np.float64)).max() < SIGN_BIT for each in numbers)


def _tasks(step: Step, inputs: list[Buffer], output: Buffer) -> Iterable[_Task]:
    op, x = step.op, step.inputs[0]
    if isinstance(op, Move):
        return _move_tasks(step, op, inputs, output)
    height, width, _ = x.shape
    is_global_sum = isinstance(op, Pool) and (op.kind, op.window) == ("sum", Window((height, width)))
    if is_global_sum and height > 4 and (x.high - x.low) * height < 2**24:
        # One output pixel would leave most of a tile idle, so the columns are summed first.
        low, high = x.low * height, x.high * height
        columns = Step(step.name, Pool("sum", Window((height, 1))), (x,), Requantizer(low, high), _integers(low))
        rest, between = (
            replace(step, op=Pool("sum", Window((1, width))), inputs=(columns.output,)),
            _buffer(columns.output),
        )
        return _Task(columns, inputs, between), _Task(rest, [between], output)
    planes = inputs[0].coding.planes
    words = Buffer(x.shape, Coding(0, planes + planes % 2)) if needs_words(step, inputs[0]) else None
    return (_Task(step, inputs, output, words=words),)


def _move_tasks(step: Step, move: Move, inputs: list[Buffer], output: Buffer) -> Iterator[_Task]:
    """A Move only copies bytes. So any change of coding is made before it, and any requantising after it."""
    copy, r = Sum(np.ones((1, 1), np.int64)), step.requantizer
    if not step.only_picks and r.rounding is not Rounding.STOCHASTIC and _joins_channels(move, step.inputs):
        first = 0  # each input is requantised straight into its place
        for x, buffer in zip(step.inputs, inputs, strict=True):
            bias, multiplier, offset, shift = (
                compact(constant[..., first : first + x.shape[2]] if constant.shape[2] > 1 else constant)
                for constant in (step.bias, r.multiplier, r.offset, r.shift)
            )
            own = replace(r, multiplier=multiplier, offset=offset, shift=shift)
            yield _Task(replace(step, op=copy, inputs=(x,), bias=bias, requantizer=own), [buffer], output, first)
            first += x.shape[2]
        return
    low, high = min(x.low for x in step.inputs), max(x.high for x in step.inputs)
    coding = Coding.holding(low, high)
    for position, x in enumerate(step.inputs):
        if inputs[position].coding != coding:
            recoded = Buffer(x.shape, coding)
            yield _Task(
                Step(x.name, copy, (x,), Requantizer(x.low, x.high), _integers(x.low)), [inputs[position]], recoded
            )
            inputs[position] = recoded
    if step.only_picks:
        yield _Task(step, inputs, output)
        return
    moved = Tensor(step.name, step.shape, _integers(low), 1.0, low, high)
    yield _Task(step, inputs, between := _buffer(moved))
    yield _Task(replace(step, op=copy, inputs=(moved,)), [between], output)


def _joins_channels(move: Move, inputs: Sequence[Tensor]) -> bool:
    depths = np.array([x.shape[2] for x in inputs])
    if any(x.shape[:2] != move.shape[:2] for x in inputs):
        return False
    pixels = np.arange(move.shape[0] * move.shape[1])[:, None]
    runs = np.stack(np.broadcast_arrays(np.arange(len(inputs)), pixels * depths, depths), axis=2)
    return np.array_equal(move.runs, runs.reshape(-1, 3))


def _borders(program: Program) -> dict[Shape, tuple[int, ...]]:
    """Tensors of one shape get one border, so that an element-wise step finds its inputs at equal offsets."""
    borders: dict[Shape, tuple[int, ...]] = {}
    for step in program.steps:
        if isinstance(step.op, Conv | Pool):
            shape = step.inputs[0].shape
            borders[shape] = tuple(map(max, borders.get(shape, (0, 0, 0, 0)), step.op.window.pads))
    return borders


def steps_apart(program: Program) -> set[str]:
    """Large dense layers want many samples at once, and large maps few. Where there are both, these are the former."""
    small = {s.name for s in program.steps if s.shape[:2] == (1, 1) and s.inputs[0].size <= _SMALL_TENSOR}
    has_both = _dense_macs(program) > max(_CACHED_WEIGHTS, program.macs // 100) and any(
        x.size > _SMALL_TENSOR for x in program.tensors.values()
    )
    return small if has_both else set()


def _dense_macs(program: Program) -> int:
    return sum(step.macs for step in program.steps if step.shape[:2] == (1, 1))


def _block_size(program: Program, footprint: int, isa: InstructionSet) -> int:
    """As many samples as the cache holds. But a dense layer fills its tiles with samples, so large ones need enough."""
    block, dense_macs = min(max(_CACHE_BYTES // footprint, 1), _MAX_BLOCK), _dense_macs(program)
    if dense_macs > _CACHED_WEIGHTS and footprint <= 4 * _SMALL_TENSOR:
        return DENSE_BLOCK
    if dense_macs * isa.pixels * 10 > program.macs and footprint * isa.pixels < 2**27:
        block = max(block, isa.pixels)
    return block - block % isa.pixels if block > isa.pixels else block
