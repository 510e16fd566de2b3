"""Every code and every midpoint of each format, against ml_dtypes, gfloat and APyTypes."""

import apytypes
import gfloat
import ml_dtypes
import numpy as np
import pytest

import bittrue
from bittrue.graphs.formats import NAMED, Fixed, Minifloat, Scaled, parse_format
from bittrue.graphs.ops import Sum
from bittrue.graphs.program import Input, Requantizer, Step, Tensor
from bittrue.graphs.rounding import Rounding
from tests.programs import program_of, source

ML_DTYPES = {
    "fp4": "float4_e2m1fn",
    "fp6_e2m3": "float6_e2m3fn",
    "fp6_e3m2": "float6_e3m2fn",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e4m3:ieee": "float8_e4m3",
    "e3m4:ieee": "float8_e3m4",
    "e4m3b8:finite": "float8_e4m3fnuz",
    "e4m3b11:finite": "float8_e4m3b11fnuz",
    "bfloat16": "bfloat16",
}
GFLOAT = {
    "even": "TiesToEven",
    "away": "TiesToAway",
    "floor": "TowardNegative",
    "ceil": "TowardPositive",
    "zero": "TowardZero",
}
APYTYPES = {
    "even": "TIES_EVEN",
    "away": "TIES_AWAY",
    "up": "TIES_POS",
    "inward": "TIES_ZERO",
    "floor": "TO_NEG",
    "ceil": "TO_POS",
    "zero": "TO_ZERO",
    "outward": "TO_AWAY",
}


def probes(format):
    """In steps: each value, each midpoint and a point on either side of it, and some beyond the ends."""
    top = int(format.ordinal(float(format.high)))
    values = format.from_ordinal(np.arange(-top, top + 1))
    between = [values[:-1] + np.diff(values) * part for part in (0.25, 0.5, 0.75)]
    return np.concatenate([values, *between, [-4.0 * format.high, 1.25 * format.high]])


def in_all_three(steps, format, rounding):
    """What the constants' rounding, the fast engine and the golden model agree on, for quarters of a step."""
    carrier = Minifloat(8, 23)
    spare = max(int(np.abs(steps).max() * 4).bit_length() - 270, 0)
    x = source((1, 1, steps.size), carrier)
    x = Input(x.port, Tensor("x", x.tensor.shape, carrier, 1.0, carrier.low, carrier.high))
    limits = (-(2**20), 2**20) if format.wrap else (format.low, format.high)
    requantizer = Requantizer(*limits, np.full((1, 1, 1), 2 - spare), rounding=Rounding(rounding))
    program = program_of([x], Step("y", Sum(np.ones((1, 1), np.int64)), (x.tensor,), requantizer, format))
    fast, golden = (
        run(program).trace(np.ldexp(steps, 2 - spare)[None])["y"].ravel() for run in (bittrue.Simulator, bittrue.Golden)
    )
    np.testing.assert_array_equal(fast, golden)
    np.testing.assert_array_equal(fast, format.round(steps, Rounding(rounding)))
    return fast.astype(np.float64)


@pytest.mark.parametrize("name", ML_DTYPES)
def test_ml_dtypes(name):
    format, dtype = parse_format(name).standard, getattr(ml_dtypes, ML_DTYPES[name])
    steps, largest = probes(format), float(ml_dtypes.finfo(dtype).max)
    assert format.high * format.scale == largest
    theirs = (steps * format.scale).clip(-largest, largest).astype(dtype)
    ours = in_all_three(steps, format, "even")
    np.testing.assert_array_equal(ours * format.scale, theirs.astype(np.float64))
    np.testing.assert_array_equal(bittrue.round_to(steps * format.scale, name), theirs.astype(np.float64))
    np.testing.assert_array_equal(format.encode(ours)[ours != 0], theirs.view(f"u{theirs.itemsize}")[ours != 0])


def test_float16_and_float32_are_numpys():
    values = np.ldexp(
        np.random.default_rng(0).uniform(-1, 1, 100_001), np.random.default_rng(1).integers(-160, 15, 100_001)
    )
    for name in ("float16", "float32"):
        np.testing.assert_array_equal(bittrue.round_to(values, name), values.astype(name))
    single = bittrue.round_to(np.float32([np.inf, np.nan, -0.3, 1e9]), "float16")
    np.testing.assert_array_equal(single, np.float32([65504, np.nan, np.float16(-0.3), 65504]), strict=True)


@pytest.mark.parametrize(("exponent", "mantissa"), [(e, m) for e in range(1, 9) for m in range(1, 12 - e)])
def test_gfloat_has_every_minifloat_up_to_12_bits(exponent, mantissa):
    format = Minifloat(exponent, mantissa, bias=3)
    info = gfloat.FormatInfo(
        "test",
        format.bits,
        mantissa + 1,
        bias=3,
        is_signed=True,
        domain=gfloat.Domain.Finite,
        has_nz=True,
        num_high_nans=0,
        has_subnormals=True,
        is_twos_complement=False,
    )
    steps = probes(format)
    for rounding, mode in GFLOAT.items():
        theirs = gfloat.round_ndarray(info, steps * format.scale, gfloat.RoundMode[mode], sat=True)
        np.testing.assert_array_equal(in_all_three(steps, format, rounding) * format.scale, theirs)


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("bits", range(1, 13))
def test_apytypes_has_every_fixed_point_format_up_to_12_bits(bits, wrap):
    format = Fixed(bits, wrap=wrap)
    steps = np.arange(-(2 ** (bits + 2)), 2 ** (bits + 2)) / 4
    wide = apytypes.APyFixedArray.from_float(steps, int_bits=16, frac_bits=2)
    for rounding, mode in APYTYPES.items():
        overflow = apytypes.OverflowMode.WRAP if wrap else apytypes.OverflowMode.SAT
        theirs = wide.cast(bits, 0, getattr(apytypes.QuantizationMode, mode), overflow).to_numpy()
        np.testing.assert_array_equal(in_all_three(steps, format, rounding), theirs)
        np.testing.assert_array_equal(bittrue.round_to(steps, str(format), rounding), theirs)


def test_without_subnormals_a_small_result_is_zero():
    format = parse_format("e3m2:nosub")
    assert in_all_three(np.array([1, 3.25, 3.5, 4, -3, -4.5]), format, "even").tolist() == [0, 0, 4, 4, 0, -4]


def test_powers_of_two_have_a_zero_and_seven_magnitudes():
    format = parse_format("pow2.4")
    assert np.unique(np.abs(in_all_three(probes(format), format, "even"))).tolist() == [0, 1, 2, 4, 8, 16, 32, 64]


def test_a_zero_point_moves_the_range_and_the_bits():
    format = Scaled(8, signed=False, zero=100)
    assert (format.low, format.high, format.encode(np.array([-100, 0, 155])).tolist()) == (-100, 155, [0, 100, 255])


@pytest.mark.parametrize(
    "text",
    [
        "s1",
        "u32",
        "s8.5",
        "u8.-2:wrap",
        "u8:scaled",
        "s8*0.0123@-7",
        "binary",
        "ternary",
        "pow2.4",
        "e4m3",
        "e4m3b-2:finite:nosub",
        *NAMED.values(),
    ],
)
def test_notation_round_trips(text):
    assert str(parse_format(text.upper())) == text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "8",
        "s0",
        "s33",
        "s8:wrap:sat",
        "e9m2",
        "e4m24",
        "e4m3:wrap",
        "pow2.9",
        "s8.5:scaled",
        "u8*0",
        "u8*1@256",
        "e1m0:ieee",
    ],
)
def test_bad_notation(text):
    with pytest.raises(bittrue.InputError, match="not a number format"):
        parse_format(text)
