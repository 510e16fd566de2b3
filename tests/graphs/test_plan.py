import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bittrue
from bittrue import Plan
from bittrue.graphs.program_file import to_bytes
from tests.networks import Net, networks


@pytest.fixture
def two_layers():
    net = Net()
    hidden = net.Relu(net.MatMul(net.input(6), net.random(6, 6), name="first"))
    return net.model(net.MatMul(hidden, net.random(6, 3), name='se"cond.\n')), net.samples()


@settings(max_examples=40)
@given(networks(), st.integers(2, 16), st.sampled_from(["even", "floor"]))
def test_a_programs_plan_makes_it_again(network, bits, rounding):
    program = bittrue.quantize(network.model, network.samples, bits=bits, rounding=rounding, scale=0.5, mean=0.25)
    assert to_bytes(bittrue.quantize(network.model, network.samples, plan=Plan.parse(program.plan))) == to_bytes(
        program
    )


def test_an_edit_takes_effect_and_is_never_overwritten(two_layers, tmp_path):
    plan = bittrue.save(bittrue.quantize(*two_layers), tmp_path / "p.bt")
    assert bittrue.save(bittrue.quantize(*two_layers, bits=7), tmp_path / "p.bt") == plan
    plan.write_text(edited := plan.read_text().replace('weights = "s7"', 'weights = "S3"  # mine', 1))
    program = bittrue.quantize(*two_layers, plan=plan)
    assert [step.weight_format.bits for step in program.steps] == [3, 7]
    before = (tmp_path / "p.bt").read_bytes()
    with pytest.raises(bittrue.InputError, match=r"p\.toml exists"):
        bittrue.save(program, tmp_path / "p.bt")
    assert (tmp_path / "p.bt").read_bytes() == before
    assert bittrue.save(program, tmp_path / "p.bt", keep=plan) is None
    assert plan.read_text() == edited


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bist = 4", "no setting 'bist'. Did you mean 'bits'"),
        ("bits = 33", "bits: 33 will not do"),
        ("bits = true", "bits: True will not do"),
        ("version = 99", "Upgrade"),
        ("layers = 3", "not a table"),
        ("[layers.first]\nweight = 's4'", "first: There is no setting 'weight'"),
        ("[layers.frist]\nweights = 's4'", "no layer 'frist'. Did you mean 'first'"),
        ("[layers.first]\nweights = 's99'", "has 99 bits"),
        ("[inputs]\ny = 'u8'", "no input 'y'"),
        ("rounding = 'nearest'", "no rounding mode"),
        ("std = 0", "must not be zero"),
        ("mean = [1, 2]", "has 2 values"),
        ("scale = '1/0'", "not a number"),
        ("bits = ", "not TOML"),
        ("weights = 's4'\nweight_bits = 5", "weight_bits would have no effect"),
    ],
)
def test_faults_are_named(two_layers, tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.quantize(*two_layers, plan=tmp_path / "p.toml")


def test_a_width_that_the_plan_leaves_no_room_for_is_an_error(two_layers):
    with pytest.raises(bittrue.InputError, match="bits would have no effect"):
        bittrue.quantize(*two_layers, plan=Plan.parse(bittrue.quantize(*two_layers).plan), bits=4)


def test_a_scheme_may_repeat_the_formats_but_not_contradict_them(two_layers):
    formats = {
        "weights": "e4m3",
        "activations": "e4m3",
        "input": "s8",
        "layers": {'se"cond.\n': {"activations": "s16"}},
    }
    assert str(bittrue.quantize(*two_layers, scheme="minifloat", **formats).steps[0].weight_format) == "e4m3"
    with pytest.raises(bittrue.InputError, match="scheme would have no effect"):
        bittrue.quantize(*two_layers, scheme="scaled", **formats)
