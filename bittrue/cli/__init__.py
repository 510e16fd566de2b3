"""The command line. Each command is one call of the Python API, and a way to show its result."""

import os
import sys
from typing import Annotated

import typer

# Importing a module adds its commands.
from bittrue.cli import approximation, demo, hardware, iteration, jetson, networks, widths  # noqa: F401
from bittrue.cli.common import app, say
from bittrue.graphs.errors import InputError

BAD_INPUT = 2

_HELP_ORDER = [module.__name__ for module in (demo, networks, widths, hardware, iteration, approximation)]
app.registered_commands.sort(key=lambda command: _HELP_ORDER.index(command.callback.__module__))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        say(f"bittrue {metadata.version('bittrue')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the release.")] = False,
) -> None:
    pass


def main() -> None:
    # Idle BLAS threads otherwise spin, and starve the working ones whenever another program takes a core.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    try:
        app(prog_name="bittrue")
    except InputError as error:
        message = str(error)
    except MemoryError:
        message = "Out of memory. Use smaller samples, or a .npy file."
    except OSError as error:
        message = f"{error}. Check the free space and the permissions, also of the temporary folder (TMPDIR)."
    else:
        return
    say(f"Error: {message}", error=True)
    sys.exit(BAD_INPUT)
