"""The command that shows the whole job."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bittrue
from bittrue.cli.common import command, say, say_table
from bittrue.cli.hardware import show_cosim, show_verilog

if TYPE_CHECKING:
    from bittrue.demo import Demo


def _show_demo(result: "Demo") -> None:
    first = next(iter(result.accuracy.values()))
    say(f"\nA small CNN on {first.samples:,} Fashion-MNIST test images. In float it scores {first.float:.2f}%.")
    rows = [(bits, f"{run.quantized:.2f}%", f"{run.drop:.2f}") for bits, run in result.accuracy.items()]
    say_table(("bits", "bit-true accuracy", "drop"), rows, left=0)
    say(f"\nThe circuit at {result.built_bits} bits:")
    show_verilog(result.verilog)
    show_cosim(result.cosim)
    say("\nThe commands that do this:")
    for line in result.commands:
        say(f"  {line}")


@command(_show_demo, failed=lambda result: result.cosim.mismatches)
def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="Where its files go.", metavar="DIR")] = Path(
        "bittrue-demo"
    ),
) -> "Demo":
    """Run the whole job on a small network that comes with bittrue."""
    return bittrue.run_demo(output)
