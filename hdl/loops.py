"""Nested loops as counters, and addresses that follow them without a multiplier."""

from collections.abc import Sequence

from amaranth import Cat, Const, Module, Mux, Signal, Value

from bittrue.hdl.arithmetic import add_modulo, named, update


class Loops:
    """Loops of `counts` turns, outermost first. They take one step in each cycle with `advance`, and never end."""

    def __init__(self, m: Module, counts: Sequence[int], advance: Value, name: str) -> None:
        self.m, self.counts, self.advance = m, counts, named(m, advance, f"{name}_advance")
        self.last = [Signal(name=f"{name}_last{k}") if n > 1 else Const(1) for k, n in enumerate(counts)]
        for level, count in enumerate(counts):
            if count > 1:
                turn, last = Signal(range(count), name=f"{name}_turn{level}"), self.last[level]
                step = named(m, self.advance & self.ending(level + 1), f"{name}_step{level}")
                update(m, turn, step, Mux(last, 0, turn + 1))
                update(m, last, step, turn == count - 2)

    def ending(self, level: int = 0) -> Value:
        """Whether the loop at `level`, with all those inside it, is at its last step."""
        flags = [last for last in self.last[level:] if isinstance(last, Signal)]
        return Cat(flags).all() if flags else Const(1)

    def changes(self, strides: Sequence[int], period: int = 0) -> list[int]:
        """How sum(stride * turn) + period * rounds changes: when all loops start again, then when each one turns."""
        spans = [stride * (count - 1) for stride, count in zip(strides, self.counts, strict=True)]
        return [stride - sum(spans[level:]) for level, stride in enumerate([period, *strides])]

    def select(self, changes: Sequence[int]) -> Value:
        """Of one value for each kind of step, in the order of `changes`, the one for the coming step."""
        chosen = Const(changes[0])
        for last, change in zip(self.last, changes[1:], strict=True):
            if isinstance(last, Signal) and not (isinstance(chosen, Const) and chosen.value == change):
                chosen = Mux(last, chosen, change)
        return chosen

    def track(self, strides: Sequence[int], name: str, start: int = 0) -> Signal:
        """A register that holds start + sum(stride * turn). No stride is negative."""
        end = start - self.changes(strides)[0]
        value = Signal(range(start, max(end, 1) + 1), init=start, name=name)
        update(self.m, value, self.advance, value + self.select(self.changes(strides)))
        return value

    def track_modulo(
        self, strides: Sequence[int], period: int, start: int, modulus: int, name: str
    ) -> tuple[Signal, Value]:
        """The same, with `period` added each round, in a ring of any size; and whether the coming step wraps round."""
        value = Signal(range(modulus), init=start % modulus, name=name)
        change = self.select([c % modulus for c in self.changes(strides, period)])
        following, wraps = add_modulo(self.m, value, change, modulus)
        update(self.m, value, self.advance, following)
        return value, wraps

    def track_ring(
        self, strides: Sequence[int], period: int, start: int, banks: int, words: int, name: str
    ) -> tuple[Signal, Value]:
        """The same for an address in a ring of `banks` x `words` (a power of two), as its word and its bank."""
        changes = self.changes(strides, period)
        word = Signal(range(words), init=start // banks % words, name=f"{name}_word")
        following = named(self.m, word + self.select([c // banks % words for c in changes]), f"{name}_next_word")
        bank = Const(start % banks)
        if any(change % banks for change, count in zip(changes, [2, *self.counts], strict=True) if count > 1):
            bank, carry = self.track_modulo(strides, period, start, banks, f"{name}_bank")
            following = Mux(carry, following + 1, following)
        update(self.m, word, self.advance, following)
        return word, bank
