"""Lanes that multiply by constants with shifts and adds, for weights that are whole numbers with few signed digits."""

import numpy as np
from amaranth import Shape, Value

from bittrue.graphs.ops import Array
from bittrue.hdl.arithmetic import Factor, Pipeline, add_trees, tree_depth


class ShiftAdd:
    """`weights` has a column for each lane, in its last axis. A lane adds one shifted copy of its value for each digit.

    Its user puts the `fields` of the present weights into the pipeline. They have the other axes of `weights`.
    """

    def __init__(self, weights: Array) -> None:
        planes = signed_digits(weights)
        self.lanes = [
            [Factor(f"lane{lane}_digit{k}", plane[..., lane]) for k, plane in enumerate(planes)]
            for lane in range(weights.shape[-1])
        ]
        self.fields = {name: a for lane in self.lanes for digit in lane for name, a in digit.fields.items()}
        self.steps = 1 + tree_depth(len(planes))

    def apply(self, pipe: Pipeline, values: list[Value], shape: Shape) -> list[Value]:
        """Each lane's product, `steps` later. It is right in the bits of `shape`, which must hold the final sum."""
        lanes = zip(self.lanes, values, strict=True)
        pipe.step(shape, **{digit.name: digit.apply(pipe, value) for lane, value in lanes for digit in lane})
        return add_trees(pipe, [[pipe[digit.name] for digit in lane] for lane in self.lanes], shape)

    def logic(self, bits: int) -> dict[str, int]:
        """For the estimate, with values of so many bits."""
        digits = [tuple(digit.fields.values()) for lane in self.lanes for digit in lane]
        sizes = [(int(shifts.max()), bool(signs.min() < 0)) for shifts, signs in digits if signs.any()]
        return {
            "lut": sum((bits + shift) * ((shift.bit_length() + 1) // 2 + negates) for shift, negates in sizes),
            "adders": sum(bits + shift + 1 for shift, _ in sizes),
        }


def signed_digits(weights: Array) -> list[Array]:
    """The fewest arrays of signed powers of two and zeros that add up to `weights`, and at least one."""
    rest = weights.astype(np.int64)
    planes: list[Array] = []
    while rest.any() or not planes:
        nearest = np.frexp(1.5 * np.abs(rest) - 0.25)[1].astype(np.int64) - 1
        planes.append(np.sign(rest) << nearest.clip(min=0))
        rest = rest - planes[-1]
    return planes
