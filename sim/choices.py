"""The formats that each tensor and each layer's weights may have: the Plan's word, or else the scheme's."""

from dataclasses import fields
from typing import Any

from bittrue.graphs.errors import InputError
from bittrue.graphs.formats import Fixed, Format, Minifloat, Scaled, Signs
from bittrue.graphs.graph import Function, Graph, Node
from bittrue.graphs.ops import Conv, Product, Sum, Transform, is_fixed
from bittrue.graphs.plan import LayerPlan, Plan, check_known
from bittrue.graphs.rounding import Rounding

_DEFAULT_BITS = 8
_POW2_BITS = 4
_SKIP_BITS = 8
_FAITHFUL_BITS = 16  # for what a quantised model leaves in float: its author meant it to be precise
_FLOAT32_BITS = 24
_TABLE_BITS = 16
_TRANSFORM_GROWTH = 8  # bits, for the tensors within a transform and ahead of an inverse one
_KINDS = {"dynamic": Fixed, "fixed": Fixed, "minifloat": Minifloat, "pow2": Minifloat, "scaled": Scaled}
_WEIGHT_KEYS = ("weights", "weight_bits", "weight_scales")
_OUTPUT_KEYS = ("activations", "act_bits", "rounding", "skip")


class Choices:
    """Calibration picks among the formats that these methods list."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.is_literal = plan.method == "ristretto"
        self.splits: set[str] = set()
        """Nodes whose output is wide for a skip path, and rounded again for the multipliers."""
        self._used: set[tuple[str | None, str]] = set()
        for name in plan.inputs:
            check_known(name, [port.name for port in graph.inputs], "input")
        for name in plan.layers:
            check_known(name, graph.named, "layer")
        self._uses = self._find_uses()
        self._check_all_take_effect()

    def layer(self, node: Node) -> LayerPlan:
        return self.plan.layers.get(node.name) or LayerPlan()

    def weights(self, node: Node) -> list[Format]:
        if node.weight_format:
            return [node.weight_format]
        chosen = self._first(node, "weights", "weight_bits", then="bits")
        if isinstance(chosen, Format):
            return [chosen]
        scheme = self._global("scheme")
        bits = chosen or (_POW2_BITS if scheme == "pow2" else self._default_bits)
        if scheme == "pow2" and not 2 <= bits <= 8:
            raise InputError(
                f"A power-of-two weight has 2 to 8 bits, not {bits}. Choose among those, or another scheme."
            )
        if scheme == "pow2":
            return [Minifloat(bits - 1, 0)]
        return [Signs()] if bits == 1 else self._of_scheme(bits, signed=True)

    def cosine_bits(self, node: Node) -> int:
        """The width of a DCT's constants. Nothing makes up for their error, so they get more than weights do."""
        if self.layer(node).weight_bits:
            return max(int(self._first(node, "weight_bits")), 2)
        plan = self.plan
        bits = plan.weights.bits if plan.weights else plan.weight_bits or plan.bits or self._default_bits
        return min(max(bits, _DEFAULT_BITS) + 2, _FLOAT32_BITS)

    def per_tensor(self, node: Node) -> bool:
        return bool((self._first(node, "weight_scales") or ("tensor" if self.is_literal else "channel")) == "tensor")

    def operand(self, node: Node | None, signed: bool) -> list[Format]:
        """For a tensor that enters a multiplier array."""
        chosen = self._first(node, "activations", "act_bits", then=None if self.plan.scheme == "pow2" else "bits")
        if isinstance(chosen, Format):
            return [chosen]
        bits = chosen or self._default_bits
        return self._of_scheme(bits, signed=False if self.plan.scheme == "scaled" else signed or self.is_literal)

    def output(self, node: Node, signed: bool) -> list[Format]:
        """For a node's own output. It is narrowest where that makes multipliers smaller."""
        uses, layer = self._uses[node.name], self.layer(node)
        if node.name in self.splits:
            return [self._first(node, "skip") or Fixed(_SKIP_BITS, signed)]
        if Conv in uses or layer.activations or layer.act_bits:
            return self.operand(node, signed)
        operands = self.operand(None, signed)
        operand, signed = operands[0], signed or self.is_literal
        if Function in uses and operand.bits > _TABLE_BITS:
            return [Fixed(_TABLE_BITS, signed)]
        if self.graph.is_quantized:
            return [Fixed(_FAITHFUL_BITS if uses & {Function, Product} else _FLOAT32_BITS, signed)]
        if (operand.precision and operand.bits >= 16) or (self.plan.scheme == "fixed" and None not in uses):
            return operands
        if Transform in uses:
            return [Fixed(min(max(operand.bits, _DEFAULT_BITS) + _TRANSFORM_GROWTH, _FLOAT32_BITS), signed)]
        if isinstance(operand, Scaled) and None not in uses:
            return [Scaled(max(operand.bits, _SKIP_BITS), operand.signed)]
        bits = 16 if None in uses or operand.precision else min(max(operand.bits + 4, _SKIP_BITS), 16)
        return [Fixed(max(operand.bits, bits), signed)]

    def is_pinned(self, node: Node) -> bool:
        return bool((layer := self.layer(node)).activations or layer.act_bits)

    def rounding(self, node: Node) -> Rounding:
        return node.grid.rounding if node.grid else self._first(node, "rounding") or Rounding.EVEN

    def datapath(self, node: Node) -> tuple[Any, Any, int, Rounding] | None:
        """The accumulator, the products' format, the group and their rounding, unless the sum is to be exact."""
        if is_fixed(node.op):
            return None
        accumulator, products = self._first(node, "accumulator"), self._first(node, "products")
        if not (accumulator or products):
            return None
        rounding = self._first(node, "accumulator_rounding") or self.layer(node).rounding or self.plan.rounding
        rounding = rounding if rounding and rounding is not Rounding.STOCHASTIC else Rounding.EVEN
        return accumulator, products, (accumulator and self._first(node, "group")) or 1, rounding

    def functions(self, node: Node) -> str | None:
        """Whether a function must be a table or a series. A model that is already quantised means its exact values."""
        asked: str | None = "table" if node.grid else self._global("functions")
        return asked or ("table" if self.graph.is_quantized else None)

    def input(self, name: str) -> Format | None:
        return self.plan.inputs.get(name) or self._global("input")

    def float_input(self, signed: bool) -> Format:
        # Where the model rounds its own activations, any error in the input would move values across its steps.
        if any(node.grid for node in self.graph.nodes):
            return Fixed(_FLOAT32_BITS, signed)
        operand, *alternatives = self.operand(None, signed)
        # An input is no tensor of the network's own making: a scale or sign that was meant for those may not suit it.
        suits = isinstance(operand, Scaled | Minifloat) and not alternatives and operand.bits >= 8
        return operand if suits and (operand.precision or not operand.scale) else Fixed(max(operand.bits, 8), signed)

    def is_normalised_input(self, node: Node) -> bool:
        source = node.inputs[0]
        while source in self.graph.named and self.graph.named[source].selects:
            source = self.graph.named[source].inputs[0]
        return isinstance(node.op, Sum) and len(node.inputs) == 1 and source not in self.graph.named

    def leads_to_multipliers(self, node: Node) -> bool:
        """Whether a node, or whatever its selection goes to, multiplies what it reads."""
        return Conv in self._demand(node, self._uses)

    def is_operand(self, tensor: str) -> bool:
        return Conv in self._uses[tensor] or tensor in self.splits

    def carried_to(self, tensor: str) -> str:
        """The last tensor that merely selects from this one. Its values are the ones whose precision matters."""
        while (reader := self.graph.only_reader(tensor)) and _passes_values(reader):
            tensor = reader.name
        return tensor

    @property
    def _default_bits(self) -> int:
        return _FAITHFUL_BITS if self.graph.is_quantized else _DEFAULT_BITS

    def _of_scheme(self, bits: int, signed: bool) -> list[Format]:
        scheme = self._global("scheme")
        if scheme != "minifloat":
            return [Scaled(bits, signed) if scheme == "scaled" else Fixed(bits, signed)]
        if bits < 2:
            raise InputError("A minifloat has at least 2 bits. Choose more, or another scheme.")
        # One exponent bit would be plain fixed point, and more than five buys only range that a fitted bias gives.
        exponents = range(max(min(2, bits - 1), bits - 24), max(min(5, bits - 1), bits - 24) + 1)
        return [
            Minifloat.usual(e, bits - 1 - e)
            for e in ([min(4, bits - 1)] if self.is_literal and bits <= 28 else exponents)
        ]

    def _first(self, node: Node | None, *keys: str, then: str | None = None) -> Any:
        """The first of these settings that the layer has, or else the Plan. It is noted as having taken effect."""
        layer = self.plan.layers.get(node.name) if node else None
        for key in keys if node and layer else ():
            if getattr(layer, key):
                self._used.add((node and node.name, key))  # type: ignore[arg-type]
                return getattr(layer, key)
        return next(filter(None, (self._global(key) for key in (*keys, then) if key and key != "skip")), None)

    def _global(self, key: str) -> Any:
        self._used.add((None, key))
        return getattr(self.plan, key)

    def _find_uses(self) -> dict[str, set[type | None]]:
        """The kinds of primitive that each tensor's values reach, with None for the outside."""
        graph = self.graph
        uses: dict[str, set[type | None]] = {
            name: {None} if name in graph.output_tensors else set() for name in graph.shapes
        }
        for node in reversed(graph.nodes):
            demands = [self._demand(reader, uses) for reader in graph.readers(node.name)]
            is_forked = Conv in uses[node.name] and (None in uses[node.name] or any(Conv not in d for d in demands))
            if is_forked and not node.grid and (self.layer(node).skip or self._is_too_narrow_to_skip(node)):
                self.splits.add(node.name)
                uses[node.name].discard(Conv)
            for name in node.inputs:
                uses[name] |= self._demand(node, uses)
        return uses

    def _demand(self, reader: Node, uses: dict[str, set[type | None]]) -> set[type | None]:
        maker = self.graph.named.get(reader.inputs[0])
        if isinstance(reader.op, Transform) and not (reader.op.inverse or (maker and isinstance(maker.op, Transform))):
            return {Conv}  # the layer stands in for a convolution, and takes its input at the same width
        return uses[reader.name] if _passes_values(reader) else {type(reader.op)}

    def _is_too_narrow_to_skip(self, node: Node) -> bool:
        """A format with its scale pinned is taken at its word: such a Plan says `skip` where it wants one."""
        operand = self.operand(node, True)[0]
        return operand.bits < _SKIP_BITS and not (operand.scale or self.is_literal or self.plan.scheme == "fixed")

    def _check_all_take_effect(self) -> None:
        """Ask every question that lowering will, and see which settings never gave the answer."""
        for port in self.graph.inputs:
            if not self.input(port.name):
                self.float_input(True)
        for node in self.graph.nodes:
            if isinstance(node.op, Conv):
                self.datapath(node)
                if not self.weights(node)[0].scale and not node.weight_format:
                    self.per_tensor(node)
            if isinstance(node.op, Function):
                self.functions(node)
            if isinstance(node.op, Transform) and node.op.kind == "dct":
                self.cosine_bits(node)
            if node.name in self.splits:
                self.operand(node, True)
            if not node.grid and (not _passes_values(node) or self.is_pinned(node)):
                self.output(node, True), self.rounding(node)
            elif node.name in self.splits:
                self._first(node, "skip"), self.rounding(node)
        # `bits` stands for "whatever is left", and a quantised model may leave nothing.
        exempt = {"bits"} if self.graph.is_quantized else set()
        if isinstance(self.plan.weights or self.plan.activations, _KINDS[self.plan.scheme or "dynamic"]):
            exempt.add("scheme")  # it only repeats what the formats say
        general = [field.name for field in fields(LayerPlan) if field.name != "skip"]
        given: list[tuple[str | None, str]] = [
            (None, key)
            for key in (*general, "bits", "scheme", "input", "functions")
            if getattr(self.plan, key) and key not in exempt
        ]
        given += [
            (name, key) for name, layer in self.plan.layers.items() for key, value in vars(layer).items() if value
        ]
        for name, key in given:
            if (name, key) not in self._used:
                raise InputError(
                    f"{key}{f' of {name!r}' if name else ''} would have no effect: {self._why_not(name, key)}. "
                    "Leave it out."
                )

    def _why_not(self, name: str | None, key: str) -> str:
        node = self.graph.named.get(name or "")
        if node and is_fixed(node.op) and key not in _OUTPUT_KEYS:
            return "that layer is a fixed filter, which is exact"
        if node and ((node.weight_format and key in _WEIGHT_KEYS) or (node.grid and key in _OUTPUT_KEYS)):
            return "the model itself quantises that"
        if node and not isinstance(node.op, Conv) and key not in _OUTPUT_KEYS:
            return "that layer has no weights"
        return {
            "group": "it needs an accumulator that is not exact",
            "accumulator_rounding": "it needs an accumulator or products that are not exact",
            "functions": "the model has no function of one value that is left to approximate",
            "skip": "that layer's output does not go both to multipliers and elsewhere",
        }.get(key, "all that it could set is fixed by the Plan, by another option or by the model's own quantisation")


def _passes_values(node: Node) -> bool:
    return node.selects and not (node.is_scaled or node.grid)
