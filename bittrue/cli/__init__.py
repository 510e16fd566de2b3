"""The command line. Each command is one call of the Python API, and a way to show its result."""

import sys

# Importing a module adds its commands.
from bittrue.cli import approximation, demo, hardware, iteration, jetson, networks, widths  # noqa: F401
from bittrue.cli.common import app, say
from bittrue.graphs.errors import InputError

BAD_INPUT = 2


def main() -> None:
    try:
        app(prog_name="bittrue")
    except (InputError, MemoryError) as error:
        message = str(error) if isinstance(error, InputError) else "Out of memory. Use smaller samples, or a .npy file."
        say(f"Error: {message}", error=True)
        sys.exit(BAD_INPUT)
