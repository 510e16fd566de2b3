"""CSV files, as spreadsheets save them: a row for each sample, and a column of labels if there is to be a score."""

import csv
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bittrue.data.rows import Contents, check_loadable, narrowed
from bittrue.graphs.errors import InputError
from bittrue.graphs.ops import Array
from bittrue.graphs.ports import Port

_SEPARATORS = "\t;|, "
_LABEL_NAMES = ("label", "labels", "class", "target", "category", "y")
_INDEX_NAMES = ("", "#", "id", "index", "unnamed: 0")
_PREVIEW_LINES = 60
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1.234 may be a thousand and more
_TIDY = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " "})

Row = tuple[int, list[str]]


def read_table(path: Path, port: Port | None) -> Contents:
    """Samples for `port`. Without one, the file holds labels alone."""
    check_loadable(path.stat().st_size, str(path))
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            preview = list(itertools.islice(filter(str.strip, file), _PREVIEW_LINES))
            if any("\0" in line for line in preview):
                raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".')
            separator = max(_SEPARATORS, key=lambda candidate: _count_numbers(preview, candidate))
            file.seek(0)
            return _Table(path, separator, _rows(file, separator)).contents(port)
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file ({error}). Save it again as CSV.") from error


def _rows(lines: Iterator[str] | list[str], separator: str) -> Iterator[Row]:
    """Line numbers and cells, without empty rows, comments and empty cells at the end."""
    reader = csv.reader((line.translate(_TIDY) for line in lines), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = list(map(str.strip, row))
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (len(cells) == 1 and cells[0].startswith("#")):
            yield reader.line_num, cells


def _numbers_in(cells: list[str]) -> int:
    return sum(map(bool, map(_NUMBER.fullmatch, cells)))


def _count_numbers(lines: list[str], separator: str) -> tuple[int, int]:
    """The right separator leaves no cell with several numbers in it, and cuts the rows into the most numbers."""
    try:
        rows = [cells for _, cells in _rows(lines, separator)]
    except csv.Error:
        return 0, 0
    stray = [
        sum(len(cell) for cell in cells if not _NUMBER.fullmatch(cell) and re.search(r"\d[\t;|, ]+[-\d]", cell))
        for cells in rows
    ]
    return -sum(stray), sum(map(_numbers_in, rows))


@dataclass
class _Table:
    path: Path
    separator: str
    rows: Iterator[Row]
    marks: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For "." and ",", a line and a cell that uses it: if possible, one in which it must be a decimal mark."""

    def contents(self, port: Port | None) -> Contents:
        header, first = self._start()
        header = header[1:] if self.separator == " " and header[:1] == ["#"] else header  # as NumPy's savetxt writes it
        names = [name.lower().lstrip("# ") if len(name) > 1 else name.lower() for name in header]
        width = max(len(names), *(len(cells) for _, cells in first))
        size = math.prod(port.shape) if port else 0
        label, features = self._columns(names + [""] * (width - len(names)) if names else [], first, width, size, port)
        samples, labels = [], []
        for line, cells in itertools.chain(first, self.rows):
            if cells == header:  # files that were joined
                continue
            if len(cells) != width:
                raise InputError(
                    f"Line {line} of {self.path} has {len(cells)} cells, not {width}. Complete or remove it."
                )
            samples.append(self._numbers(line, [cells[column] for column in features]))
            if label is not None:
                if not cells[label]:
                    raise InputError(f"Line {line} of {self.path} has no label. Add one, or remove the line.")
                labels.append(cells[label])
        self._check_marks()
        values = np.stack(samples)
        whole = (values == np.rint(values)).all() and np.abs(values).max(initial=0) < 2**31
        values = narrowed(values.astype(np.int64)) if whole else values.astype(np.float32)
        if port and all(port.shape) and np.count_nonzero(np.array(port.shape) > 1) > 1:
            values = values.reshape(-1, *port.shape)
        return Contents({port.name: values} if port else {}, *_read_labels(labels))

    def _start(self) -> tuple[list[str], list[Row]]:
        """The header, if there is one, and the first rows of data. Titles above them are dropped."""
        rows = list(itertools.islice(self.rows, _PREVIEW_LINES))
        shapes = [(len(cells), _numbers_in(cells)) for _, cells in rows]
        if len(rows) < 2 and not any(found for _, found in shapes):
            raise InputError(f"{self.path} is empty, or has only a header. Give a row for each sample.")
        width, numbers = max(reversed(shapes), key=shapes.count)
        start = next(i for i, (cells, found) in enumerate(shapes) if cells > width // 2 and found > (numbers - 1) // 2)
        # pandas names the columns 0, 1, 2 and so on, which looks like data but for a name or a blank among them.
        if start + 1 < len(rows) and _is_header(rows[start][1], numbers):
            start += 1
        # Of the full rows above the data, one may give units.
        above = [cells for _, cells in rows[:start] if len(cells) >= width]
        named = [cells for cells in above if any(cell.lower() in _LABEL_NAMES for cell in cells)]
        return (named or sorted(above, key=lambda cells: cells.count("")) or [[]])[0], rows[start:]

    def _columns(
        self, names: list[str], first: list[Row], width: int, size: int, port: Port | None
    ) -> tuple[int | None, list[int]]:
        """Which column has the labels, and which have the values."""
        columns = [
            c for c in range(width) if any(c >= len(cells) or cells[c] for _, cells in first) or (names and names[c])
        ]
        label = next((names.index(name) for name in _LABEL_NAMES if name in names), None)
        if label is not None and names[label] == "y" and len(columns) == size:
            label = None  # as in x, y, z
        rest = [column for column in columns if column != label]
        if names and len(rest) > size and names[rest[0]] in _INDEX_NAMES and (port or len(columns) > 1):
            rest = rest[1:]
        if label is None and len(rest) == size + 1 and (not port or all(port.shape)):
            ends = {
                c for c in (rest[0], rest[-1]) if all(_could_be_label(cells[c]) for _, cells in first if c < len(cells))
            }
            if len(ends) != 1:
                raise InputError(
                    f"{self.path} has one column more than the model takes, and it is not clear which holds the "
                    'labels. Head that column "label".'
                )
            rest.remove(label := ends.pop())
        if port and all(port.shape) and len(rest) != size:
            raise InputError(
                f"{self.path} has {len(rest)} columns of values, but the input {port.name!r} takes {size}, as "
                f"{port.shape}. "
                'Remove other columns, and head that of the labels "label".'
            )
        if not port and label is None:
            raise InputError(f'{self.path} has no column of labels. Head it "label".')
        return label, rest if port else []

    def _numbers(self, line: int, cells: list[str]) -> Array:
        text = "\n".join(cells)
        for mark in ".,":
            if mark in text and (mark not in self.marks or _GROUPED.fullmatch(self.marks[mark][1])):
                used = [cell for cell in cells if mark in cell]
                self.marks[mark] = line, next((cell for cell in used if not _GROUPED.fullmatch(cell)), used[0])
        try:
            values = np.array(text.replace(",", ".").split("\n") if "," in text else cells, np.float64)
            if len(values) == len(cells) and "_" not in text and np.abs(values).max(initial=0) < 1e38:
                return values
        except ValueError:
            pass
        bad = next((c for c in cells if not _NUMBER.fullmatch(c) or not abs(float(c.replace(",", "."))) < 1e38), text)
        raise InputError(
            f"Line {line} of {self.path} has {bad!r} where a finite number belongs. Write a plain number there."
        )

    def _check_marks(self) -> None:
        expected = "," if self.separator == ";" else "."
        for mark, (line, cell) in self.marks.items():
            if mark != expected and (len(self.marks) > 1 or _GROUPED.fullmatch(cell)):
                raise InputError(
                    f"Line {line} of {self.path} has {cell!r}, whose {mark!r} could mark decimals or thousands. "
                    "Save the numbers without thousands separators, with decimal points and with commas between them."
                )


def _is_header(cells: list[str], numbers_in_data: int) -> bool:
    numbered = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    counts = numbered == [str(n) for n in range(len(numbered))] or numbered == [
        str(n + 1) for n in range(len(numbered))
    ]
    named = any(cell.lower() in _LABEL_NAMES for cell in cells)
    return named or (counts and (len(numbered) < numbers_in_data or len(numbered) > 10))


def _could_be_label(cell: str) -> bool:
    return not _NUMBER.fullmatch(cell) or bool(re.fullmatch(r"\+?\d+([.,]0*(e[-+]?\d+)?)?", cell, re.IGNORECASE))


def _read_labels(cells: list[str]) -> tuple[Array | None, tuple[str, ...]]:
    """Numbers as they are. Names count in sorted order, whatever their case."""
    if not cells:
        return None, ()
    if (numbers := _numbers_in(cells)) == len(cells):
        return np.array([cell.replace(",", ".") for cell in cells], np.float64), ()
    if numbers:
        odd = next(cell for cell in cells if not _NUMBER.fullmatch(cell))
        raise InputError(f"The labels mix numbers with names such as {odd!r}. Use class indices throughout.")
    tidy = [" ".join(unicodedata.normalize("NFKC", cell).casefold().split()) for cell in cells]
    names, indices = np.unique(tidy, return_inverse=True)
    return indices, tuple(names.tolist())
