"""Reading ONNX. Importing an operator's module puts it in the table; each operator is one function."""

from bittrue.graphs.importer import arithmetic, movement, products, quantized, windows  # noqa: F401
from bittrue.graphs.importer.model import Model, UnsupportedError
from bittrue.graphs.importer.table import operator_table

__all__ = ["Model", "UnsupportedError", "operator_table"]
