"""What every log is read as."""

from dataclasses import dataclass, field

from bittrue.graphs.ops import Array

STAMP_DIGITS = 12
"""Of a Program's hash, in the names of its export for TensorRT."""


@dataclass(frozen=True)
class Run:
    """Each figure is None where the log has none. `latency_ms` and `power_w` are means.

    `throughput` is the log's own figure a second, and `fps` counts frames, of which one call takes `batch`.
    `program` is the start of the hash of the Program that ran, if the log shows it. `layers_ms` is for one call.
    """

    kind: str
    device: str | None = None
    batch: int | None = None
    latency_ms: float | None = None
    p90_ms: float | None = None
    throughput: float | None = None
    fps: float | None = None
    power_w: float | None = None
    rails_w: dict[str, float] = field(default_factory=dict)
    layers_ms: dict[str, float] = field(default_factory=dict)
    program: str | None = None
    details: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Answers:
    """A run's outputs, a row for each sample: the codes by tensor if `exact`, or else TensorRT's real values."""

    outputs: dict[str, Array]
    inputs: dict[str, Array] | None
    exact: bool


@dataclass
class Log:
    """The complete runs of one file, and their `answers` by number. `cut` says that a further one was incomplete."""

    runs: list[Run] = field(default_factory=list)
    answers: dict[int, Answers] = field(default_factory=dict)
    cut: bool = False
    notes: list[str] = field(default_factory=list)
