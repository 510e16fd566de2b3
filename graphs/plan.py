"""The Plan: every choice that quantising makes, as TOML that a person can edit and commit.

Its top-level keys are the command line's options, so both are read by the same code.
"""

import dataclasses
import difflib
import hashlib
import numbers
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np
import tomli_w

from bittrue.graphs.errors import InputError
from bittrue.graphs.files import PathLike, check_replaceable, replacing
from bittrue.graphs.formats import MAX_ACCUMULATOR_BITS, MAX_BITS, Fixed, Format, Minifloat, Signs, parse_format
from bittrue.graphs.preprocessing import Preprocessing
from bittrue.graphs.rounding import Rounding

VERSION = 1
WIDTHS = range(1, MAX_BITS + 1)
SCHEMES = ("dynamic", "fixed", "minifloat", "pow2", "scaled")

_HELP = """\
# Edit this Plan and give it to bittrue with --plan. A layer's `activations` is the format of its output.
# s8 is signed and u8 unsigned. s8.5 has 5 fraction bits: drop the ".5" to let calibration choose them again.
"""
_SEAL = "# Unedited while the rest has the SHA-256 "


@dataclass(frozen=True)
class _Settings:
    """What can be set for one layer or for all. A format goes before a width, and None leaves it to the default."""

    weights: Format | None = None
    weight_bits: int | None = None
    weight_scales: str | None = None
    activations: Format | None = None
    act_bits: int | None = None
    rounding: Rounding | None = None
    accumulator: Fixed | Minifloat | None = None
    products: Fixed | Minifloat | None = None
    group: int | None = None
    accumulator_rounding: Rounding | None = None


@dataclass(frozen=True)
class LayerPlan(_Settings):
    skip: Format | None = None
    """A wider format in which the output goes to readers that have no multipliers."""


@dataclass(frozen=True)
class Plan(_Settings):
    """`layers` and `inputs` go before the settings for all."""

    bits: int | None = None
    scheme: str | None = None
    method: str | None = None
    equalize: bool | None = None
    functions: str | None = None
    input: Format | None = None
    calib_samples: int | None = None
    seed: int = 0
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    inputs: Mapping[str, Format] = field(default_factory=dict)
    layers: Mapping[str, LayerPlan] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: "Plan | PathLike | None" = None, **options: Any) -> "Plan":
        """A Plan or a Plan file, with options on top. Options that are None count as not given."""
        base = cls.load(plan) if isinstance(plan, str | os.PathLike) else plan or cls()
        return base._updated({name: value for name, value in options.items() if value is not None})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        try:
            return cls.parse(Path(path).read_text("utf-8-sig"))
        except OSError as error:
            raise InputError(f"Cannot read the Plan {path}: {error.strerror}. Check the path.") from error
        except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
            raise InputError(f"The Plan {path} is not TOML in UTF-8: {error}. Correct it.") from error
        except InputError as error:
            raise InputError(f"In the Plan {path}: {error}") from error

    @classmethod
    def parse(cls, text: str) -> Self:
        table = tomllib.loads(text)
        if (version := str(table.pop("version", VERSION))) != str(VERSION):
            raise InputError(f"Its version is {version}, and this bittrue reads {VERSION}. Upgrade bittrue.")
        return cls()._updated(table)

    def to_toml(self) -> str:
        settings = _changed(self)
        tables = {name: settings.pop(name) for name in ("inputs", "layers") if name in settings}
        preprocessing = settings.pop("preprocessing", {})
        return tomli_w.dumps({"version": VERSION} | settings | preprocessing | tables)

    def save(self, path: PathLike) -> None:
        """Write TOML. It replaces only a Plan that nobody has edited."""
        check_replaceable(Path(path), is_unedited_plan)
        text = _HELP + self.to_toml()
        with replacing(Path(path)) as scratch:
            scratch.write_bytes(f"{_SEAL}{hashlib.sha256(text.encode()).hexdigest()}\n{text}".encode())

    def _updated(self, table: Mapping[str, Any]) -> Self:
        values = _read_table(table, _SETTINGS | _PREPROCESSING)
        preprocessing = {name: values.pop(name) for name in _PREPROCESSING if name in values}
        return replace(self, preprocessing=replace(self.preprocessing, **preprocessing), **values)


def is_unedited_plan(path: Path) -> bool:
    seal, _, text = path.read_bytes().partition(b"\n")
    return seal == f"{_SEAL}{hashlib.sha256(text).hexdigest()}".encode()


def check_known(name: str, known: Collection[str], what: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known, 1)
        choices = ", ".join(list(known)[:20]) + (", ..." if len(known) > 20 else "")
        raise InputError(
            f"There is no {what} {name!r}. " + (f"Did you mean {close[0]!r}?" if close else f"Choose from: {choices}.")
        )


def _changed(value: Any) -> Any:
    """A record as a TOML table of what differs from its defaults."""
    if isinstance(value, Format | Rounding):
        return str(value)
    if isinstance(value, Mapping):
        return {name: _changed(item) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        defaults = vars(type(value)())
        return {name: _changed(item) for name, item in vars(value).items() if item != defaults[name]}
    return value


def _read_table(table: Any, readers: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
    values = {}
    for name, value in _table(table).items():
        check_known(name, readers, "setting")
        try:
            values[name] = readers[name](value)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    return values


def _table(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{value!r} is not a table. Write it as `quantize` does.")
    return value


def _each(reader: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    return lambda table: _read_table(table, dict.fromkeys(_table(table), reader))


def _whole(allowed: range) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) not in allowed:
            raise InputError(f"{value!r} will not do. Choose a whole number from {allowed[0]} to {allowed[-1]}.")
        return int(value)

    return read


def _weight_format(value: Any) -> Format:
    if (format := parse_format(str(value))).wrap:
        raise InputError(f"{format} wraps, which would only spoil a constant. Leave out :wrap.")
    return format


def _tensor_format(value: Any) -> Format:
    if isinstance(format := parse_format(str(value)), Signs):
        raise InputError(f"{format} is for weights only. Use u1, s1 or s2.")
    return format


def _register_format(value: Any) -> Format:
    if not isinstance(format := parse_format(str(value), MAX_ACCUMULATOR_BITS), Fixed | Minifloat):
        raise InputError(f"{format} cannot hold a sum. Use fixed point, such as s24:wrap, or a minifloat.")
    return format


def _one_of(choices: Collection[str], what: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        check_known(str(value).lower(), choices, what)
        return str(value).lower()

    return read


def _rounding(modes: Collection[Rounding]) -> Callable[[Any], Rounding]:
    return lambda value: Rounding(_one_of(list(map(str, modes)), "rounding mode")(value))


def _number(value: Any) -> float:
    try:
        top, _, bottom = str(value).partition("/")
        return float(Fraction(float(top)) / Fraction(float(bottom or 1)))
    except (ValueError, ArithmeticError) as error:
        raise InputError(f"{value!r} is not a number. Write it as 0.5 or as 1/255.") from error


def _numbers(value: Any) -> tuple[float, ...]:
    return tuple(map(_number, value.strip("[]() ").split(",") if isinstance(value, str) else np.ravel(value).tolist()))


def read_sizes(value: Any) -> tuple[int, ...]:
    sides = _numbers(value.lower().replace("x", ",") if isinstance(value, str) else value)
    if not all(side.is_integer() for side in sides):
        raise InputError(f"{value!r} is not a size. Write it as 224 or as 240x320.")
    return tuple(map(int, sides))


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{value!r} will not do. Write true or false.")
    return value


_LAYER: dict[str, Callable[[Any], Any]] = {
    "weights": _weight_format,
    "weight_bits": _whole(WIDTHS),
    "weight_scales": _one_of(("channel", "tensor"), "kind of scale"),
    "activations": _tensor_format,
    "act_bits": _whole(WIDTHS),
    "rounding": _rounding(list(Rounding)),
    "accumulator": _register_format,
    "products": _register_format,
    "group": _whole(range(1, 2**24 + 1)),
    "accumulator_rounding": _rounding([mode for mode in Rounding if mode is not Rounding.STOCHASTIC]),
}
_SETTINGS = _LAYER | {
    "bits": _whole(WIDTHS),
    "scheme": _one_of(SCHEMES, "scheme"),
    "method": _one_of(("compensated", "ristretto"), "method"),
    "equalize": _flag,
    "functions": _one_of(("table", "series"), "kind of function unit"),
    "input": _tensor_format,
    "calib_samples": _whole(range(1, 100_001)),
    "seed": _whole(range(2**32)),
    "inputs": _each(_tensor_format),
    "layers": _each(lambda table: LayerPlan(**_read_table(table, _LAYER | {"skip": _tensor_format}))),
}
_PREPROCESSING: dict[str, Callable[[Any], Any]] = {
    "scale": _number,
    "mean": _numbers,
    "std": _numbers,
    "bgr": _flag,
    "resize": read_sizes,
    "crop": read_sizes,
}
