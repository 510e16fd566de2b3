"""What all commands share: options, each defined once, and printing."""

import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import bittrue

CHECK_FAILED = 1

app = typer.Typer(
    help="Simulate a network bit for bit at reduced precision, write it as Verilog, and prove the two equal.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def option(kind: Any, help: str, metavar: str | None = None, *names: str) -> Any:
    return Annotated[kind, typer.Option(*names, help=help, metavar=metavar, show_default=False)]


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file, or a .bt Program.", show_default=False)]
_DATA_HELP = "Samples: .npz, .npy, .csv, an MNIST idx file, or a folder of images for each class."
Data = Annotated[Path, typer.Option(help=_DATA_HELP, metavar="D", show_default=False)]
OptionalData = Annotated[Path | None, typer.Option(help=_DATA_HELP, metavar="D", show_default=False)]
Limit = Annotated[int | None, typer.Option(help="Use only the first N samples.", metavar="N", show_default=False)]
Labels = Annotated[Path | None, typer.Option(help="Labels or targets, if apart from the data.", metavar="F")]
Report = Annotated[Path | None, typer.Option(help="Write a page that shows where accuracy is lost.", metavar="F.html")]
ProgramOutput = Annotated[
    Path, typer.Option("--output", "-o", help="The Program. Its Plan goes beside it.", metavar="P.bt")
]

QUANTIZING = {
    "calib": option(Path | None, "Samples to calibrate on, of the same kinds as --data.", "D"),
    "bits": option(int | None, "Width of all weights, and of the tensors that they multiply. Default 8.", "1..32"),
    "weight_bits": option(int | None, "Width of the weights alone.", "1..32"),
    "act_bits": option(int | None, "Width of those tensors alone.", "1..32"),
    "scheme": option(str | None, "dynamic (default), fixed, minifloat, pow2 or scaled.", "NAME"),
    "weights": option(str | None, "Format of the weights, such as s4, s8.7, e4m3, pow2.4 or binary.", "FORMAT"),
    "weight_scales": option(str | None, "channel (default) or tensor.", "KIND"),
    "activations": option(str | None, "Format of the tensors that they multiply, such as u8.", "FORMAT"),
    "input": option(str | None, "Such as u12.0 for a 12-bit converter. Default: an integer type is kept.", "FORMAT"),
    "rounding": option(
        str | None, "even (default), away, up, inward, floor, ceil, zero, outward or stochastic.", "MODE"
    ),
    "accumulator": option(str | None, "Such as s16, s16:wrap or float16. Default: exact.", "FORMAT"),
    "products": option(str | None, "Round each product to this before it is summed.", "FORMAT"),
    "group": option(int | None, "Products summed exactly before each step of the accumulator. Default 1.", "N"),
    "accumulator_rounding": option(str | None, "For those two. Default: as --rounding.", "MODE"),
    "method": option(str | None, "compensated (default), or ristretto: per tensor, from the maximum, nearest.", "NAME"),
    "equalize": option(
        bool | None, "Rescale channels between layers. Default: where it helps.", None, "--equalize/--no-equalize"
    ),
    "functions": option(str | None, "table or series, for tanh and the like. Default: the smaller.", "KIND"),
    "plan": option(Path | None, "A Plan file, with formats layer by layer.", "F"),
    "calib_samples": option(int | None, "How many samples calibrate. Default: up to 512.", "N"),
    "scale": option(str | None, "Preprocessing is (x * scale - mean) / std. For example 1/255.", "S"),
    "mean": option(str | None, "One number, or one for each channel.", "A,B,C"),
    "std": option(str | None, "One number, or one for each channel.", "A,B,C"),
    "bgr": option(bool | None, "Reverse the three channels first.", None, "--bgr"),
    "resize": option(str | None, "Resize images: the shorter side, or HxW.", "SIZE"),
    "crop": option(str | None, "Then take their centre: one side, or HxW.", "SIZE"),
    "seed": option(int | None, "Chooses the calibration samples. Default 0.", "N"),
    "threads": option(int | None, "Default: all cores. Results do not depend on it.", "N"),
}


def command(
    show: Callable[[Any], None], failed: Callable[[Any], object] = lambda result: False, resumes: bool = False
) -> Callable[..., Any]:
    """Add a function as a command. It returns a dataclass, which is printed by `show`, or as JSON.

    A function with `**options` gets `calib` and all the quantising options there. The exit status is 1 if `failed`.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        declared = inspect.signature(function).parameters.values()
        own = [parameter for parameter in declared if parameter.kind is not parameter.VAR_KEYWORD]
        shared = QUANTIZING if len(own) < len(declared) else {}
        shared = {name: kind for name, kind in shared.items() if name not in {parameter.name for parameter in own}}
        shared = shared | {"as_json": option(bool | None, "Print the result as one JSON object.", None, "--json")}
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in shared.items()
        ]

        @functools.wraps(function)
        def run(as_json: bool | None, **arguments: Any) -> None:
            try:
                with bittrue.show_progress():
                    result = function(**arguments)
            except KeyboardInterrupt:
                say("Interrupted." + " Run the same command again to resume." * resumes, error=True)
                raise
            if as_json:
                print(json.dumps(dataclasses.asdict(result), default=str))
            else:
                show(result)
            if failed(result):
                raise typer.Exit(CHECK_FAILED)

        signature = inspect.Signature([*own, *added])
        vars(run)["__signature__"] = signature
        run.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        return app.command(short_help=function.__doc__)(run)

    return register


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(text: str = "", *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    lines = "\n".join(map(printable, text.split("\n")))
    print(lines.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream)


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"Note: {note}")


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Columns after the first `left` are aligned to the right. Those with nothing in them are left out."""
    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    columns = [(number, column) for number, column in enumerate(zip(header, *cells, strict=True)) if any(column[1:])]
    padded = [
        [(cell.ljust if n < left else cell.rjust)(max(map(len, column))) for cell in column] for n, column in columns
    ]
    for row in zip(*padded, strict=True):
        say("  ".join(row).rstrip())
