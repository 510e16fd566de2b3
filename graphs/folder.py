"""Writes a set of generated files into a folder that may also hold the user's own."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock

from bittrue.graphs.errors import InputError
from bittrue.graphs.files import cache_folder, check_replaceable, replacing

MANIFEST = ".bittrue-files.json"
"""For each file that bittrue wrote, the digests that it may have."""


def check_folder(folder: Path, names: Iterable[str]) -> None:
    """Refuse now, ahead of long work, the files that `write_folder` would refuse to replace."""
    known = _read_manifest(folder)
    for name in names:
        check_replaceable(folder / name, partial(_is_one_of, known.get(name, [])))


def write_folder(folder: Path, files: Mapping[str, bytes], keep: Collection[str] = ()) -> None:
    """Replace or delete only files that are as an earlier call left them. Nothing changes until all are written.

    Files named in `keep` stay as they are, if they exist.
    """
    with ExitStack() as held:
        with suppress(OSError):  # a cache that cannot be written is no reason to stop
            # Two runs at once would leave some files of each.
            held.enter_context(FileLock(cache_folder() / "locks" / _digest(bytes(folder.resolve()))))
        try:
            _write(folder, files, {name for name in keep if (folder / name).is_file()})
        except OSError as error:
            raise InputError(f"Cannot write {error.filename}: {error.strerror}. Check the folder.") from error


def _write(folder: Path, files: Mapping[str, bytes], kept: set[str]) -> None:
    known, files = _read_manifest(folder), {name: content for name, content in files.items() if name not in kept}
    new = {name: known.get(name, []) for name in kept} | {name: [_digest(content)] for name, content in files.items()}
    either = {name: known.get(name, []) + new.get(name, []) for name in known | new}
    for name in files:
        check_replaceable(folder / name, partial(_is_one_of, either[name]))
    stale = [folder / name for name in known if name not in new and _is_one_of(known[name], folder / name)]
    with ExitStack() as renames:
        for name, content in files.items():
            renames.enter_context(replacing(folder / name)).write_bytes(content)
        _write_manifest(folder, either)  # so that a run that is killed among the renames can be repeated
    for path in stale:
        path.unlink()
    _write_manifest(folder, new)


def _is_one_of(digests: list[str], path: Path) -> bool:
    return path.is_file() and _digest(path.read_bytes()) in digests


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_manifest(folder: Path) -> dict[str, list[str]]:
    path = folder / MANIFEST
    if not path.exists():
        return {}
    try:
        listed = {Path(name): list(digests) for name, digests in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, so bittrue cannot tell its files from yours. Use a new folder."
        ) from error
    return {name.as_posix(): digests for name, digests in listed.items() if not name.anchor and ".." not in name.parts}


def _write_manifest(folder: Path, digests: Mapping[str, list[str]]) -> None:
    with replacing(folder / MANIFEST) as scratch:
        scratch.write_text(json.dumps(digests, indent=1, sort_keys=True) + "\n")
