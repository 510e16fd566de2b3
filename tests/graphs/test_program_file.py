import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import bittrue
from bittrue.graphs import program_file
from tests.programs import ALL_KINDS, programs, random_program, random_samples


@settings(max_examples=40)
@given(programs(ALL_KINDS))
def test_round_trip(tmp_path_factory, program):
    program.save(path := tmp_path_factory.getbasetemp() / "round.bt")
    loaded, samples = bittrue.Program.load(path), random_samples(program, 2)
    assert program_file.to_bytes(loaded) == path.read_bytes()
    np.testing.assert_equal(bittrue.Golden(loaded).trace(samples), bittrue.Golden(program).trace(samples))


@given(st.floats(0, 1), st.sampled_from([None, 1, 2, 16, 128]))
def test_any_damage_is_noticed_or_harmless(tmp_path_factory, place, flip):
    whole = program_file.to_bytes(random_program(5))
    content, place = bytearray(whole), int(place * (len(whole) - 1))
    content[place : None if flip is None else place + 1] = b"" if flip is None else [content[place] ^ flip]
    (path := tmp_path_factory.getbasetemp() / "damaged.bt").write_bytes(content)
    try:
        assert program_file.to_bytes(bittrue.load(path)) == whole
    except bittrue.InputError as error:
        assert "damaged.bt" in str(error)


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "p.bt", {"bittrue": json.dumps({"version": program_file.VERSION + 1})})
    with pytest.raises(bittrue.InputError, match="Upgrade"):
        bittrue.load(tmp_path / "p.bt")


def test_only_a_program_is_replaced(tmp_path):
    (path := tmp_path / "notes.bt").write_text("mine")
    with pytest.raises(bittrue.InputError, match="did not write"):
        random_program(0).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_files_of_format_version_1_open_whole():
    """These were written by the first release, and must never be written again."""
    stem = Path(__file__).parents[1] / "fixtures/version1"
    program, recorded = bittrue.load(stem.with_suffix(".bt")), np.load(stem.with_suffix(".npz"))
    plan = bittrue.Plan.load(stem.with_suffix(".toml"))
    assert plan == bittrue.Plan.parse(program.plan)
    for each in (program, bittrue.quantize(stem.with_suffix(".onnx"), recorded["x"], plan=plan)):
        np.testing.assert_array_equal(bittrue.Simulator(each).trace(recorded["x"][:4])["dense"], recorded["dense"])


def test_a_program_of_format_version_2_opens_whole():
    stem = Path(__file__).parents[1] / "fixtures/version2"
    program, recorded = bittrue.load(stem.with_suffix(".bt")), dict(np.load(stem.with_suffix(".npz")))
    np.testing.assert_equal(bittrue.Simulator(program).trace(recorded["x"]), recorded)
