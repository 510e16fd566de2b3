"""The fast engine's public face."""

import math
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array
from bittrue.graphs.ports import Port
from bittrue.graphs.program import Input, Program, Step
from bittrue.graphs.samples import Samples, by_input
from bittrue.sim.engine.machine import compile_machine
from bittrue.sim.engine.memory import aligned
from bittrue.sim.engine.schedule import Schedule
from bittrue.sim.engine.vectors import INSTRUCTION_SETS, available_instruction_sets

MAX_THREADS = 1024

_SHARE_WORK = 2**31  # in MACs, a few milliseconds: enough to hide Python, short enough to balance and to interrupt
_LEAST_WORK = 2**26  # less is not worth waking a thread for
_MACS_PER_VALUE = 64


def count_threads(threads: int | None) -> int:
    """The number asked for, or else the cores that this process may use."""
    if threads is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads is {threads}. Choose from 1 to {MAX_THREADS}.")
    return threads


class Simulator:
    """Runs a Program bit for bit. Results do not depend on `threads`, on the batch or on `instruction_set`."""

    def __init__(self, program: Program, threads: int | None = None, instruction_set: str | None = None) -> None:
        available = available_instruction_sets()
        if instruction_set not in (None, *available):
            raise InputError(f"This CPU has no {instruction_set!r} kernels. Choose from {available}.")
        self.program = program
        self.threads = count_threads(threads)
        self.instruction_set = instruction_set or available[0]
        self._machine = compile_machine(self.instruction_set)
        self._schedules: dict[tuple[str, ...], tuple[Schedule, list[Array]]] = {}
        self._work = program.macs + _MACS_PER_VALUE * sum(tensor.size for tensor in program.tensors.values())

    def run(self, samples: Samples) -> dict[str, Array]:
        """The model's outputs by name, as real values in its own layout, from raw samples."""
        return self.program.decode(self.codes(samples, *(port.tensor for port in self.program.outputs)))

    def trace(self, samples: Samples) -> dict[str, Array]:
        """Every tensor's codes by name, each (samples, height, width, channels)."""
        return self.codes(samples, *self.program.tensors)

    def codes(self, samples: Samples, *tensors: str) -> dict[str, Array]:
        """The codes of the named tensors, in the narrowest signed type that holds them."""
        arrays = by_input(samples, [source.port for source in self.program.inputs])
        count = len(next(iter(arrays.values())))
        if tensors not in self._schedules:
            self._schedules[tensors] = Schedule(self.program, tensors, INSTRUCTION_SETS[self.instruction_set]), []
        schedule, arenas = self._schedules[tensors]
        results = {
            name: np.empty((count, *buffer.shape), np.min_scalar_type(-(256**buffer.coding.planes)))
            for name, buffer in schedule.outputs.items()
        }
        share = min(_SHARE_WORK // self._work, max(math.ceil(count / self.threads), _LEAST_WORK // self._work))
        share = max(share - share % schedule.block if share > schedule.block else share, 1)
        if count >= schedule.block * self.threads:
            share = max(share, schedule.block)
        shares = [slice(start, min(start + share, count)) for start in range(0, count, share)]

        def work(part: slice) -> None:
            try:
                arena = arenas.pop()
            except IndexError:
                arena = aligned(np.zeros(schedule.arena_bytes, np.uint8))
            self._run_share(schedule, arena, arrays, results, part)
            arenas.append(arena)

        if min(self.threads, len(shares)) > 1:
            with ThreadPoolExecutor(self.threads) as pool:
                list(pool.map(work, shares))
        else:
            list(map(work, shares))
        return results

    def _run_share(
        self, schedule: Schedule, arena: Array, samples: Mapping[str, Array], results: Mapping[str, Array], part: slice
    ) -> None:
        count = part.stop - part.start
        inputs = []
        for source, buffer in zip(self.program.inputs, schedule.inputs, strict=True):
            stored = np.ascontiguousarray(source.encode(samples[source.port.name][part]), buffer.coding.dtype)
            inputs.append(stored + stored.dtype.type(-buffer.coding.base) if buffer.coding.base else stored)
        outputs = [np.zeros((count, *buffer.shape), buffer.coding.dtype) for buffer in schedule.outputs.values()]
        addresses = np.array([array.ctypes.data for array in inputs + outputs], np.int64)
        self._machine(schedule.jobs, arena.ctypes.data, addresses, count, schedule.block)
        for stored, (name, buffer) in zip(outputs, schedule.outputs.items(), strict=True):
            np.add(stored, buffer.coding.base, out=results[name][part], dtype=results[name].dtype)


def run_step(step: Step, codes: Mapping[str, Array], threads: int | None = None) -> Array:
    """One step's output codes, from `codes` by tensor name."""
    tensors = {x.name: replace(x, scale=1.0) for x in step.inputs}
    inputs = tuple(Input(Port(x.name, x.name, x.shape), x) for x in tensors.values())
    alone = Program(inputs, (replace(step, inputs=tuple(tensors[x.name] for x in step.inputs)),), ())
    return Simulator(alone, threads).codes(codes, step.name)[step.name]
