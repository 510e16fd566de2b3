"""FPGA families, as Yosys maps a design onto them, and the parts that `--device` knows."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from bittrue.graphs.errors import InputError

DEFAULT_CLOCK_MHZ = 100.0


@dataclass(frozen=True)
class Resources:
    """`lut` includes those that serve as carry chains or as RAM. `bram` counts blocks of 18 kbit, or of 4 on iCE40.

    `large_ram` counts the UP5K's 256-kbit blocks.
    """

    lut: int = 0
    ff: int = 0
    dsp: int = 0
    bram: int = 0
    large_ram: int = 0

    def exceeding(self, limits: "Resources") -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) > getattr(limits, field.name)]


@dataclass(frozen=True)
class Family:
    """`cells` says, by a pattern for a cell's type, which resource it takes and how many."""

    name: str
    command: str
    cells: Mapping[str, tuple[str, int]]
    dsp: tuple[int, int]
    """The widths of a DSP block's signed operands, the wider one first."""


_XILINX_CELLS = {
    r"LUT\d|INV|SRLC?\d+E|RAM(32|64)X1S": ("lut", 1),
    r"RAM(32|64)X1D|RAM128X1S": ("lut", 2),
    r"RAM(32|64)M|RAM128X1D|RAM256X1S": ("lut", 4),
    r"RAM32M16|RAM64M8|RAM256X1D|RAM512X1S|RAM32X16DR8|RAM64X8SW": ("lut", 8),
    r"FD[CPRS]E": ("ff", 1),
    r"DSP48E\d": ("dsp", 1),
    r"RAMB18E\d": ("bram", 1),
    r"RAMB36E\d": ("bram", 2),
}
_ECP5_CELLS = {
    "LUT4": ("lut", 1),
    "CCU2C": ("lut", 2),
    "TRELLIS_DPR16X4": ("lut", 6),
    "TRELLIS_FF": ("ff", 1),
    "MULT18X18D": ("dsp", 1),
    "P?DPW?16KD": ("bram", 1),
}
_ICE40_CELLS = {
    "SB_LUT4": ("lut", 1),
    "SB_DFF.*": ("ff", 1),
    "SB_MAC16": ("dsp", 1),
    "SB_RAM40_4K.*": ("bram", 1),
    "SB_SPRAM256KA": ("large_ram", 1),
}
# Yosys 0.71 can fail an assertion after ABC9 unless wires are split into bits, and can crash while it moves registers
# into an iCE40's DSP blocks unless they are.
_SYNTH_ECP5 = "synth_ecp5 -run :map_luts; opt_clean -purge; splitnets; synth_ecp5 -run map_luts:"
_SYNTH_ICE40 = "proc; opt; wreduce; simplemap t:$dff; synth_ice40 -dsp -spram"
FAMILIES = {
    family.name: family
    for family in (
        Family("ecp5", _SYNTH_ECP5, _ECP5_CELLS, (18, 18)),
        Family("ice40", _SYNTH_ICE40, _ICE40_CELLS, (16, 16)),
        Family("xc7", "synth_xilinx -family xc7 -flatten -noiopad", _XILINX_CELLS, (25, 18)),
        Family("xcup", "synth_xilinx -family xcup -flatten -noiopad", _XILINX_CELLS, (27, 18)),
    )
}


@dataclass(frozen=True)
class Device:
    """`nextpnr` has the options that choose the part, where nextpnr can place it."""

    name: str
    family: str
    resources: Resources
    nextpnr: str = ""

    def shortfalls(self, used: Resources, verb: str) -> tuple[str, ...]:
        return tuple(
            f"The design {verb} {getattr(used, kind):,} {kind}, and {self.name} has {getattr(self.resources, kind):,}."
            for kind in used.exceeding(self.resources)
        )


DEVICES = {
    device.name: device
    for device in (
        Device("ice40up5k", "ice40", Resources(5280, 5280, 8, 30, 4), "--up5k --package sg48"),
        Device("lfe5u-25f", "ecp5", Resources(24288, 24288, 28, 56), "--25k --package CABGA381 --out-of-context"),
        Device("lfe5u-45f", "ecp5", Resources(43848, 43848, 72, 108), "--45k --package CABGA381 --out-of-context"),
        Device("lfe5u-85f", "ecp5", Resources(83640, 83640, 156, 208), "--85k --package CABGA381 --out-of-context"),
        Device("xc7z010", "xc7", Resources(17600, 35200, 80, 120)),
        Device("xc7a35t", "xc7", Resources(20800, 41600, 90, 100)),
        Device("xc7z020", "xc7", Resources(53200, 106400, 220, 280)),
        Device("xc7a100t", "xc7", Resources(63400, 126800, 240, 270)),
        Device("xc7a200t", "xc7", Resources(134600, 269200, 740, 730)),
        Device("xc7k325t", "xc7", Resources(203800, 407600, 840, 890)),
        Device("xczu3eg", "xcup", Resources(70560, 141120, 360, 432)),
        Device("xck26", "xcup", Resources(117120, 234240, 1248, 288)),
        Device("xczu7ev", "xcup", Resources(230400, 460800, 1728, 624)),
        Device("xczu9eg", "xcup", Resources(274080, 548160, 2520, 1824)),
        Device("xcvu9p", "xcup", Resources(1182240, 2364480, 6840, 4320)),
    )
}


def find_device(part: str) -> Device:
    """By its name, its full ordering code, or a short name such as up5k."""
    text = part.lower().replace("ecp5-", "lfe5u-")
    for name, device in DEVICES.items():
        if text.startswith(name) or f"ice40{text}" == name:
            return device
    raise InputError(f"{part!r} is not a part that bittrue knows. Choose one of {', '.join(DEVICES)}.")
