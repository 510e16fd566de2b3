"""Finding the HDL simulators, or installing conda-forge's into the user's cache."""

import asyncio
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from bittrue.graphs.errors import InputError
from bittrue.graphs.files import cache_folder
from bittrue.graphs.progress import notify, progress


@dataclass(frozen=True)
class _Recipe:
    version_command: tuple[str, str]
    companions: tuple[str, ...]
    oldest: str
    """The first version that cocotb can drive."""
    packages: tuple[str, ...]


_RECIPES = {
    "icarus": _Recipe(("iverilog", "-V"), ("vvp",), "11.0", ("iverilog >=12,<14",)),
    # Not the Perl wrapper, which fails in a folder whose name has a space.
    "verilator": _Recipe(("verilator_bin", "--version"), ("make",), "5.036", ("verilator >=5.036,<6", "make")),
}
SIMULATORS = tuple(_RECIPES)


@dataclass(frozen=True)
class Tool:
    """A simulator that works. `folder` holds its programs."""

    name: str
    version: str
    folder: str

    def environment(self) -> dict[str, str]:
        return _environment(self.folder)


def find_tool(name: str) -> Tool | None:
    """A suitable simulator on PATH, or else the one that `provide_tool` installed."""
    if name not in _RECIPES:
        raise InputError(f"There is no simulator {name!r}. Choose {' or '.join(SIMULATORS)}.")
    on_path = shutil.which(_RECIPES[name].version_command[0])
    folders = [Path(on_path).absolute().parent] if on_path else []
    if _receipt(name).exists():
        folders.append(_prefix(name) / "bin")
    return next(filter(None, (_probe(name, folder) for folder in folders)), None)


def provide_tool(name: str) -> Tool:
    """Find a simulator, installing it if need be."""
    if tool := find_tool(name):
        return tool
    prefix = _prefix(name)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")):
            if tool := find_tool(name):  # another process has just installed it
                return tool
            if _receipt(name).exists():
                raise OSError("it is there, but does not start; if nothing else helps, delete that folder")
            shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted attempt left
            asyncio.run(_install(name, prefix))
            if not (tool := _probe(name, prefix / "bin")):
                raise OSError("the installed program does not start")
            _receipt(name).touch()
            return tool
    except Exception as error:  # rattler's exceptions share no base class
        raise InputError(
            f"Cannot install {name} from conda-forge into {prefix}: {error}. Check the network and the free space, "
            f"or put version {_RECIPES[name].oldest} or later on PATH."
        ) from error


def _prefix(name: str) -> Path:
    return cache_folder() / "tools" / name


def _receipt(name: str) -> Path:
    return _prefix(name) / "installed"


def _environment(folder: str | Path) -> dict[str, str]:
    return {**os.environ, "PATH": os.pathsep.join([str(folder), *os.get_exec_path()])}


def _probe(name: str, folder: Path) -> Tool | None:
    recipe, environment = _RECIPES[name], _environment(folder)
    program, flag = recipe.version_command
    if not all(shutil.which(other, path=environment["PATH"]) for other in (str(folder / program), *recipe.companions)):
        return None
    try:
        banner = subprocess.run([folder / program, flag], env=environment, capture_output=True, text=True).stdout
    except OSError:
        return None
    version = re.search(r"\d+\.\d+", banner)
    return Tool(name, version[0], str(folder)) if version and float(version[0]) >= float(recipe.oldest) else None


async def _install(name: str, prefix: Path) -> None:
    import rattler

    downloads = prefix.with_suffix(".downloads")
    with progress(f"Installing {name}"):
        records = await rattler.solve(
            ["conda-forge"],
            _RECIPES[name].packages,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        megabytes = sum(record.size or 0 for record in records) / 1e6
        notify(f"Fetching {name} from conda-forge ({len(records)} packages, {megabytes:.0f} MB) into {prefix}")
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
    shutil.rmtree(downloads)
    for specs in prefix.glob("lib/gcc/*/*/specs"):  # GCC splits the paths in this file at spaces
        path = os.fsencode(prefix)
        specs.write_bytes(specs.read_bytes().replace(path, re.sub(rb"([\s%\\])", rb"\\\1", path)))
