"""The command that explores the Chebyshev pipeline."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bittrue
from bittrue.cli.common import command, say, say_table
from bittrue.graphs.errors import InputError

if TYPE_CHECKING:
    from bittrue.iteration import ChebyshevResult

_FUNCTION_HELP = "tanh, sigmoid, gelu, silu, softplus, exp, decay or lrn. Without one: the iteration alone."
_HEADER = ("", "input", "result", "bits", "degree", "lanes", "segments", "guard bits", "max error", "rms error")
_COSTS = ("memory bits", "multipliers", "interval", "latency")


def _help(text: str, metavar: str, *names: str) -> typer.models.OptionInfo:
    info: typer.models.OptionInfo = typer.Option(*names, help=text, metavar=metavar, show_default=False)
    return info


def _numbers(text: str | None, option: str) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.replace(",", " ").split() or [text]]
    except ValueError as error:
        raise InputError(f"{option} is {text!r}. Give whole numbers, as in 4 or 4,8,16.") from error


def _show(result: "ChebyshevResult") -> None:
    rows = [
        (
            *("*" * u.chosen, u.input, u.result, None if u.result else u.bits, u.degree, u.lanes, u.segments),
            *(u.guard_bits, f"{u.max_error:.2f}", f"{u.rms_error:.2f}", u.memory_bits and f"{u.memory_bits:,}"),
            *(u.multipliers, u.interval, u.latency_cycles),
        )
        for u in result.units
    ]
    say_table((*_HEADER, *_COSTS), rows, left=3)
    say()
    say("Errors are in steps of the result. A value goes in every `interval` cycles, and takes `latency` cycles.")
    if result.function:
        tables = ", ".join(f"{u.table_bits:,}" for u in result.units if u.chosen)
        say(f"* is the smallest. A plain table would take {tables} bits.")
    else:
        say("* has the fewest steps, of those with a multiplier for each product of a round.")
    if (unit := result.written) and result.directory:
        what = result.function or f"T[{unit.degree}]"
        rate = f"{unit.multipliers} multiplier{'s' * (unit.multipliers != 1)} and an interval of {unit.interval}"
        say(f"Wrote {result.top}, which computes {what} with {rate}.")
        say(f"{Path(result.directory, 'README.md')} describes its ports and its test.")


@command(_show)
def chebyshev(
    function: Annotated[str | None, typer.Argument(metavar="[FUNCTION]", help=_FUNCTION_HELP)] = None,
    degree: Annotated[str | None, _help("Default: 8,16,32, or for a function 1 to 4 and the best.", "K,K")] = None,
    lanes: Annotated[str | None, _help("Default: 1,2,3,8 and the best, or for a function 1.", "M,M")] = None,
    bits: Annotated[str | None, _help("The width of the numbers. Default: 18, or for a function 16.", "N,N")] = None,
    multipliers: Annotated[int | None, _help("The budget. Default: enough for a value a cycle.", "N")] = None,
    input: Annotated[
        str | None, _help("A function's input, such as s16.12. Default: 4 integer bits.", "FORMAT")
    ] = None,
    result: Annotated[str | None, _help("Its result, such as s16.15. Default: as it needs.", "FORMAT")] = None,
    output: Annotated[Path | None, _help("Write the chosen circuit, with its test.", "DIR", "--output", "-o")] = None,
    name: Annotated[str, typer.Option("--name", help="Starts its modules' names.", metavar="NAME")] = "chebyshev",
) -> "ChebyshevResult":
    """Show the error and cost of the Chebyshev pipeline, or of a function on it, and write it as Verilog."""
    return bittrue.chebyshev(
        function,
        degree=_numbers(degree, "--degree"),
        lanes=_numbers(lanes, "--lanes"),
        bits=_numbers(bits, "--bits"),
        multipliers=multipliers,
        input=input,
        result=result,
        directory=output,
        name=name,
    )
