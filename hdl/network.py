"""The whole circuit: stages joined by streams, between AXI4-Stream ports."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from amaranth import Cat, Const, Module, Mux, Shape, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bittrue.graphs.program import Program, Tensor
from bittrue.hdl.arithmetic import clamp, code_shape
from bittrue.hdl.loops import Loops
from bittrue.hdl.memories import Fifo
from bittrue.hdl.planner import Design
from bittrue.hdl.stages.base import StageCircuit


@dataclass(frozen=True)
class AxisPort:
    """The signals `{prefix}_tdata`, `_tvalid`, `_tready` and `_tlast`, for the model's input or output `name`."""

    prefix: str
    name: str
    tensor: Tensor

    @property
    def width(self) -> int:
        """Of tdata, which AXI makes a whole number of bytes."""
        return -(-self.tensor.format.bits // 8) * 8


def axis_ports(program: Program) -> tuple[list[AxisPort], list[AxisPort]]:
    """The inputs and the outputs. They are numbered only where there are several."""
    inputs, outputs = (
        [
            AxisPort(f"{side}{k if len(ports) > 1 else ''}_axis", port.name, program.tensors[port.tensor])
            for k, port in enumerate(ports)
        ]
        for side, ports in (("s", [source.port for source in program.inputs]), ("m", list(program.outputs)))
    )
    return inputs, outputs


class Network(wiring.Component):
    """Each stage's output also stands at this level as `{stage}__payload`, `__valid` and `__ready`, to be watched.

    Frames are counted, so an input's tlast is not needed. `tlast_error` rises, until reset, if it comes out of place.
    """

    def __init__(self, design: Design) -> None:
        self.design = design
        self.inputs, self.outputs = axis_ports(design.program)
        members: dict[str, Any] = {}
        for ports, forward, back in (self.inputs, In, Out), (self.outputs, Out, In):
            for port in ports:
                signals = {"tdata": forward(port.width), "tvalid": forward(1), "tready": back(1), "tlast": forward(1)}
                members |= {f"{port.prefix}_{name}": member for name, member in signals.items()}
        super().__init__({**members, "tlast_error": Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        producers = {}
        consumers = defaultdict(list)
        misplaced = self.tlast_error
        for port in self.inputs:
            x, (codes, tdata, tlast, ends) = port.tensor, self._attach(m, port)
            code = tdata[: x.format.bits].as_signed() if x.format.signed else tdata[: x.format.bits]
            m.d.comb += [
                codes.payload.eq(clamp(code, x.low, x.high)),
                codes.valid.eq(self._signal(port, "tvalid")),
                self._signal(port, "tready").eq(codes.ready),
            ]
            misplaced |= codes.valid & codes.ready & tlast & ~ends
            producers[x.name] = codes
        m.d.sync += self.tlast_error.eq(misplaced)

        for stage in self.design.stages:
            m.submodules[stage.name] = circuit = StageCircuit(stage)
            for k, (x, depth) in enumerate(zip(stage.inputs, self.design.fifo_depths[stage], strict=True)):
                entry = circuit.inputs[k]
                if depth:
                    m.submodules[f"{stage.name}__fifo{k}"] = fifo = Fifo(depth, code_shape(x))
                    wiring.connect(m, fifo.o, entry)
                    entry = fifo.i
                consumers[x.name].append(entry)
            producers[stage.step.name] = watched = _stream(circuit.o.payload.shape(), stage.name)
            wiring.connect(m, circuit.o, wiring.flipped(watched))

        for port in self.outputs:
            codes, tdata, tlast, ends = self._attach(m, port)
            m.d.comb += [
                tdata.eq(codes.payload),
                tlast.eq(ends),
                self._signal(port, "tvalid").eq(codes.valid),
                codes.ready.eq(self._signal(port, "tready")),
            ]
            consumers[port.tensor.name].append(codes)

        for name, producer in producers.items():
            _fork(m, producer, consumers[name])
        return m

    def _signal(self, port: AxisPort, name: str) -> Signal:
        return getattr(self, f"{port.prefix}_{name}")

    def _attach(self, m: Module, port: AxisPort) -> tuple[Any, Signal, Signal, Signal]:
        """A port's stream of codes, its tdata and tlast, and whether the next beat ends a frame."""
        codes = _stream(code_shape(port.tensor), port.prefix)
        beats = Loops(m, [port.tensor.size], codes.valid & codes.ready, port.prefix)
        return codes, self._signal(port, "tdata"), self._signal(port, "tlast"), beats.ending()


def _stream(shape: Shape, name: str) -> Any:
    return stream.Signature(shape).create(path=(name,))


def _fork(m: Module, producer: Any, consumers: list[Any]) -> None:
    """Give each value once to every consumer, whenever that one is ready. With no consumer, drop it."""
    served = Signal(len(consumers)) if len(consumers) > 1 else Const(0)
    for k, consumer in enumerate(consumers):
        m.d.comb += [consumer.payload.eq(producer.payload), consumer.valid.eq(producer.valid & ~served[k])]
    done = Cat(consumer.ready | served[k] for k, consumer in enumerate(consumers))
    m.d.comb += producer.ready.eq(done.all() if consumers else 1)
    if len(consumers) > 1:
        m.d.sync += served.eq(Mux(producer.valid & ~producer.ready, done, 0))
