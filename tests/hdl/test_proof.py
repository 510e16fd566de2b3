"""SAT proofs that the requantiser meets a specification in Verilog, for every sum and every value of its constants.

The specification does not round. It says how far the code's value may be from the exact quotient, in units of `one`,
the gap to the next code on the quotient's side.
"""

import pytest
from amaranth import Const, Module, Signal, signed
from amaranth.back import rtlil

from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import parse_format
from bittrue.graphs.ops import Sum
from bittrue.graphs.rounding import Rounding
from bittrue.hdl.arithmetic import Wires
from bittrue.hdl.requantizer import Requantization, requantize
from bittrue.hdl.synthesis import run_yosys
from tests.hdl.circuits import constant, step
from tests.programs import source

SPECIFICATION = """
module proof (input signed [{sum}:0] total, addend, input signed [{factor}:0] multiplier, input [{shift}:0] shift,
              input [15:0] random, output ok);
  function [5:0] binade(input [7:0] size);
    binade = size >> {mantissa} ? (size >> {mantissa}) - 1 : 0;
  endfunction
  wire signed [7:0] code;
  circuit circuit (.total, .addend, .multiplier, .shift, .random, .code);
  wire [7:0] size = code < 0 ? -code : code;
  wire signed [{work}:0] magnitude = size - (binade(size) << {mantissa}) << binade(size);
  wire signed [{work}:0] back = code < 0 ? -magnitude : magnitude, exact = total * {multiplier} + addend;
  wire signed [{work}:0] error = (back <<< 2 << shift) - exact;
  wire negative = exact < 0, odd = code[0], inward = code != 0 && (code < 0) == (error < 0);
  wire [5:0] gap = binade(size - inward);
  wire signed [{work}:0] one = 4 << shift << gap, nudged = (error <<< 16) - (random << 2 << shift << gap);
  assign ok = code >= {low} && code <= {high} && (code == {low} || !({too_high})) && (code == {high} || !({too_low}));
endmodule
"""
CASES = {
    "wide": ("s8", 24, 0, 4),
    "multiplier": ("s6", 7, 5, 2),
    "minifloat": ("e3m2", 13, 0, 2),
}
"""The output's format, and the bits of the sum and addend, of the multiplier, and of the shift beyond 2."""


def nearest(tie_down, tie_up):
    return f"2 * error > one || 2 * error == one && {tie_down}", f"-2 * error > one || -2 * error == one && {tie_up}"


def directed(down):
    return f"{down} ? error > 0 : error >= one", f"{down} ? -error >= one : error < 0"


TOO_HIGH_AND_TOO_LOW = {
    "even": nearest("odd", "odd"),
    "away": nearest("negative", "!negative"),
    "up": nearest(0, 1),
    "inward": nearest("!negative", "negative"),
    "floor": directed(1),
    "ceil": directed(0),
    "zero": directed("!negative"),
    "outward": directed("negative"),
    "stochastic": ("nudged > 0", "-nudged >= one <<< 16"),
}


def prove(folder, case, rounding, specified):
    name, bits, factor, shift = CASES[case]
    format, x = parse_format(name), source((1, 1, 2), f"s{bits}").tensor
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    multiplier = constant([-(2 ** (factor - 1)), 2 ** (factor - 1) - 1] if factor else 1)
    constants = {"multiplier": multiplier, "offset": constant([high, low]), "shift": [2, 2**shift + 1]}
    scaling = step("r", Sum(constant(1)[0]), x, format=format, rounding=Rounding(rounding), **constants)
    ports = {"total": signed(bits), "addend": signed(bits), "multiplier": signed(factor or 1), "shift": shift}
    signals = {name: Signal(shape, name=name) for name, shape in (ports | {"random": 16, "code": signed(8)}).items()}
    m, plan = Module(), Requantization(scaling)
    fields = {name: Const(value) for name, value in plan.constants.uniform.items()} | signals
    m.d.comb += signals["code"].eq(requantize(Wires(m, Const(1), value=signals["total"], **fields), plan))
    (folder / "circuit.il").write_text(rtlil.convert(m, "circuit", ports=list(signals.values()), emit_src=False))

    sizes = {"sum": bits - 1, "factor": max(factor - 1, 0), "shift": shift - 1, "work": bits + factor + 24}
    sizes |= {"mantissa": format.mantissa if format.precision else 8, "multiplier": "multiplier" if factor else 1}
    ends = (-31, 31) if format.precision else (format.low, format.high)
    limits = dict(zip(("low", "high", "too_high", "too_low"), ends + TOO_HIGH_AND_TOO_LOW[specified], strict=True))
    (folder / "proof.v").write_text(SPECIFICATION.format(**sizes, **limits))
    return run_yosys(
        "read_rtlil circuit.il; read_verilog -sv proof.v; prep -flatten -top proof; sat -prove ok 1 -verify", folder
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rounding", Rounding)
def test_the_requantizer_meets_its_specification(tmp_path, case, rounding):
    assert "SUCCESS" in prove(tmp_path, case, rounding, rounding)


@pytest.mark.parametrize("case", CASES)
def test_the_proof_notices_a_wrong_tie(tmp_path, case):
    with pytest.raises(InputError, match="proof did fail"):
        prove(tmp_path, case, "up", "even")
