"""The width of each tensor and of each layer's weights: the Plan's word where it has one, or else the default."""

from dataclasses import dataclass
from functools import cached_property

from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import Fixed, Rounding
from bittrue.graphs.graph import Function, Graph, Node
from bittrue.graphs.ops import Conv, Product, Sum
from bittrue.graphs.plan import LayerPlan, Plan, check_known

_DEFAULT_BITS = 8
_FAITHFUL_BITS = 16  # for what a quantised model leaves in float: its author meant it to be precise
FLOAT32_BITS = 24


@dataclass(frozen=True)
class Choices:
    graph: Graph
    plan: Plan

    def __post_init__(self) -> None:
        for name in self.plan.inputs:
            check_known(name, [port.name for port in self.graph.inputs], "input")
        for name, layer in self.plan.layers.items():
            check_known(name, self.graph.named, "layer")
            node = self.graph.named[name]
            if layer.weights and not isinstance(node.op, Conv):
                raise InputError(f"The Plan gives weights for {name!r}, which has none. Remove that line.")
            if (layer.weights and node.weight_format) or ((layer.activations or layer.rounding) and node.grid):
                raise InputError(f"The Plan changes {name!r}, which the model itself quantises. Remove that entry.")
        self._check_all_take_effect()

    @property
    def _default_bits(self) -> int:
        return self.plan.bits or (_FAITHFUL_BITS if self.graph.is_quantized else _DEFAULT_BITS)

    @property
    def operand_bits(self) -> int:
        """The width of tensors that enter a multiplier array."""
        return self.plan.activations.bits if self.plan.activations else self.plan.act_bits or self._default_bits

    def layer(self, node: Node) -> LayerPlan:
        return self.plan.layers.get(node.name, LayerPlan())

    def weights(self, node: Node) -> Fixed:
        plan = self.plan
        return (
            node.weight_format
            or self.layer(node).weights
            or plan.weights
            or Fixed(plan.weight_bits or self._default_bits)
        )

    def rounding(self, node: Node) -> Rounding:
        return node.grid.rounding if node.grid else self.layer(node).rounding or self.plan.rounding or Rounding.EVEN

    def input(self, name: str) -> Fixed | None:
        return self.plan.inputs.get(name, self.plan.input)

    def activations(self, node: Node) -> Fixed | None:
        """The output's format, if the Plan fixes it."""
        is_operand = Conv in self._uses[node.name] and not node.selects
        return self.layer(node).activations or (self.plan.activations if is_operand else None)

    def bits(self, tensor: str) -> int:
        """A tensor's width otherwise. It is narrowest where that makes multipliers smaller."""
        uses, operand = self._uses[tensor], self.operand_bits
        if Conv in uses:
            return operand
        if self.graph.is_quantized:
            return _FAITHFUL_BITS if uses & {Function, Product} else FLOAT32_BITS
        if None in uses:
            return max(operand, 16)
        return max(operand, min(max(operand + 4, 8), 16))

    def is_normalised_input(self, node: Node) -> bool:
        source = node.inputs[0]
        while source in self.graph.named and self.graph.named[source].selects:
            source = self.graph.named[source].inputs[0]
        return isinstance(node.op, Sum) and len(node.inputs) == 1 and source not in self.graph.named

    def carried_to(self, tensor: str) -> str:
        """The last tensor that merely selects from this one. Its values are the ones whose precision matters."""
        while (reader := self.graph.only_reader(tensor)) and reader.selects and not (reader.is_scaled or reader.grid):
            tensor = reader.name
        return tensor

    @cached_property
    def _uses(self) -> dict[str, set[type | None]]:
        """The kinds of primitive that each tensor's codes reach, with None for the outside."""
        outputs = self.graph.output_tensors
        uses: dict[str, set[type | None]] = {name: {None} if name in outputs else set() for name in self.graph.shapes}
        for node in reversed(self.graph.nodes):
            passes_codes = node.selects and not (node.is_scaled or node.grid)
            for name in node.inputs:
                uses[name] |= uses[node.name] if passes_codes else {type(node.op)}
        return uses

    def _check_all_take_effect(self) -> None:
        plan, nodes = self.plan, self.graph.nodes
        weights = any(isinstance(n.op, Conv) and not (n.weight_format or self.layer(n).weights) for n in nodes)
        unset = [n for n in nodes if not (n.grid or n.selects or self.layer(n).activations)]
        inputs = any(port.name not in plan.inputs for port in self.graph.inputs)
        acts = bool(unset) or (inputs and not plan.input)
        in_effect = {
            "weights": weights,
            "weight_bits": weights and not plan.weights,
            "activations": any(Conv in self._uses[n.name] for n in unset),
            "act_bits": acts and not plan.activations,
            "input": inputs,
            "rounding": any(not (n.grid or n.selects or self.layer(n).rounding) for n in nodes),
            # `bits` stands for "whatever is left", and a quantised model may leave nothing.
            "bits": (weights and not (plan.weights or plan.weight_bits))
            or (acts and not (plan.activations or plan.act_bits))
            or self.graph.is_quantized,
        }
        for name, used in in_effect.items():
            if getattr(plan, name) and not used:
                raise InputError(
                    f"{name} would have no effect: all that it could set is fixed by the Plan, by another option or by "
                    "the model's own quantisation. Leave it out, or remove what overrides it."
                )
