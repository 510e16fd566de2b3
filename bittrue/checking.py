"""The fast engine against the golden model, on every value of every tensor."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from bittrue.data import Data
from bittrue.graphs.progress import progress
from bittrue.loading import Source
from bittrue.quantization import Options, prepare
from bittrue.sim.engine import Simulator
from bittrue.simulation import batches, check_backend, golden_for


@dataclass(frozen=True)
class Mismatch:
    """`index` is (row, column, channel)."""

    layer: str
    sample: int
    index: tuple[int, ...]
    fast: int
    golden: int


@dataclass(frozen=True)
class Check:
    samples: int
    values: int
    mismatches: int
    first: Mismatch | None
    instruction_set: str
    device: str
    """Where the golden model ran."""


def check(
    model: Source,
    data: Data,
    calib: Data | None = None,
    *,
    limit: int | None = None,
    backend: str = "golden",
    **options: Unpack[Options],
) -> Check:
    """Count the codes on which the two disagree, and name the first in the earliest layer."""
    check_backend(backend, ("golden", "cuda"))
    job = prepare(model, calib, options, data, limit=limit)
    assert job.data
    simulator, golden = Simulator(job.program, job.threads), golden_for(backend, job.program)
    size = sum(tensor.size for tensor in job.program.tensors.values())
    mismatches, first = 0, None
    with progress("Checking", len(job.covered)) as advance, ThreadPoolExecutor(job.threads) as pool:
        for indices in batches(job, job.covered, size):
            samples = job.data.samples(indices)
            fast = simulator.trace(samples, indices)
            shares = np.array_split(np.arange(len(indices)), 1 if backend == "cuda" else min(job.threads, len(indices)))
            parts = [{name: x[share] for name, x in samples.items()} for share in shares]
            traces = list(
                (pool.map if len(shares) > 1 else map)(golden.trace, parts, [indices[share] for share in shares])
            )
            for name, codes in fast.items():
                right = np.concatenate([trace[name] for trace in traces])
                mismatches += int(np.count_nonzero(codes != right))
                if mismatches and not first:
                    place = tuple(np.argwhere(codes != right)[0].tolist())
                    first = Mismatch(name, int(indices[place[0]]), place[1:], int(codes[place]), int(right[place]))
            advance(len(indices))
    count = len(job.covered)
    return Check(count, count * size, mismatches, first, simulator.instruction_set, golden.network.device.name)
