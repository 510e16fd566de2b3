"""The table of operators.

An operator's function takes the Builder, then the node's inputs, then its attributes as keywords. An attribute that
is not in the signature is refused, so none can be ignored by accident. The docstring is its row in the manual.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

ONNX_DOMAINS = ("", "ai.onnx")
QONNX_DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "finn", "onnx.brevitas")


class Refusal(Exception):
    """This node cannot be imported, because of `attribute` if one is named."""

    def __init__(self, reason: str, attribute: str | None = None) -> None:
        super().__init__(reason)
        self.attribute = attribute


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    domains: tuple[str, ...]
    folds: bool
    """Whether onnxruntime, rather than `function`, handles a node whose inputs are all constant."""
    moves: bool
    """Whether it leaves values as they are, so that codes stay codes and a final Softmax stays final."""

    def check_attributes(self, attributes: dict[str, Any]) -> None:
        parameters = inspect.signature(self.function).parameters.values()
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            known = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
            for name in attributes.keys() - known:
                raise Refusal(f"the attribute {name} is not supported", name)


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, domains: tuple[str, ...] = ONNX_DOMAINS, folds: bool = True, moves: bool = False
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, domains, folds, moves)))
        return function

    return register


def operator_table() -> str:
    """The supported operators as a Markdown table."""
    rows: dict[Callable[..., Any], list[str]] = {}
    for name, entry in sorted(OPERATORS.items()):
        rows.setdefault(entry.function, []).append(name)
    lines = [
        f"| {', '.join(names)} | {' '.join((function.__doc__ or '').split())} |" for function, names in rows.items()
    ]
    return "\n".join(["| Operator | Notes |", "|---|---|", *lines])
