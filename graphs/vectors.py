"""Constants and test vectors for people who write their own RTL or firmware: .npy, hex, a C header and a manifest."""

import io
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from bittrue.graphs.datapath import Register
from bittrue.graphs.formats import Fixed, Format, Minifloat, Scaled
from bittrue.graphs.ops import Array, Conv, Lookup, Move, Pool, Product, Shrink, Sum, Transform, Window
from bittrue.graphs.program import Program, Step, Tensor
from bittrue.graphs.rounding import Rounding
from bittrue.graphs.samples import count_samples
from bittrue.graphs.whole import narrowest, unbounded

VERSION = 1

_CONVENTIONS = [
    "Tensors are [sample][row][column][channel], and hold whole numbers; a real value is such a number times `scale`.",
    "A constant whose shape has a 1 is the same all along that axis.",
    "The .npy files hold the numbers. The .hex files hold their bit patterns, one to a line, in the same order.",
    "The C header holds the numbers, but for minifloats their bit patterns.",
    "A format has whole numbers from `low` to `high`, and with `precision` only those of so many significant bits.",
    "round(v, d) gives a whole number of the format from v / 2**d, by `rounding`; results under `least` in size are 0.",
    "wrap(v) is (v - low) mod 2**bits + low.",
]
_CELL = "r = h*stride[0] + i*dilation[0] - pads[0], q = w*stride[1] + j*dilation[1] - pads[1]"
_STOCHASTIC = (
    "round(v, d) = floor((v + floor(R * 2**d / 2**16)) / 2**d), with R the top 16 bits of the first word of "
    "Threefry-2x32-13(key, (frame, index of [h][w][c] within the sample))"
)


def vector_files(program: Program, trace: Mapping[str, Array]) -> dict[str, bytes]:
    """Each file's content by name. `trace` has every tensor's values on the chosen samples, numbered from frame 0."""
    files = _Files()
    numbers = {name: number for number, name in enumerate(program.tensors)}

    def stem(name: str) -> str:
        return f"t{numbers[name]}_{re.sub('[^a-z0-9]+', '_', name.lower()).strip('_')[-40:]}".rstrip("_")

    manifest = {
        "version": VERSION,
        "conventions": _CONVENTIONS,
        "samples": count_samples(trace),
        "inputs": [
            {
                "name": i.port.name,
                "tensor": i.tensor.name,
                "shape": i.port.shape,
                "channels_first": i.port.channels_first,
            }
            for i in program.inputs
        ],
        "outputs": [
            {
                "name": p.name,
                "tensor": p.tensor,
                "shape": p.shape,
                "channels_first": p.channels_first,
                "host_softmax": bool(p.softmax),
            }
            for p in program.outputs
        ],
        "tensors": {
            name: _tensor(x) | files.add(stem(name), trace[name], x.format) for name, x in program.tensors.items()
        },
        "layers": [_layer(step, stem(step.name), files) for step in program.steps],
    }
    header = [
        "/* Written by bittrue. manifest.json has the formulas. */",
        "#pragma once",
        "#include <stdint.h>",
        "",
        *files.declarations,
    ]
    return files.contents | {
        "manifest.json": (json.dumps(manifest, indent=1) + "\n").encode(),
        "vectors.h": "\n".join(header).encode(),
    }


class _Files:
    def __init__(self) -> None:
        self.contents: dict[str, bytes] = {}
        self.declarations: list[str] = []

    def add(self, stem: str, values: Array, format: Format | None = None) -> dict[str, Any]:
        """Without a format, the bit patterns are two's complement, as wide as the numbers need."""
        values = np.ascontiguousarray(narrowest(values))
        np.save(npy := io.BytesIO(), values.astype(np.promote_types(values.dtype, np.int32)))
        bits = (format or Fixed.holding(min(int(values.min()), -1), int(values.max()))).bits
        patterns = format.encode(values) if format else unbounded(values) & (1 << bits) - 1
        self.contents[f"{stem}.npy"] = npy.getvalue()
        self.contents[f"{stem}.hex"] = "".join(map(f"%0{-(-bits // 4)}x\n".__mod__, patterns.ravel().tolist())).encode()
        shown = patterns if isinstance(format, Minifloat) else values
        kind = (
            "double"
            if shown.dtype.kind == "f"
            else f"{np.min_scalar_type(shown.max()) if shown.min() >= 0 else shown.dtype}_t"
        )
        rows = [", ".join(map(repr, row.tolist())) for row in np.array_split(shown.ravel(), -(-shown.size // 16))]
        body = ",\n    ".join(rows)
        self.declarations.append(
            f"/* {' x '.join(map(str, values.shape))} */\nstatic const {kind} {stem}[{values.size}] = "
            f"{{\n    {body}\n}};\n"
        )
        return {"npy": f"{stem}.npy", "hex": f"{stem}.hex", "hex_bits": bits, "c": stem}


def _format(format: Format) -> dict[str, Any]:
    described = {"name": str(format), "bits": format.bits, "low": format.low, "high": format.high, "wrap": format.wrap}
    if isinstance(format, Minifloat):
        return described | {"precision": format.precision, "least": format.least}
    return described | ({"zero_point": format.zero} if isinstance(format, Scaled) else {})


def _tensor(x: Tensor) -> dict[str, Any]:
    return {"shape": x.shape, "scale": x.scale, "format": _format(x.format.at(x.scale))}


def _window(window: Window) -> dict[str, Any]:
    return {"kernel": window.kernel, "stride": window.stride, "dilation": window.dilation, "pads": window.pads}


def _layer(step: Step, stem: str, files: _Files) -> dict[str, Any]:
    r, constants = step.requantizer, {}
    settings: dict[str, Any] = {}
    match step.op:
        case Conv(weights, window, groups):
            assert step.weight_format and step.weight_scales is not None
            kind, constants["weights"] = "conv", weights
            settings = _window(window) | {
                "groups": groups,
                "weight_format": _format(step.weight_format),
                "weight_scales": step.weight_scales.tolist(),
            }
            formula = [
                f"p[i][j][d] = weights[c][i][j][d] * x0[r][q][g*D + d], or 0 outside x0, with {_CELL}, "
                "D = weights.shape[3], g = c // (channels / groups)",
                "sum = bias[h][w][c] + the sum of all p",
            ]
        case Pool(kind, window):
            settings, formula = (
                _window(window),
                [f"sum = bias[h][w][c] + the {kind} of x0[r][q][c] over all i, j inside x0, with {_CELL}"],
            )
            kind = f"{kind}_pool"
        case Sum(gains):
            kind, constants["gains"], formula = (
                "sum",
                gains,
                ["sum = bias[h][w][c] + the sum over k of gains[k][c] * xk[h][w][c]"],
            )
        case Product():
            kind, formula = "product", ["sum = bias[h][w][c] + x0[h][w][c] * x1[h][w][c]"]
        case Lookup(table, first):
            kind, constants["table"], settings = "lookup", table, {"first": first}
            formula = [
                "sum = bias[h][w][c] + table[o - first], with o the signed count of codes from zero to x0[h][w][c]"
            ]
        case Transform(_, axis, _, matrix):
            kind, constants["matrix"], settings = "transform", matrix, {"axis": axis}
            term = "matrix[w][i] * x0[h][i][c]" if axis else "matrix[h][i] * x0[i][w][c]"
            formula = [f"sum = bias[h][w][c] + the sum over i of {term}"]
        case Shrink(gains, thresholds):
            kind, constants["gains"], constants["thresholds"] = "shrink", gains, thresholds
            formula = [
                "sum = bias[h][w][c] + the sum over k of gains[k][h][w] * (xk[h][w][c] - clamp(xk[h][w][c], "
                "-thresholds[k][h][w], thresholds[k][h][w]))"
            ]
        case Move():
            kind, constants["index"] = "move", step.op.index([x.size for x in step.inputs])
            formula = [
                "sum = bias[h][w][c] + all[index[h][w][c]], where all is one zero and then each input, flattened"
            ]
    if (path := step.datapath) and not step.is_exact:
        constants["lift"] = path.lift
        settings["datapath"] = {"group": path.group, "rounding": path.rounding}
        register: Register | None
        for name, register in (("accumulator", path.accumulator), ("products", path.products)):
            settings["datapath"][name] = register and _format(register.format)
            constants |= {f"{name}_shift": register.shift} if register else {}
        formula[1:] = [
            "hold(v) = 2**s * (round(v, s), then wrap or clamp to the format), with s = its _shift[c]; v itself if "
            "null",
            "sum = hold_accumulator(bias[h][w][c])",
            "for each `group` of p in the order i, j, d: sum = hold_accumulator(sum + the total of hold_products(p * "
            "2**lift[c]))",
        ]
    y = "clamp(round(sum * multiplier[h][w][c] + offset[h][w][c], shift[c]), low, high)"
    formula.append(f"y[h][w][c] = wrap({y})" if step.format.wrap else f"y[h][w][c] = {y}")
    if r.rounding is Rounding.STOCHASTIC:
        settings["key"], formula = r.key, [*formula, _STOCHASTIC]
    constants |= {"bias": step.bias, "multiplier": r.multiplier, "offset": r.offset, "shift": r.shift}
    return {
        "name": step.name,
        "kind": kind,
        "inputs": [x.name for x in step.inputs],
        "output": step.name,
        "formula": formula,
        **settings,
        "accumulator": str(step.accumulator),
        "rounding": r.rounding,
        "low": r.low,
        "high": r.high,
        "constants": {
            name: {"shape": values.shape}
            | files.add(f"{stem}_{name}", values, step.weight_format if name == "weights" else None)
            for name, values in constants.items()
        },
    }
