"""Running a Program whose steps the byte kernels can all do."""

from collections.abc import Mapping, Sequence

import numpy as np

from bittrue.graphs.ops import Array
from bittrue.graphs.program import Program
from bittrue.sim.engine.machine import compile_machine
from bittrue.sim.engine.memory import aligned
from bittrue.sim.engine.schedule import Schedule
from bittrue.sim.engine.vectors import INSTRUCTION_SETS


class ByteSteps:
    """Any number of threads may call it at once: each gets an arena of its own."""

    def __init__(self, program: Program, wanted: Sequence[str], isa: str) -> None:
        self.names = [source.tensor.name for source in program.inputs]
        self.schedule, self._machine = Schedule(program, wanted, INSTRUCTION_SETS[isa]), compile_machine(isa)
        self._arenas: list[Array] = []

    def __call__(self, values: Mapping[str, Array], frames: Array) -> dict[str, Array]:
        """The wanted tensors, from the inputs' values by tensor name, each in its port's layout."""
        schedule, count, inputs = self.schedule, len(values[self.names[0]]), []
        for name, buffer in zip(self.names, schedule.inputs, strict=True):
            x = values[name].astype(np.int64) if values[name].dtype.kind == "f" else values[name]
            stored = np.ascontiguousarray(x, buffer.coding.dtype)
            inputs.append(stored + stored.dtype.type(-buffer.coding.base) if buffer.coding.base else stored)
        outputs = [np.zeros((count, *buffer.shape), buffer.coding.dtype) for buffer in schedule.outputs.values()]
        addresses = np.array([array.ctypes.data for array in (*inputs, *outputs, frames)], np.int64)
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = aligned(np.zeros(schedule.arena_bytes, np.uint8))
        start = arena.ctypes.data
        self._machine(schedule.jobs, start, start + schedule.scratch, addresses, count, schedule.block)
        self._arenas.append(arena)
        return {
            name: np.add(stored, buffer.coding.base, dtype=np.min_scalar_type(-(256**buffer.coding.planes)))
            for stored, (name, buffer) in zip(outputs, schedule.outputs.items(), strict=True)
        }
