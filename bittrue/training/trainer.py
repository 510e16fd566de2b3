"""The training loop, its checkpoints, and the choice of what to keep."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch.nn import functional

from bittrue.data import Dataset
from bittrue.graphs import evaluate
from bittrue.graphs.errors import InputError
from bittrue.graphs.files import replacing
from bittrue.graphs.graph import Graph
from bittrue.graphs.ops import Array, Conv
from bittrue.graphs.ports import Port, Softmax
from bittrue.graphs.program import Program
from bittrue.graphs.progress import notify, progress
from bittrue.graphs.rounding import Rounding
from bittrue.sim.engine import Simulator
from bittrue.sim.metrics import Accuracy, Fidelity, Noise
from bittrue.sim.scorer import Scorer
from bittrue.training.network import Network

_BATCH, _BATCH_VALUES = 64, 2**25
_TEMPERATURE = 2.0
_PULL = 0.2
_LOOKS = 4  # at the validation samples, in each epoch
_SHIFT = 16  # images move by up to this fraction of their size


@dataclass(frozen=True)
class Settings:
    epochs: int
    learning_rate: float
    weight_rounding: Rounding
    seed: int
    threads: int


@dataclass(frozen=True)
class Standing:
    """On the validation samples, by the fast engine: the score, and how close the outputs are to the float model's."""

    epoch: int
    score: float
    closeness: float


class Trainer:
    """The float `teacher`, if there is one, says what any sample should give. So samples can be varied freely."""

    def __init__(
        self, program: Program, teacher: Graph | None, data: Dataset, validation: Array, settings: Settings
    ) -> None:
        self.program, self.teacher, self.data, self.settings = program, teacher, data, settings
        self.validation, self.training = validation, np.setdiff1d(np.arange(len(data)), validation)
        self.batch = max(2, min(_BATCH, _BATCH_VALUES // sum(x.size for x in program.tensors.values())))
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.network = Network(program, _shadows(program, teacher), settings.weight_rounding).to(self.device)
        self.network.calibrate(program.encode(data.samples(validation[: self.batch])))
        self.optimizer = torch.optim.Adam(self.network.parameters())
        self._meant: dict[int, dict[str, Array]] = {}
        self.scorer, self.first = self._validate(program, 0)

    def train(self, checkpoint: Path) -> tuple[Program, Standing]:
        """The best Program so far: the closest to the teacher among those that score no worse than the first."""
        best, program, done = self.first, self.program, 0
        if resumed := self._resume(checkpoint):
            best, program, done = resumed
            notify(f"Resuming after epoch {done}.")
        for epoch in range(done + 1, self.settings.epochs + 1):
            for learnt in self._epoch(epoch):
                standing = self._validate(learnt, epoch)[1]
                if standing.score >= self.first.score and standing.closeness > best.closeness:
                    best, program = standing, learnt
            notify(
                f"Epoch {epoch} of {self.settings.epochs}: {standing.score:.2f} on the validation samples, from "
                f"{self.first.score:.2f}."
            )
            self._store(checkpoint, program, best, epoch)
        return program, best

    def _epoch(self, epoch: int) -> Iterator[Program]:
        """One pass over the samples, and the Program at a few points of it."""
        rng = np.random.default_rng([self.settings.seed, epoch])
        torch.manual_seed(int(rng.integers(2**31)))
        parts = np.array_split(rng.permutation(self.training), math.ceil(len(self.training) / self.batch))
        self.network.train()
        with progress(f"Training, epoch {epoch}", len(self.training)) as advance:
            for number, part in enumerate(parts):
                share = (epoch - 1 + (number + 1) / len(parts)) / self.settings.epochs
                rate = self.settings.learning_rate * min(share / 0.05, 1) * (1 + math.cos(math.pi * share)) / 2
                self.optimizer.param_groups[0]["lr"] = rate
                self.optimizer.zero_grad()
                loss = self._loss(np.sort(part), rng)
                if torch.isfinite(loss):
                    loss.backward()  # type: ignore[no-untyped-call]
                    self.optimizer.step()
                for layer in self.network.layers:
                    layer.settle(min(rate * _PULL, 1))
                advance(len(part))
                if (len(parts) - 1 - number) % math.ceil(len(parts) / _LOOKS) == 0:
                    yield self.network.learnt()

    def _loss(self, indices: Array, rng: np.random.Generator) -> torch.Tensor:
        samples, truth, metric = self.data.samples(indices), self.data.truth(indices), self.scorer.metric
        if self.teacher and len(samples) == 1:
            samples = {port.name: _shifted(samples[port.name], port, rng) for port in self.teacher.inputs}
        outputs, port = self.network.outputs(self.program.encode(samples)), self.program.outputs[0]
        scores, loss = outputs[port.tensor].flatten(1), torch.zeros((), device=self.device)
        is_classifier = isinstance(metric, Accuracy) and scores.shape[1] > 1
        if self.teacher:
            for name, meant in evaluate.collect(self.teacher, samples, outputs).items():
                wanted = self._tensor(meant)
                if is_classifier and name == port.tensor:
                    soft = functional.softmax(wanted.flatten(1) / _TEMPERATURE, dim=1)
                    loss = loss + functional.cross_entropy(scores / _TEMPERATURE, soft) * _TEMPERATURE**2
                else:
                    loss = loss + functional.mse_loss(outputs[name], wanted) / (wanted.square().mean() + 1e-20)
        elif truth is not None and isinstance(metric, Accuracy):
            both = scores if is_classifier else torch.cat([torch.full_like(scores, metric.threshold), scores], dim=1)
            labels = torch.from_numpy(metric.indices(truth)).to(self.device)
            loss = functional.cross_entropy(both, labels)
        elif truth is not None and isinstance(metric, Fidelity):
            targets = self.scorer.as_output(truth)
            targets = targets * metric.unscale[0] + metric.unscale[1] if metric.unscale else targets
            loss = functional.mse_loss(scores, self._tensor(port.store(targets)).flatten(1))
        return loss

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(np.array(array, np.float32)).to(self.device)

    def _validate(self, program: Program, epoch: int) -> tuple[Scorer, Standing]:
        scorer, noise, simulator = (
            Scorer(program, self.data.contents.classes),
            Noise(),
            Simulator(program, self.settings.threads),
        )
        names = [port.tensor for port in program.outputs]
        for start in range(0, len(self.validation), 4 * self.batch):
            part = self.validation[start : start + 4 * self.batch]
            samples = self.data.samples(part)
            values = simulator.values(samples, names, part)
            if self.teacher and start not in self._meant:
                self._meant[start] = evaluate.collect(self.teacher, samples, names)
            meant = self._meant.get(start, {})
            scorer.add(
                self.data.truth(part),
                program.decode(values),
                {p.name: p.finish(meant[p.tensor]) for p in program.outputs if meant},
            )
            for name in meant:
                noise.add(*(self._judged(x, scorer) for x in (values[name] * program.tensors[name].scale, meant[name])))
        if (score := scorer.score().quantized) is None:
            raise InputError(
                "Without the float model, fine-tuning needs labels or targets. Add them, or give the ONNX file."
            )
        return scorer, Standing(epoch, score, noise.db if self.teacher else score)

    @staticmethod
    def _judged(values: Array, scorer: Scorer) -> Array:
        """Class scores matter only through their softened probabilities."""
        flat = values.reshape(len(values), -1)
        return Softmax((0,))(flat / _TEMPERATURE) if isinstance(scorer.metric, Accuracy) and flat.shape[1] > 1 else flat

    def _store(self, checkpoint: Path, program: Program, best: Standing, epoch: int) -> None:
        tensors = {f"network.{name}": value.contiguous() for name, value in self.network.state_dict().items()}
        for number, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{number}.{name}": value.contiguous() for name, value in state.items()}
        try:
            program.save(checkpoint / f"{best.epoch}.bt")
            with replacing(checkpoint / "state") as scratch:
                scratch.write_bytes(safetensors.torch.save(tensors, {"progress": json.dumps([epoch, vars(best)])}))
        except InputError as error:
            notify(f"{error} Training goes on, but could not be resumed.")

    def _resume(self, checkpoint: Path) -> tuple[Standing, Program, int] | None:
        with suppress(OSError, InputError, safetensors.SafetensorError):
            with safetensors.safe_open(checkpoint / "state", "pt") as file:
                epoch, best = json.loads(file.metadata()["progress"])
            program, tensors = (
                Program.load(checkpoint / f"{best['epoch']}.bt"),
                safetensors.torch.load_file(checkpoint / "state"),
            )
            self.network.load_state_dict(
                {k.removeprefix("network."): v for k, v in tensors.items() if k.startswith("network.")}
            )
            state = self.optimizer.state_dict()
            for key in (key for key in tensors if key.startswith("optimizer.")):
                _, number, name = key.split(".")
                state["state"].setdefault(int(number), {})[name] = tensors[key]
            self.optimizer.load_state_dict(state)
            return Standing(**best), program, epoch
        return None


def _shadows(program: Program, teacher: Graph | None) -> Mapping[str, Array]:
    """Each weight starts on its own value, leaning toward the float one, so that the first steps change a few."""
    shadows = {}
    for step in program.steps:
        node = teacher.named.get(step.name) if teacher else None
        if node and isinstance(node.op, Conv) and isinstance(step.op, Conv) and not node.weight_format:
            assert step.weight_scales is not None
            meant = node.op.weights * (node.gain.ravel() / step.weight_scales).reshape(-1, 1, 1, 1)
            shadows[step.name] = step.op.weights + 0.45 * np.tanh(meant - step.op.weights)
    return shadows


def _shifted(samples: Array, port: Port, rng: np.random.Generator) -> Array:
    """Each image moved a little, with its edge repeated. Anything that is not an image stays as it is."""
    if len(port.shape) != 3:
        return samples
    stored = port.store(samples)
    rows, columns = (
        (np.arange(size) + rng.integers(-(size // _SHIFT), size // _SHIFT + 1, (len(stored), 1))).clip(0, size - 1)
        for size in stored.shape[1:3]
    )
    return port.restore(stored[np.arange(len(stored))[:, None, None], rows[:, :, None], columns[:, None, :]])
