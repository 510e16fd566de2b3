"""A SAT proof that the requantiser meets a specification in Verilog, for every 24-bit sum, addend and shift.

The specification does not round. It says how far the code may be from the exact quotient.
"""

import pytest
from amaranth import Const, Module, Signal, signed
from amaranth.back import rtlil

from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Sum
from bittrue.graphs.rounding import Rounding
from bittrue.hdl.arithmetic import Wires
from bittrue.hdl.requantizer import Requantization, requantize
from bittrue.hdl.synthesis import run_yosys
from tests.hdl.circuits import constant, step
from tests.programs import source

SPECIFICATION = """
module proof (input signed [23:0] total, input signed [23:0] addend, input [3:0] shift, input [15:0] random, output ok);
  wire signed [7:0] code;
  circuit circuit (.total(total), .addend(addend), .shift(shift), .random(random), .code(code));
  wire signed [63:0] exact = total + addend, one = 64'sd4 << shift, back = code, error = (back <<< 2 << shift) - exact;
  wire signed [63:0] chance = {48'd0, random} << 2 << shift, nudged = (error <<< 16) - chance;
  wire negative = exact < 0, odd = code[0];
  assign ok = (code == -128 || !(%s)) && (code == 127 || !(%s));
endmodule
"""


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


def prove(folder, rounding, specified):
    x = source((1, 1, 2), "s24").tensor
    scaling = step("r", Sum(constant(1)[0]), x, shift=[2, 17], bias=[-(2**23), 2**23 - 1], rounding=Rounding(rounding))
    m, ports = Module(), {"total": signed(24), "addend": signed(24), "shift": 4, "random": 16, "code": signed(8)}
    signals = {name: Signal(shape, name=name) for name, shape in ports.items()}
    m.d.comb += signals["code"].eq(
        requantize(Wires(m, Const(1), value=signals["total"], **signals), Requantization(scaling))
    )
    (folder / "circuit.il").write_text(rtlil.convert(m, "circuit", ports=list(signals.values()), emit_src=False))
    (folder / "proof.v").write_text(SPECIFICATION % TOO_HIGH_AND_TOO_LOW[specified])
    return run_yosys(
        "read_rtlil circuit.il; read_verilog proof.v; prep -flatten -top proof; sat -prove ok 1 -verify", folder
    )


@pytest.mark.parametrize("rounding", Rounding)
def test_the_requantizer_meets_its_specification(tmp_path, rounding):
    assert "SUCCESS" in prove(tmp_path, rounding, rounding)


def test_the_proof_notices_a_wrong_tie(tmp_path):
    with pytest.raises(InputError, match="proof did fail"):
        prove(tmp_path, "up", "even")
