"""A planned circuit: its stages, the FIFOs between them, its memories' contents and its latency."""

import math
from dataclasses import dataclass
from functools import cached_property

from bittrue.graphs.ops import Lookup, Pool
from bittrue.graphs.program import Program
from bittrue.hdl.arithmetic import code_bits, code_shape
from bittrue.hdl.external import Feed
from bittrue.hdl.foldings import Folding, Options
from bittrue.hdl.latency import predict_latency
from bittrue.hdl.memories import Fifo, Image
from bittrue.hdl.reloading import MisfitError, require_fit, require_same_structure
from bittrue.hdl.stages.base import HANDSHAKE, Stage


@dataclass(frozen=True, eq=False)
class Design:
    """A Program with everything decided that its circuit needs. A frame takes `period` cycles.

    `at_limit` says that no number of multipliers would make it faster. No design has fewer than `minimum`.
    `request` is what `plan` was asked for.
    """

    program: Program
    period: int
    foldings: tuple[Folding, ...]
    stages: tuple[Stage, ...]
    at_limit: bool
    minimum: int
    options: Options
    request: dict[str, int | None]

    @property
    def feeds(self) -> list[Feed]:
        return [stage.feed for stage in self.stages if stage.feed]

    @property
    def loads(self) -> bool:
        return self.options.load_weights and any(stage.roms for stage in self.stages)

    def images(self, program: Program) -> tuple[dict[str, Image], list[bytes]]:
        """The memories' contents with which this circuit computes `program`: on the chip by name, and outside it.

        Raises `MisfitError`, naming the layer, if there are none.
        """
        require_same_structure(program, self.program)
        images: dict[str, Image] = {}
        outside = []
        for stage, step in zip(self.stages, program.steps, strict=True):
            try:
                require_fit(code_shape(step.output), code_shape(stage.step.output), "its outputs")
                if isinstance(step.op, Lookup | Pool):  # a table's ends, and the padding of a maximum, are built in
                    [new], [old] = step.inputs, stage.step.inputs
                    require_fit(new.low < old.low or new.high > old.high, False, "a wider range of inputs")
                images |= stage.images(step)
            except MisfitError as error:
                raise MisfitError(f"Layer {step.name!r} does not fit the design: {error}.") from error
            if stage.feed:
                outside.append(stage.feed.to_bytes(images.pop(f"{stage.name}_weights")))
        return images, outside

    @property
    def multipliers(self) -> int:
        return sum(folding.multipliers for folding in self.foldings)

    @cached_property
    def fifo_depths(self) -> dict[Stage, list[int]]:
        """For each input of each stage, room for the values that arrive while the stage waits for its other inputs."""
        starts = {source.tensor.name: 0.0 for source in self.program.inputs}
        depths = {}
        for stage in self.stages:
            ready = [starts[x.name] + lead for x, lead in zip(stage.inputs, stage.leads, strict=True)]
            start = max(ready)
            if any(start - Fifo.LATENCY < time < start for time in ready):
                start += Fifo.LATENCY  # a FIFO cannot delay by less
            depths[stage] = [
                math.ceil((start - time + HANDSHAKE) * x.size / self.period) + 1 if time < start else 0
                for x, time in zip(stage.inputs, ready, strict=True)
            ]
            starts[stage.step.name] = start + stage.lag
        return depths

    def rams(self, stage: Stage) -> list[tuple[int, int]]:
        """The depth and width of a stage's own, and of the FIFOs before it."""
        fifos = zip(self.fifo_depths[stage], stage.inputs, strict=True)
        return [*stage.rams, *((depth, code_bits(x)) for depth, x in fifos if depth)]

    def stage_memory_bits(self, stage: Stage) -> int:
        return sum(depth * width for depth, width in self.rams(stage) + stage.roms)

    @property
    def memory_bits(self) -> int:
        return sum(map(self.stage_memory_bits, self.stages))

    @cached_property
    def latency(self) -> int:
        """Cycles from the first input value of a lone frame to its last output value, both counted."""
        if self.options.unroll:
            return sum(stage.latency for stage in self.stages) + 1
        return predict_latency(self.program, self.fifo_depths)
