"""The latency of a lone frame, from the earliest cycle in which each of its values can pass each stream."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from bittrue.graphs.ops import Array
from bittrue.graphs.program import Program
from bittrue.hdl.memories import Fifo
from bittrue.hdl.stages.base import Stage, earliest_starts

_MOST_PASSES = 4

_Times = dict[str, Array]
"""By tensor, a cycle for each value."""


def predict_latency(program: Program, fifo_depths: Mapping[Stage, list[int]]) -> int:
    """A lower bound. A full buffer on one branch of a fork holds up the others, so passes go forward and back."""
    readers = Counter(x.name for stage in fifo_depths for x in stage.inputs)
    readers.update(port.tensor for port in program.outputs)
    taken: _Times = {}
    latency = 0
    for _ in range(_MOST_PASSES):
        offered, finished = _forward(program, fifo_depths, taken)
        before, latency = latency, max(int(offered[port.tensor][-1]) for port in program.outputs) + 1
        if latency == before or max(readers.values()) == 1:
            break
        taken = _backward(fifo_depths, finished)
    return latency


def _forward(program: Program, fifo_depths: Mapping[Stage, list[int]], taken: _Times) -> tuple[_Times, _Times]:
    """When values are offered, which is after all readers have `taken` the one before; and when they are finished."""

    def offer(name: str, times: Array) -> Array:
        if name not in taken:
            return times
        return earliest_starts(np.maximum(times, _delayed(taken[name] + 1, 1)), np.arange(times.size))

    offered = {x.name: offer(x.name, np.arange(x.size)) for x in (source.tensor for source in program.inputs)}
    finished = {}
    for stage, depths in fifo_depths.items():
        arrivals = [offered[x.name] + Fifo.LATENCY * bool(n) for x, n in zip(stage.inputs, depths, strict=True)]
        name = stage.step.name
        finished[name] = stage.departures(arrivals)
        offered[name] = offer(name, finished[name])
    return offered, finished


def _backward(fifo_depths: Mapping[Stage, list[int]], finished: _Times) -> _Times:
    """When the last of a tensor's readers has room for each value."""
    taken: _Times = {}
    for stage, depths in reversed(list(fifo_depths.items())):
        begun = finished[stage.step.name] - stage.latency - (stage.burst - 1)
        if stage.step.name in taken:
            begun = np.maximum(begun, _delayed(taken[stage.step.name], stage.queue_depth))
        for x, depth, reach in zip(stage.inputs, depths, stage.reaches, strict=True):
            room = np.append(0, begun)[np.searchsorted(reach, np.arange(x.size))]
            taken[x.name] = np.maximum(taken.get(x.name, 0), _delayed(room, depth + bool(depth)))
    return taken


def _delayed(times: Array, places: int) -> Array:
    """Each value gets the time of the one so many `places` before it."""
    return np.pad(times, (places, 0))[: times.size]
