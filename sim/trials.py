"""Trying many Plans on one network: here or on a Dask cluster, with each result kept so that none is computed twice."""

import hashlib
import json
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from threadpoolctl import threadpool_limits

import bittrue.graphs
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import cache_folder, replacing
from bittrue.graphs.graph import Graph
from bittrue.graphs.ops import Array
from bittrue.graphs.plan import Plan
from bittrue.graphs.program import Program
from bittrue.graphs.progress import notify, progress
from bittrue.sim.engine import Simulator
from bittrue.sim.layers import mean_weight_bits
from bittrue.sim.quantizer import Quantizer
from bittrue.sim.scorer import Scorer

Result = dict[str, Any]
Task = Callable[["Bench", Plan], Result]
"""A function at the top level of a module, so that a worker can import it. Its result must be fit for JSON."""

_CONNECT_SECONDS = 10


class Executor(Protocol):
    def run(self, samples: Mapping[str, Array], frames: Array) -> dict[str, Array]: ...


@dataclass(frozen=True, eq=False)
class Bench:
    """All that a trial needs, so that a worker needs no file. `meant` has the float outputs on `samples`."""

    graph: Graph
    calibration: Mapping[str, Array]
    samples: Mapping[str, Array]
    frames: Array
    truth: Array | None
    meant: Mapping[str, Array]
    executor: Callable[[Program], Executor] | None
    """What runs a Program, if not the fast engine."""
    key: str
    """Stands for all of the above."""
    threads: int | None = None

    @cached_property
    def quantizer(self) -> Quantizer:
        return Quantizer(self.graph, self.calibration, self.threads)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "quantizer"} | {"threads": None}


def digest(*parts: bytes | str | Array | None) -> str:
    """A key for a result of these parts, under this very source code."""
    total = hashlib.sha256(_source_digest())
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(f"{part.dtype}{part.shape}".encode())
            total.update(hashlib.sha256(np.ascontiguousarray(part).data).digest())
        else:
            total.update(hashlib.sha256(part if isinstance(part, bytes) else str(part).encode()).digest())
    return total.hexdigest()


@cache
def _source_digest() -> bytes:
    folders = (Path(bittrue.graphs.__file__).parent, Path(__file__).parent)
    return hashlib.sha256(
        b"".join(file.read_bytes() for folder in folders for file in sorted(folder.rglob("*.py")))
    ).digest()


def score(bench: Bench, plan: Plan) -> Result:
    """The Task that quantises by a Plan and scores the Program."""
    program = bench.quantizer.program(plan)
    scorer = Scorer(program)
    executor = bench.executor(program) if bench.executor else Simulator(program, bench.threads)
    scorer.add(bench.truth, executor.run(bench.samples, bench.frames), bench.meant)
    return asdict(scorer.score()) | {"mean_weight_bits": mean_weight_bits(program)}


class Trials(ExitStack):
    """Use as a context manager. With a `scheduler`'s address, its workers do the work."""

    def __init__(self, bench: Bench, scheduler: str | None = None) -> None:
        super().__init__()
        self.bench, self.scheduler = bench, scheduler

    def run(self, task: Task, plans: Sequence[Plan], description: str) -> list[Result]:
        paths = [
            cache_folder() / "trials" / f"{digest(self.bench.key, task.__name__, plan.to_toml())}.json"
            for plan in plans
        ]
        results = [_stored(path) for path in paths]
        missing = [number for number, result in enumerate(results) if result is None]
        with progress(description, len(plans)) as advance:
            advance(len(plans) - len(missing))
            for number, result in (self._on_cluster if self.scheduler else self._here)(task, plans, missing):
                results[number] = json.loads(text := json.dumps(result))  # as it will be when it is read again
                try:
                    with replacing(paths[number]) as scratch:
                        scratch.write_text(text)
                except InputError as error:
                    notify(f"{error} This run goes on, but could not be resumed.")
                advance(1)
        return [result or {} for result in results]

    def _here(self, task: Task, plans: Sequence[Plan], wanted: Sequence[int]) -> Iterator[tuple[int, Result]]:
        return ((number, _attempt(task, self.bench, plans[number])) for number in wanted)

    def _on_cluster(self, task: Task, plans: Sequence[Plan], wanted: Sequence[int]) -> Iterator[tuple[int, Result]]:
        if not wanted:
            return
        import distributed

        client, bench = self._connection
        futures = {
            client.submit(_attempt_there, task, bench, plans[n], _source_digest(), pure=False): n for n in wanted
        }
        try:
            for future in distributed.as_completed(futures, loop=client.loop):
                yield futures[future], future.result()
        except (distributed.KilledWorker, CancelledError, OSError, ImportError) as error:
            raise InputError(
                f"The cluster at {self.scheduler} failed: {error!r}. Check that its workers have bittrue and enough "
                "memory, and run this again: finished points are kept."
            ) from error

    @cached_property
    def _connection(self) -> tuple[Any, Any]:
        try:
            import distributed

            client = self.enter_context(
                distributed.Client(self.scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
            )
        except ImportError as error:
            raise InputError("--scheduler needs Dask. Install bittrue with its `cluster` extra.") from error
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {self.scheduler} ({error}). Start one, or correct the address."
            ) from error
        if not client.nthreads():
            notify(f"Waiting for the scheduler at {self.scheduler} to have a worker.")
        # As a task and not as scattered data, so that the scheduler can send it again if its worker dies.
        with warnings.catch_warnings(action="ignore"):
            return client, client.submit(partial(pickle.loads, pickle.dumps(self.bench)), key=f"bench-{self.bench.key}")


def _attempt(task: Task, bench: Bench, plan: Plan) -> Result:
    with threadpool_limits(bench.threads):
        return task(bench, plan)


def _attempt_there(task: Task, bench: Bench, plan: Plan, source: bytes) -> Result:
    if source != _source_digest():
        raise InputError(
            "A worker has another version of bittrue, and could give other results. Install the same on all."
        )
    return task(bench, plan)


def _stored(path: Path) -> Result | None:
    with suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return None
