"""Accumulators, rounded products and stochastic rounding, in both executors."""

import apytypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bittrue
from bittrue.golden.wide_kernels import threefry
from bittrue.graphs.program_file import to_bytes
from bittrue.sim.engine.reals import random_fractions
from bittrue.sim.engine.vectors import available_instruction_sets
from tests.networks import Net, networks, run_both
from tests.programs import ALL_KINDS, programs, random_samples


def dense(weights, x, bias=None, /, **options):
    """With formats that keep whole numbers as they are."""
    net = Net()
    model = net.model(net.Gemm(net.input(len(weights[0])), np.array(weights, np.float32), bias, transB=1, name="y"))
    options = {"weights": "s16.0", "method": "ristretto", "layers": {"y": {"activations": "s32.0"}}} | options
    [y] = run_both(bittrue.quantize(model, x, **options), x).values()
    return y


@pytest.mark.parametrize("isa", available_instruction_sets())
@settings(max_examples=200)
@given(
    st.sampled_from([8, 16, 32]).flatmap(lambda bits: programs(ALL_KINDS, exotic=True, max_size=5, max_bits=bits)),
    st.integers(1, 5),
    st.integers(1, 3),
)
def test_every_format_equals_golden(isa, program, count, threads):
    samples, golden = random_samples(program, count), bittrue.Golden(program)
    simulator, right = bittrue.Simulator(program, threads, isa), golden.trace(samples, 2**32 - 2)
    np.testing.assert_equal(simulator.trace(samples, 2**32 - 2), right)
    np.testing.assert_equal(simulator.run(samples), golden.run(samples))
    assert all(x.low <= right[name].min() and right[name].max() <= x.high for name, x in program.tensors.items())


OPERANDS = [
    *(
        {"scheme": scheme, "bits": bits}
        for scheme in ("dynamic", "fixed", "minifloat", "pow2", "scaled")
        for bits in (3, 8)
    ),
    *({"bits": bits} for bits in (1, 24, 32)),
    *(
        {"weights": name, "activations": name}
        for name in ("e4m3", "fp8_e5m2", "bfloat16", "float16", "e3m2:nosub", "s12.8")
    ),
    {"weights": "binary", "activations": "s6:wrap"},
    {"weights": "ternary", "weight_scales": "tensor", "input": "e5m2"},
    {"method": "ristretto", "bits": 6},
]
SUMS = [
    {},
    {},
    {"accumulator": "s14"},
    {"accumulator": "s12:wrap", "group": 3},
    {"accumulator": "e5m10"},
    {"accumulator": "s20.10", "products": "s10"},
    {"accumulator": "float32", "products": "e4m3", "accumulator_rounding": "zero"},
    {"accumulator": "s70"},
]


@settings(max_examples=250)
@given(
    networks(max_size=6, max_channels=6),
    st.sampled_from(OPERANDS),
    st.sampled_from(SUMS),
    st.sampled_from(["even", "away", "up", "floor", "zero", "stochastic"]),
)
def test_the_matrix_on_random_networks(network, operands, sums, rounding):
    try:
        program = bittrue.quantize(network.model, network.samples, **operands, **sums, rounding=rounding)
    except bittrue.InputError as error:
        assert any(
            reason in str(error) for reason in ("would have no effect", "counts in powers of two", "at most 20 bits")
        )
        return
    run_both(program, {name: x[:3] for name, x in network.samples.items()})
    assert to_bytes(
        bittrue.quantize(network.model, network.samples, plan=bittrue.Plan.parse(program.plan))
    ) == to_bytes(program)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 100),
        ({"accumulator": "s8"}, 27),
        ({"accumulator": "s8:wrap"}, 100),
        ({"accumulator": "s8", "group": 3}, 100),
        ({"products": "s7.0"}, 62),
    ],
)
def test_100_plus_100_minus_100(options, expected):
    assert dense([[1, 1, -1]], np.full((1, 3), 100, np.uint8), **options).item() == expected


@pytest.mark.parametrize(("bits", "group"), [(12, 1), (15, 1), (15, 4), (17, 7)])
def test_saturating_sums_are_pythons(bits, group):
    rng = np.random.default_rng(0)
    weights, x, bias = (
        rng.integers(-128, 128, (9, 50)),
        rng.integers(0, 256, (20, 50), np.uint8),
        rng.integers(-5000, 5000, 9),
    )

    def clamp(value):
        return max(min(value, 2 ** (bits - 1) - 1), -(2 ** (bits - 1)))

    def total(sample, row, start):
        products, start = [a * b for a, b in zip(sample, row, strict=True)], clamp(start)
        for first in range(0, 50, group):
            start = clamp(start + sum(products[first : first + group]))
        return start

    right = [
        [total(sample, *pair) for pair in zip(weights.tolist(), bias.tolist(), strict=True)] for sample in x.tolist()
    ]
    assert dense(weights, x, bias.astype(np.float32), accumulator=f"s{bits}", group=group).tolist() == right


def test_the_order_is_row_column_channel():
    net = Net()
    weights = np.array([[[[100, -100], [0, 0]], [[100, -50], [0, 9]]]], np.float32)  # channel by channel gives 59
    model = net.model(net.Conv(net.input(2, 2, 2), weights))
    x = np.ones((1, 2, 2, 2), np.uint8)
    [y] = run_both(bittrue.quantize(model, x, weights="s8.0", accumulator="s8", method="ristretto"), x).values()
    assert y.item() == 127 - 100 - 50 + 9


@pytest.mark.parametrize(
    ("rounding", "mode"), [("even", "TIES_EVEN"), ("away", "TIES_AWAY"), ("zero", "TO_ZERO"), ("ceil", "TO_POS")]
)
@pytest.mark.parametrize(
    ("operands", "accumulator"), [((4, 3), (5, 10)), ((4, 3), (5, 2)), ((5, 2), (8, 7)), ((8, 7), (8, 23))]
)
def test_floating_sums_are_apytypes(operands, accumulator, rounding, mode):
    rng, narrow, wide = np.random.default_rng(0), parse(operands), parse(accumulator)
    x, weights = (bittrue.round_to(rng.standard_normal(shape), narrow) for shape in ((12, 200), (7, 200)))
    with apytypes.APyFloatAccumulatorContext(*accumulator, quantization=getattr(apytypes.QuantizationMode, mode)):
        right = apytypes.APyFloatArray.from_float(x, *operands) @ apytypes.APyFloatArray.from_float(
            weights.T, *operands
        )
    # APyTypes rounds each product to the accumulator's format too.
    options = {
        "accumulator": wide,
        "products": wide,
        "accumulator_rounding": rounding,
        "layers": {"y": {"activations": "float32"}},
    }
    saturated = right.to_numpy().clip(*bittrue.round_to([-np.inf, np.inf], wide))  # where it gives infinity
    np.testing.assert_array_equal(dense(weights, x, input=narrow, weights=narrow, **options), saturated)


def parse(split):
    return f"e{split[0]}m{split[1]}b{2 ** (split[0] - 1) - 1}"


def test_exact_sums_past_64_bits():
    x = np.array([[2.0**100, 3, -(2.0**100), 2.0**-60]], np.float32)
    options = {
        "input": "float32",
        "weights": "float32",
        "layers": {"y": {"activations": "float32"}},
        "rounding": "ceil",
    }
    assert dense([[2.0**20, 1, 2.0**20, 0], [1, 1, 1, 1]], x, **options).tolist() == [
        [3, np.nextafter(np.float32(3), 4)]
    ]


def test_an_accumulator_changes_no_other_format_and_its_overflows_are_counted():
    net = Net()
    model = net.model(net.MatMul(net.Relu(net.MatMul(net.input(64), net.random(8, 64).T)), net.random(8, 3)))
    x = net.samples(600)["x"]
    exact, ample, narrow = (bittrue.simulate(model, x, x[:99] + 1e-3, accumulator=a) for a in (None, "s32", "s13"))
    for result in (ample, narrow):
        assert [(a.weights, a.activations) for a in result.layers] == [(a.weights, a.activations) for a in exact.layers]
    assert (ample.quantized, ample.layers[0].overflows) == (exact.quantized, 0)
    assert 13 < narrow.layers[0].needed_bits < narrow.layers[0].safe_bits
    assert narrow.layers[0].overflows > 0
    assert (narrow.causes[0].part, narrow.causes[0].blame) == ("accumulator", "range")
    enough = bittrue.simulate(model, x, x[:99] + 1e-3, accumulator=f"s{narrow.layers[0].needed_bits}")
    assert enough.layers[0].overflows == 0


def test_overflows_are_counted_one_by_one():
    net = Net()
    model = net.model(net.MatMul(net.input(3), np.ones((3, 1))))
    x = np.array([[100, 100, 100]] * 300 + [[1, 2, 3]] * 5, np.uint8)
    [layer] = bittrue.simulate(model, x, x[:9], weights="s8.0", accumulator="s8").layers
    assert (layer.overflows, layer.needed_bits, layer.safe_bits) == (600, 9, 10)


@pytest.mark.parametrize(
    ("words", "first"),
    [
        ([0] * 4, 0x9D1C5EC6),
        ([0xFFFFFFFF] * 4, 0xFD36D048),
        ([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3], 0xBA3E4725),
    ],
)
def test_threefry_gives_random123s_known_answers(words, first):
    assert threefry(*words) == first
    ours = random_fractions("portable", tuple(words[:2]), np.array([words[2]]), (40,))[0] * 2**16
    assert ours.tolist() == [threefry(*words[:3], index) >> 16 for index in range(40)]


def test_stochastic_rounding_is_fair_and_follows_the_frame_and_the_seed():
    net = Net()
    model, x = net.model(y := net.Mul(net.input(1000), 0.25, name="y")), np.tile(np.int8([5, -5]), (40, 500))
    first, second = (
        bittrue.quantize(model, x, layers={"y": {"activations": "s8.0"}}, rounding="stochastic", seed=s) for s in (0, 1)
    )
    whole = run_both(first, x)[y]
    np.testing.assert_allclose([whole[:, ::2].mean(), whole[:, 1::2].mean()], [1.25, -1.25], atol=0.01)
    np.testing.assert_array_equal(bittrue.Simulator(first, threads=3).run(x[7:20], frames=7)[y], whole[7:20])
    assert (whole[0] != whole[1]).any()
    assert (run_both(second, x)[y] != whole).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": 4}, "needs an accumulator"),
        ({"accumulator_rounding": "floor"}, "needs an accumulator"),
        ({"accumulator": "binary"}, "cannot hold a sum"),
        ({"accumulator": "s8", "accumulator_rounding": "stochastic"}, "no rounding mode 'stochastic'"),
        ({"weights": "s8:wrap"}, "only spoil a constant"),
        ({"activations": "binary"}, "for weights only"),
        ({"weights": "s8.4", "weight_scales": "channel"}, "weight_scales would have no effect"),
        ({"scheme": "pow2", "bits": 12}, "2 to 8 bits"),
        ({"scheme": "scaled", "accumulator": "float16"}, "counts in powers of two"),
    ],
)
def test_a_setting_takes_effect_or_is_an_error(options, message):
    net = Net()
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.quantize(net.model(net.MatMul(net.input(4), net.random(4, 4))), net.samples(), **options)


def test_schemes_and_a_mixed_plan():
    net = Net()
    y = net.input(16)
    for name in "abc":
        y = net.MatMul(y, net.random(16, 16), name=name)
    model, x = net.model(y), np.random.default_rng(0).integers(0, 256, (300, 16), np.uint8)

    def formats(**options):
        result = bittrue.simulate(model, x, x[:200], scale="1/256", **options)
        assert result.quantized > 8
        return [layer.weights for layer in result.layers], [layer.activations for layer in result.layers[:2]]

    weights, activations = formats(scheme="fixed")
    assert len({*weights, *activations}) == 1
    assert formats(scheme="pow2")[0] == ["pow2.4"] * 3
    assert all(name.startswith("e") for names in formats(scheme="minifloat", bits=6) for name in names)
    assert all("@" in name for name in formats(scheme="scaled")[1])
    layers = {
        "a": {"weights": "float16", "activations": "e4m3b7"},
        "b": {"weights": "ternary", "accumulator": "s30:wrap"},
    }
    assert formats(layers=layers, bits=5)[0] == ["e5m10b15", "ternary", "s5"]
