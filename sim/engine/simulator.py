"""The fast engine's public face."""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Input, Program, Step, Tensor
from bittrue.graphs.samples import Samples, by_input, count_samples, frame_numbers, slices
from bittrue.sim.engine.byte_steps import ByteSteps
from bittrue.sim.engine.real_steps import RealStep
from bittrue.sim.engine.reals import Convolver, SumRecord
from bittrue.sim.engine.schedule import DENSE_BLOCK, fits_bytes, steps_apart
from bittrue.sim.engine.vectors import choose_instruction_set

MAX_THREADS = 1024
Values = dict[str, Array]

_SHARE_WORK = 2**31  # in MACs, a few milliseconds: enough to hide Python, short enough to balance and to interrupt
_LEAST_WORK = 2**26  # less is not worth waking a thread for
_MACS_PER_VALUE = 64
_REAL_VALUES = 2**17  # of one tensor at a time, so that float64 steps work in cache


def count_threads(threads: int | None) -> int:
    """The number asked for, or else the cores that this process may use."""
    if threads is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads is {threads}. Choose from 1 to {MAX_THREADS}.")
    return threads


class Simulator:
    """Runs a Program bit for bit. Results do not depend on `threads`, on the batch or on `instruction_set`.

    `frames` numbers the samples for stochastic rounding: the first one's number, or each one's.
    """

    def __init__(self, program: Program, threads: int | None = None, instruction_set: str | None = None) -> None:
        self.program = program
        self.threads = count_threads(threads)
        self.instruction_set = choose_instruction_set(instruction_set)
        self.records: dict[str, SumRecord] | None = None
        """Set this to a dictionary to have it gather, by step, what each accumulator that is not exact meets."""
        self._reals = {
            step.name: RealStep(step, self.instruction_set) for step in program.steps if not fits_bytes(step)
        }
        self._stages: dict[tuple[str, ...], list[tuple[ByteSteps | RealStep, list[str]]]] = {}
        self._work = program.macs + _MACS_PER_VALUE * sum(tensor.size for tensor in program.tensors.values())
        self._dense = steps_apart(program)
        self._is_one_stage = not (self._reals or self._dense or any(i.tensor.is_wide for i in program.inputs))

    def run(self, samples: Samples, frames: int | Array = 0) -> dict[str, Array]:
        """The model's outputs by name, as real values in its own layout, from raw samples."""
        outputs = self.program.outputs
        kinds = {port.name: (port.shape, np.float32) for port in outputs}
        return self._gather(samples, frames, tuple(port.tensor for port in outputs), kinds, self.program.decode)

    def trace(self, samples: Samples, frames: int | Array = 0) -> dict[str, Array]:
        """Every tensor by name, in whole steps, each (samples, height, width, channels)."""
        return self.values(samples, list(self.program.tensors), frames)

    def values(self, samples: Samples, tensors: Sequence[str], frames: int | Array = 0) -> dict[str, Array]:
        """The named tensors in whole steps: as narrow signed integers, or as float64 if they are wide."""
        kinds = {name: (x.shape, _dtype(x)) for name in tensors for x in [self.program.tensors[name]]}
        return self._gather(samples, frames, tuple(tensors), kinds, lambda values: values)

    def _gather(
        self,
        samples: Samples,
        frames: int | Array,
        wanted: tuple[str, ...],
        kinds: Mapping[str, tuple[tuple[int, ...], DTypeLike]],
        finish: Callable[[Values], Values],
    ) -> dict[str, Array]:
        """What `finish` makes of the `wanted` tensors, share by share. `kinds` has each result's shape and type."""
        arrays = by_input(samples, [source.port for source in self.program.inputs])
        numbers = frame_numbers(frames, count_samples(arrays))
        if wanted not in self._stages:
            self._stages[wanted] = self._plan(wanted)
        results = {name: np.empty((len(numbers), *shape), dtype) for name, (shape, dtype) in kinds.items()}
        share = self._share(len(numbers), self._stages[wanted][0][0] if self._is_one_stage else None)
        shares = list(slices(len(numbers), share))

        def work(part: slice) -> dict[str, SumRecord]:
            values, records = self._run_share(self._stages[wanted], arrays, numbers, part)
            finished = finish(values)
            for name, result in results.items():
                result[part] = finished[name]
            return records

        if min(self.threads, len(shares)) > 1:
            with ThreadPoolExecutor(self.threads) as pool:
                gathered = list(pool.map(work, shares))
        else:
            gathered = list(map(work, shares))
        for name, record in (item for records in gathered for item in records.items()):
            assert self.records is not None
            self.records.setdefault(name, SumRecord()).add(record.overflows, record.low, record.high)
        return results

    def _plan(self, wanted: tuple[str, ...]) -> list[tuple[ByteSteps | RealStep, list[str]]]:
        """Runs of byte steps and single float64 ones, each with the tensors that nothing needs after it."""
        program, isa = self.program, self.instruction_set
        if self._is_one_stage:
            return [(ByteSteps(program, wanted, isa), [])]
        runs = [
            list(run)
            for _, run in itertools.groupby(
                program.steps, lambda s: s.name if s.name in self._reals else s.name in self._dense
            )
        ]
        needed, stages = set(wanted), []
        for run in reversed(runs):
            part = _part(run)
            stage = self._reals.get(run[0].name) or ByteSteps(
                part, [step.name for step in run if step.name in needed], isa
            )
            read = [source.tensor.name for source in part.inputs]
            stages.append((stage, [name for name in read if name not in needed]))
            needed.update(read)
        return stages[::-1]

    def _share(self, count: int, whole: ByteSteps | RealStep | None) -> int:
        """How many samples a thread takes at a time."""
        even = math.ceil(count / self.threads)
        if self._dense and not self._reals:
            return max(min(DENSE_BLOCK, even), 1)
        if not isinstance(whole, ByteSteps):
            return max(min(_REAL_VALUES // max(x.size for x in self.program.tensors.values()), even, 256), 1)
        block, share = whole.schedule.block, min(_SHARE_WORK // self._work, max(even, _LEAST_WORK // self._work))
        return max(share - share % block if share > block else share, block if even >= block else 1)

    def _run_share(
        self,
        stages: list[tuple[ByteSteps | RealStep, list[str]]],
        samples: Mapping[str, Array],
        frames: Array,
        part: slice,
    ) -> tuple[Values, dict[str, SumRecord]]:
        values, records = {}, {}
        for source in self.program.inputs:
            encoded = source.encode(samples[source.port.name][part])
            values[source.tensor.name] = encoded if self._is_one_stage else source.port.store(encoded)
        for stage, spent in stages:
            if isinstance(stage, ByteSteps):
                values |= stage(values, frames[part])
            else:
                name = stage.step.name
                if self.records is not None and not stage.step.is_exact:
                    records[name] = SumRecord()
                values[name] = stage([values[x.name] for x in stage.step.inputs], frames[part], records.get(name))
            for name in spent:
                del values[name]
        return values, records


def _dtype(tensor: Tensor) -> np.dtype:
    return np.dtype(np.float64) if tensor.is_wide else np.min_scalar_type(min(tensor.low, -tensor.high - 1, -129))


def _part(steps: Sequence[Step]) -> Program:
    """Some steps as a Program of their own, whose inputs are whole steps in storage order."""
    made = {step.name for step in steps}
    outside = {x.name: x for step in steps for x in step.inputs if x.name not in made}
    return Program(tuple(Input(Port(x.name, x.name, x.shape), x) for x in outside.values()), tuple(steps), ())


def run_step(step: Step, values: Mapping[str, Array], threads: int | None = None, frames: int | Array = 0) -> Array:
    """One step's output, from `values` by tensor name."""
    unscaled = replace(step, inputs=tuple(replace(x, scale=1.0) for x in step.inputs))
    return Simulator(_part([unscaled]), threads).values(values, [step.name], frames)[step.name]


def record_exact_sums(step: Step, x: Array) -> SumRecord:
    """How far a Conv step's partial sums go on the inputs `x`, in the order of the contract."""
    record, convolve = SumRecord(), Convolver(choose_instruction_set(None), step, in_steps=True)
    for part in np.array_split(x, min(x.size // _REAL_VALUES + 1, len(x))):
        convolve(part, record)
    return record
