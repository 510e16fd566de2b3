"""Writing a run's outputs to an `.npz` file batch by batch, so that they never have to fit in memory."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from bittrue.graphs.files import PathLike, check_replaceable, replacing
from bittrue.graphs.ops import Array

_MARK = b"outputs written by bittrue"


@contextmanager
def writing_outputs(path: PathLike) -> Iterator[Callable[[Mapping[str, Array]], None]]:
    """Yield a function that takes each batch of float32 outputs. The file appears when the block succeeds."""
    check_replaceable(Path(path), _is_ours)
    spools: dict[str, IO[bytes]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    with replacing(Path(path)) as scratch, ExitStack() as stack:

        def keep(batch: Mapping[str, Array]) -> None:
            for name, values in batch.items():
                if name not in spools:
                    spools[name] = stack.enter_context(tempfile.TemporaryFile(dir=scratch.parent))
                spools[name].write(values.astype("<f4").tobytes())
                shapes[name] = (shapes.get(name, (0,))[0] + len(values), *values.shape[1:])

        archive = stack.enter_context(zipfile.ZipFile(scratch, "w"))
        archive.comment = _MARK
        yield keep
        for name, spool in spools.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": "<f4", "fortran_order": False, "shape": shapes[name]}
                )
                spool.seek(0)
                shutil.copyfileobj(spool, member)


def _is_ours(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _MARK
    except (zipfile.BadZipFile, OSError):
        return False
