"""AXI4-Stream ports, which carry one or several codes a beat, and their circuits."""

from dataclasses import dataclass
from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import Format
from bittrue.graphs.program import Program, Tensor
from bittrue.hdl.arithmetic import code_bits, code_shape, named, update, wrap
from bittrue.hdl.loops import Loops
from bittrue.hdl.numbers import port_format, read_port, write_port


@dataclass(frozen=True)
class AxisPort:
    """`{prefix}_tdata`, `_tvalid`, `_tready`, `_tlast` and with `stream_bits` `_tkeep`, for the model's port `name`."""

    prefix: str
    name: str
    tensor: Tensor
    stream_bits: int | None = None
    whole: bool = False
    """Whether a beat is a whole frame, outside and inside."""

    def __post_init__(self) -> None:
        if self.width < self.slot:
            raise InputError(f"A code of {self.name!r} takes {self.slot} bits. Raise --stream-bits to that.")

    @property
    def format(self) -> Format:
        return port_format(self.tensor)

    @property
    def slot(self) -> int:
        """The bits that a code takes: whole bytes, and beside others a power of two."""
        size = -(-self.format.bits // 8)
        return 8 << (size - 1).bit_length() if self.stream_bits else 8 * size

    @property
    def width(self) -> int:
        return self.slot * self.tensor.size if self.whole else self.stream_bits or self.slot

    @property
    def lanes(self) -> int:
        return self.width // self.slot

    @property
    def beats(self) -> int:
        """Of one frame."""
        return -(-self.tensor.size // self.lanes)

    @property
    def signals(self) -> dict[str, int]:
        keep = {"tkeep": self.width // 8} if self.stream_bits else {}
        return {"tdata": self.width, **keep, "tvalid": 1, "tready": 1, "tlast": 1}

    def members(self, is_input: bool) -> dict[str, Any]:
        return {
            f"{self.prefix}_{name}": (In if is_input != (name == "tready") else Out)(width)
            for name, width in self.signals.items()
        }

    def receive(self, m: Module, owner: Any, running: Value) -> tuple[Any, Value]:
        """The stream of ordinals, and whether tlast comes out of place."""
        if self.whole:
            pins, codes = self._attach_whole(owner)
            slots = (pins["tdata"].word_select(k, self.slot)[: self.format.bits] for k in range(self.lanes))
            for k, slot in enumerate(slots):
                m.d.comb += codes.payload.word_select(k, code_bits(self.tensor)).eq(read_port(m, slot, self.tensor))
            m.d.comb += [codes.valid.eq(pins["tvalid"]), pins["tready"].eq(codes.ready)]
            return codes, Value.cast(0)
        pins, codes, lane, ends_beat, ends_frame = self._attach(m, owner)
        data, valid, ready = pins["tdata"], pins["tvalid"] & running, codes.ready
        misplaced = pins["tvalid"] & pins["tready"] & pins["tlast"] & ~ends_frame
        if self.lanes > 1:
            data, valid = Signal(self.width, reset_less=True, name=f"{self.prefix}_beat"), Signal()
            ready, last = named(m, ~valid | (codes.ready & ends_beat), f"{self.prefix}_free"), Signal(reset_less=True)
            for register, pin in (data, "tdata"), (valid, "tvalid"), (last, "tlast"):
                update(m, register, ready, pins[pin])
            misplaced = valid & last & ends_beat & ~ends_frame
        code = named(m, data.word_select(lane, self.slot)[: self.format.bits], f"{self.prefix}_code")
        m.d.comb += [codes.payload.eq(read_port(m, code, self.tensor)), codes.valid.eq(valid)]
        m.d.comb += pins["tready"].eq(ready & running)
        return codes, misplaced

    def send(self, m: Module, owner: Any) -> Any:
        """The stream that takes the ordinals."""
        if self.whole:
            (pins, codes), shape = self._attach_whole(owner), code_shape(self.tensor)
            for k in range(self.lanes):
                ordinal = wrap(codes.payload.word_select(k, shape.width), shape.width, shape.signed)
                m.d.comb += pins["tdata"].word_select(k, self.slot).eq(write_port(ordinal, self.tensor))
            m.d.comb += [pins["tlast"].eq(1), pins["tvalid"].eq(codes.valid), codes.ready.eq(pins["tready"])]
            return codes
        pins, codes, lane, ends_beat, ends_frame = self._attach(m, owner)
        code = write_port(codes.payload, self.tensor)
        if self.lanes == 1:
            m.d.comb += [pins["tdata"].eq(code), pins["tlast"].eq(ends_frame), pins["tvalid"].eq(codes.valid)]
            m.d.comb += [codes.ready.eq(pins["tready"]), *([pins["tkeep"].eq(-1)] if self.stream_bits else [])]
            return codes
        taken = codes.valid & codes.ready
        m.d.comb += codes.ready.eq(pins["tready"] | ~pins["tvalid"])
        update(m, pins["tvalid"], codes.ready, codes.valid & ends_beat)
        update(m, pins["tlast"], taken, ends_frame)
        update(m, pins["tkeep"], taken, Cat((lane >= k).replicate(self.slot // 8) for k in range(self.lanes)))
        for k in range(self.lanes):
            update(m, pins["tdata"].word_select(k, self.slot), taken & (lane <= k), Mux(lane == k, code, 0))
        return codes

    def _pins(self, owner: Any) -> dict[str, Signal]:
        return {name: getattr(owner, f"{self.prefix}_{name}") for name in self.signals}

    def _attach_whole(self, owner: Any) -> tuple[dict[str, Signal], Any]:
        return self._pins(owner), stream.Signature(self.lanes * code_bits(self.tensor)).create(path=(self.prefix,))

    def _attach(self, m: Module, owner: Any) -> tuple[dict[str, Signal], Any, Signal, Value, Value]:
        codes = stream.Signature(code_shape(self.tensor)).create(path=(self.prefix,))
        places = Loops(m, [self.tensor.size], codes.valid & codes.ready, self.prefix)
        lane, ends_beat = Signal(range(self.lanes), name=f"{self.prefix}_lane"), Value.cast(1)
        if self.lanes > 1:
            ends_beat = named(m, places.ending() | (lane == self.lanes - 1), f"{self.prefix}_ends_beat")
            update(m, lane, places.advance, Mux(ends_beat, 0, lane + 1))
        return self._pins(owner), codes, lane if self.lanes > 1 else 0, ends_beat, places.ending()


def axis_ports(
    program: Program, stream_bits: int | None = None, whole: bool = False
) -> tuple[list[AxisPort], list[AxisPort]]:
    """The inputs and the outputs. They are numbered only where there are several."""
    inputs, outputs = (
        [
            AxisPort(
                f"{side}{k if len(ports) > 1 else ''}_axis", port.name, program.tensors[port.tensor], stream_bits, whole
            )
            for k, port in enumerate(ports)
        ]
        for side, ports in (("s", [source.port for source in program.inputs]), ("m", list(program.outputs)))
    )
    return inputs, outputs
