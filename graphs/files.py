"""Writing files so that nothing is lost: whole or not at all, and never over someone else's."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from bittrue.graphs.errors import InputError

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    """Where bittrue keeps what it can fetch or build again."""
    return Path(os.environ.get("BITTRUE_CACHE") or platformdirs.user_cache_path("bittrue")).absolute()


def check_replaceable(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Refuse to go on if `path` exists and is not as bittrue wrote it."""
    if path.exists() and not (path.is_file() and is_ours(path)):
        raise InputError(f"{path} exists, and bittrue did not write it as it is now. Move it, or choose another name.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write, which takes the place of `path` only if the block succeeds."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the folder and its free space.") from error
