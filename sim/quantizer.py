"""Programs from one Graph and its calibration samples, for any number of Plans."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bittrue.graphs import evaluate
from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import MAX_FRACTION, Fixed
from bittrue.graphs.graph import Graph
from bittrue.graphs.ops import Array, Conv
from bittrue.graphs.plan import Plan
from bittrue.graphs.program import Program
from bittrue.graphs.samples import count_samples
from bittrue.sim.calibration import Calibration, Spread
from bittrue.sim.choices import Choices
from bittrue.sim.engine import Simulator
from bittrue.sim.equalization import equalize, pairs
from bittrue.sim.frequencies import level_frequencies
from bittrue.sim.lowering import lower
from bittrue.sim.metrics import Noise

_JUDGING_SAMPLES = 128
_AMPLE_BITS = 8  # from here up, equalisation changes too little to be worth a second try


class Quantizer:
    """Where the Plan leaves a choice that only trying can settle, it takes the Program with the least output noise."""

    def __init__(self, graph: Graph, samples: Mapping[str, Array], threads: int | None = None) -> None:
        self.graph, self.samples, self.threads = graph, samples, threads
        self.count = count_samples(samples)

    def program(self, plan: Plan) -> Program:
        best, *others = self.alternatives(plan)
        if others:
            # Judged with exact sums, so that asking for a datapath changes no other choice.
            tried = [(each, self._lower(_with_exact_sums(each))) for each in (best, *others)]
            best, program = max(tried, key=lambda pair: self._fidelity(pair[1]))
            if best == _with_exact_sums(best):
                return program
        return self._lower(best)

    def _lower(self, plan: Plan) -> Program:
        return lower(self.calibration(plan), plan, self.threads)

    def calibration(self, plan: Plan) -> Calibration:
        return self._equalized if plan.equalize else self._plain

    def alternatives(self, plan: Plan) -> list[Plan]:
        choices = Choices(self.graph, plan)
        if plan.equalize and not pairs(self.graph):
            raise InputError(
                "equalize would have no effect: no two float convolutions follow one another. Leave it out."
            )
        chains = pairs(self.graph)
        formats = [
            f for a, b in chains for f in (choices.weights(a)[0], choices.weights(b)[0], choices.output(a, True)[0])
        ]
        # A scale that the Plan pins was chosen for the tensors as they are.
        is_open = plan.equalize is None and not choices.is_literal and not any(format.scale for format in formats)
        shares_scales = plan.weight_scales == "tensor" or plan.scheme == "fixed"
        may_help = is_open and any(format.bits < _AMPLE_BITS or shares_scales for format in formats)
        plans = (
            [replace(plan, equalize=each) for each in ([False, True] if may_help else [bool(plan.equalize)])]
            if chains
            else [plan]
        )
        return (
            [one for each in plans for one in self._single_formats(each, choices)] if plan.scheme == "fixed" else plans
        )

    @cached_property
    def _plain(self) -> Calibration:
        return Calibration(level_frequencies(self.graph, self.samples), self.samples)

    @cached_property
    def _equalized(self) -> Calibration:
        return Calibration(equalize(self._plain), self.samples)

    @cached_property
    def _judging(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Some calibration samples, and the float network's last tensors on them."""
        few = {name: x[:_JUDGING_SAMPLES] for name, x in self.samples.items()}
        return few, evaluate.collect(self.graph, few, self.graph.output_tensors)

    def _fidelity(self, program: Program) -> float:
        (few, meant), noise = self._judging, Noise()
        for name, values in Simulator(program, self.threads).values(few, list(meant)).items():
            noise.add(values * program.tensors[name].scale, meant[name])
        return noise.db

    def _single_formats(self, plan: Plan, choices: Choices) -> list[Plan]:
        """Plain fixed point: one format for weights and tensors or, if their widths differ, one for each."""
        graph, spreads = self.calibration(plan).graph, self.calibration(plan).spreads
        convs = [node for node in graph.nodes if isinstance(node.op, Conv) and not node.weight_format]
        kinds: dict[str, list[Spread]] = {"weights": [], "activations": []}
        for node in convs:
            kinds["weights"].append(Spread())
            kinds["weights"][-1].add(node.scaled_weights / node.input_gain)
        hidden = [node.name for node in graph.nodes if node.name not in graph.output_tensors and not node.grid]
        kinds["activations"] = [spreads[choices.carried_to(name)] for name in hidden]
        widths = {"weights": plan.weight_bits or plan.bits or 8, "activations": plan.act_bits or plan.bits or 8}
        free = {key: bits for key, bits in widths.items() if not getattr(plan, key) and kinds[key]}
        shared = {
            key: [spread for other in free if free[other] == bits for spread in kinds[other]]
            for key, bits in free.items()
        }
        fractions = {key: _best_fraction(shared[key], bits, choices.is_literal) for key, bits in free.items()}
        spent = dict.fromkeys(("bits", "weight_bits", "act_bits"))
        tries = (0,) if choices.is_literal or not free else (0, 1, -1)
        return [
            replace(plan, **spent | {key: Fixed(bits, True, fractions[key] + more) for key, bits in free.items()})  # type: ignore[arg-type]
            for more in tries
        ]


def _with_exact_sums(plan: Plan) -> Plan:
    exact: dict[str, Any] = dict.fromkeys(("accumulator", "products", "group", "accumulator_rounding"))
    return replace(plan, layers={name: replace(layer, **exact) for name, layer in plan.layers.items()}, **exact)


def _best_fraction(spreads: list[Spread], bits: int, literal: bool) -> int:
    """The one with the least sum of relative errors or, if `literal`, the one that covers every value."""
    ample = -int(np.log2(max(spread.covering(Fixed(bits))[1] for spread in spreads)))
    fractions = [f for f in range(ample - 2, ample + 12) if abs(f) < MAX_FRACTION] or [0]

    def error(fraction: int) -> float:
        return sum(s.error(Fixed(bits), 2.0**-fraction) / (s.error(Fixed(bits), 2.0**200) + 1e-300) for s in spreads)

    return ample if literal and abs(ample) < MAX_FRACTION else min(fractions, key=error)
