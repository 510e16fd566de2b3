"""The manual is true: its examples run, and its tables are the code's. Run this file to rewrite those."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
import typer

import bittrue
from bittrue.cli.common import QUANTIZING, app
from bittrue.graphs.importer import operator_table
from bittrue.quantization import Options
from tests import onnx_cases

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def demo_folder(tmp_path, monkeypatch):
    for name in ("fashion.onnx", "train.npz", "test.npz"):
        shutil.copy(resources.files("bittrue.demo") / name, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["arithmetic.md", "python.md"])
def test_python_examples(name, demo_folder):
    results = doctest.testfile(str(ROOT / "docs" / name), module_relative=False)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("name", ["README.md", "docs/tutorial.md", "docs/quantising.md", "docs/export.md"])
def test_command_examples(name, demo_folder):
    lines = [line for block in blocks(ROOT / name, "sh") for line in block.splitlines() if line.startswith("bittrue ")]
    assert lines
    for line in lines:
        done = subprocess.run([sys.executable, "-m", *shlex.split(line, comments=True)], capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_shown_is_well_formed(page):
    """Also those that are too slow to run here, or need a board."""
    for line in re.findall(r"^bittrue (.*)", "".join(blocks(page, "sh")), re.MULTILINE):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert command.make_context(command.name, words).params


def test_the_example_plan(demo_folder):
    [text] = blocks(ROOT / "docs/plans.md", "toml")
    program = bittrue.quantize("fashion.onnx", "train.npz", plan=bittrue.Plan.parse(text), calib_samples=16)
    assert str(program.steps[2].accumulator) == "s16:wrap"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"(?<!\w\[\w)\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):  # not T[k](t)
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_command_and_shared_option_is_listed():
    text = (ROOT / "docs/commands.md").read_text()
    assert all(f"| `{command.callback.__name__}" in text for command in app.registered_commands)
    for group in app.registered_groups:
        assert all(
            f"| `{group.name} {each.callback.__name__}" in text for each in group.typer_instance.registered_commands
        )
    assert all(re.search(rf"`--{name.replace('_', '-')}[` ]", text) for name in QUANTIZING)
    assert QUANTIZING.keys() - {"calib"} == Options.__annotations__.keys() - {"layers"}


def test_every_call_is_listed():
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in bittrue.__all__ if not re.search(rf"`{name}[`(]", text)] == []


def with_tables(text):
    counts = onnx_cases.counts()
    cases = (
        f"Of the {counts.total()} single-node cases for these operators, {counts['passed']} pass and "
        f"{counts['refused']} "
        "are refused with the name of the node or input. None gives a wrong result."
    )
    for name, content in (("operators", operator_table()), ("cases", cases)):
        start, end = text.index(f"<!-- {name} -->\n") + len(name) + 10, text.index(f"<!-- /{name} -->")
        text = f"{text[:start]}{content}\n{text[end:]}"
    return text


def test_the_operator_page_is_current():
    assert (text := (ROOT / "docs/operators.md").read_text()) == with_tables(text)


if __name__ == "__main__":
    (ROOT / "docs/operators.md").write_text(with_tables((ROOT / "docs/operators.md").read_text()))
