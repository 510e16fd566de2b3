"""A constant matrix times a vector as shifts and additions, with the sums that outputs have in common made once."""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from bittrue.graphs.ops import Array

Term = tuple[int, int, int]
"""(node, shift, sign)"""
_Pattern = tuple[int, int, int, int]
"""(first node, second node, the second's shift less the first's, the product of their signs)"""
_INPUT_BITS = 8
"""Assumed, to weigh one adder against another."""
_NEARLY_BEST = 0.9


@dataclass(frozen=True, eq=False)
class Node:
    """The sum of its two `terms`, or an input if it has none. It is `weights` times the inputs, `depth` adders deep."""

    weights: Array
    terms: tuple[Term, ...] = ()
    depth: int = 0

    @cached_property
    def bits(self) -> float:
        return _INPUT_BITS + math.log2(max(int(abs(self.weights).sum()), 1))


class AdderGraph:
    """`outputs` has a term for each row of the matrix, or None for a row of zeros. The first `nodes` are the inputs."""

    def __init__(self, matrix: Array) -> None:
        self.nodes = [Node(row) for row in np.eye(matrix.shape[1], dtype=int).astype(object)]
        rows = [
            {(k, *digit) for k, weight in enumerate(row) for digit in _signed_digits(int(weight))} for row in matrix
        ]
        while self._share(rows):
            pass
        self.outputs = [self._total(row) for row in rows]

    def _add(self, first: Term, second: Term) -> Term:
        """A node for the sum, with the common shift and sign left outside it."""
        first, second = sorted((first, second), key=lambda term: -term[2])
        shift, sign = min(first[1], second[1]), first[2]
        terms = tuple((node, s - shift, g * sign) for node, s, g in (first, second))
        weights = sum(self.nodes[node].weights * (g << s) for node, s, g in terms)
        self.nodes.append(Node(np.asarray(weights), terms, 1 + max(self.nodes[node].depth for node, _, _ in terms)))
        return len(self.nodes) - 1, shift, sign

    def _share(self, rows: list[set[Term]]) -> bool:
        """Give a node to each of the pairs of terms that save the most bits, unless an earlier one took its terms."""
        places: dict[_Pattern, list[tuple[set[Term], Term, Term]]] = defaultdict(list)
        for row in rows:
            for a, b in combinations(sorted(row), 2):
                places[a[0], b[0], b[1] - a[1], a[2] * b[2]].append((row, a, b))
        savings = [((len(found) - 1) * self._overlap(p), p) for p, found in places.items() if len(found) > 1]
        best = 0.0
        for saving, pattern in sorted(savings, reverse=True):
            if saving <= _NEARLY_BEST * best:
                break
            found = []
            used: set[tuple[int, Term]] = set()
            for row, a, b in places[pattern]:
                if a in row and b in row and not used & (pair := {(id(row), a), (id(row), b)}):
                    found.append((row, a, b))
                    used |= pair
            if len(found) < (len(places[pattern]) if best else 2):
                continue
            best = best or saving
            node, _, sign = self._add(*found[0][1:])
            for row, a, b in found:
                row -= {a, b}
                row.add((node, min(a[1], b[1]), sign * a[2] * found[0][1][2]))
        return bool(best)

    def _overlap(self, pattern: _Pattern) -> float:
        """The bits that both terms have. The others need no adder."""
        first, second, shift, _ = pattern
        return min(self.nodes[first].bits, self.nodes[second].bits + shift) - max(shift, 0)

    def _total(self, row: set[Term]) -> Term | None:
        """Shallow terms first, and among them those of like size, which keeps the adders narrow."""

        def ranked(term: Term) -> tuple[int, float, Term]:
            node = self.nodes[term[0]]
            return node.depth, node.bits + term[1], term

        waiting = sorted(map(ranked, row))
        while len(waiting) > 1:
            heapq.heappush(waiting, ranked(self._add(heapq.heappop(waiting)[2], heapq.heappop(waiting)[2])))
        return waiting[0][2] if waiting else None


def _signed_digits(number: int) -> list[tuple[int, int]]:
    """The fewest (shift, sign) that add up to it."""
    digits, shift = [], 0
    while number:
        if number % 2:
            digits.append((shift, sign := 2 - number % 4))
            number -= sign
        number, shift = number // 2, shift + 1
    return digits
