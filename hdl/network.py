"""The whole circuit: stages joined by streams, between AXI4-Stream ports."""

from collections import defaultdict
from typing import Any

from amaranth import Cat, Const, Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bittrue.hdl.arithmetic import code_shape
from bittrue.hdl.external import WeightReader, axi_members
from bittrue.hdl.loader import Loader
from bittrue.hdl.memories import Fifo, VerilogPlatform
from bittrue.hdl.planner import Design
from bittrue.hdl.ports import axis_ports
from bittrue.hdl.stages.base import StageCircuit


class Network(wiring.Component):
    """Each stage's output also stands at this level as `{stage}__payload`, `__valid` and `__ready`, to be watched.

    Frames are counted, so an input's tlast is not needed. `tlast_error` rises, until reset, if it comes out of place.
    """

    def __init__(self, design: Design) -> None:
        self.design = design
        self.inputs, self.outputs = axis_ports(design.program, design.options.stream_bits, design.options.unroll)
        members = axi_members(design.feeds) if design.feeds else {}
        for port in self.inputs + self.outputs:
            members |= port.members(is_input=port in self.inputs)
        if design.loads:
            members |= {"load_tdata": In(8), "load_tvalid": In(1), "load_tready": Out(1), "loaded": Out(1)}
        super().__init__({**members, "tlast_error": Out(1)})

    def elaborate(self, platform: Any) -> Any:
        m = Module()
        producers = {}
        consumers = defaultdict(list)
        running = self._load(m, platform) if self.design.loads else Const(1)
        feeds = iter(self._read_weights(m) if self.design.feeds else ())
        misplaced = self.tlast_error
        for port in self.inputs:
            producers[port.tensor.name], wrong = port.receive(m, self, running)
            misplaced |= wrong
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
            if stage.feed:
                wiring.connect(m, next(feeds), circuit.inputs[-1])
            watched = stream.Signature(circuit.o.payload.shape()).create(path=(stage.name,))
            producers[stage.step.name] = watched
            wiring.connect(m, circuit.o, wiring.flipped(watched))

        for port in self.outputs:
            consumers[port.tensor.name].append(port.send(m, self))
        for name, producer in producers.items():
            _fork(m, producer, consumers[name])
        return ResetInserter(~running)(m) if self.design.loads else m

    def _load(self, m: Module, platform: Any) -> Value:
        if not isinstance(platform, VerilogPlatform):
            raise TypeError("A design that loads its weights must be elaborated for a VerilogPlatform.")
        m.submodules.loader = loader = Loader(self.design.images(self.design.program)[0])
        platform.loading = loader.port
        m.d.comb += [loader.i.payload.eq(self.load_tdata), loader.i.valid.eq(self.load_tvalid)]
        m.d.comb += [self.load_tready.eq(loader.i.ready), self.loaded.eq(loader.done)]
        return self.loaded

    def _read_weights(self, m: Module) -> list[Any]:
        m.submodules.reader = reader = WeightReader(self.design.feeds)
        for name, member in axi_members(self.design.feeds).items():
            outer, inner = getattr(self, name), getattr(reader, name)
            m.d.comb += inner.eq(outer) if member.flow == In else outer.eq(inner)
        return reader.outputs


def _fork(m: Module, producer: Any, consumers: list[Any]) -> None:
    """Give each value once to every consumer, whenever that one is ready. With no consumer, drop it."""
    served = Signal(len(consumers)) if len(consumers) > 1 else Const(0)
    for k, consumer in enumerate(consumers):
        m.d.comb += [consumer.payload.eq(producer.payload), consumer.valid.eq(producer.valid & ~served[k])]
    done = Cat(consumer.ready | served[k] for k, consumer in enumerate(consumers))
    m.d.comb += producer.ready.eq(done.all() if consumers else 1)
    if len(consumers) > 1:
        m.d.sync += served.eq(Mux(producer.valid & ~producer.ready, done, 0))
