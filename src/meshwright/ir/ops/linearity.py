"""Linearity analysis: whether a value is linear in the sums over rows that precede it.

Gradient accumulation is exact where the loss is.
"""

import enum
from collections.abc import Callable, Sequence

import numpy as np

from meshwright.frontends.base import is_inexact
from meshwright.ir.graph import Op


class Form(enum.Enum):
    ZERO = enum.auto()
    FIXED = enum.auto()
    """Does not depend on them."""
    LINEAR = enum.auto()
    """The whole batch's value is the sum of the micro-batches'."""
    AFFINE = enum.auto()
    """Linear, plus something fixed."""
    MAX = enum.auto()
    MIN = enum.auto()
    OTHER = enum.auto()

    @property
    def fixed(self) -> bool:
        return self in (Form.ZERO, Form.FIXED)


def join(forms: Sequence[Form]) -> Form:
    """The form of a sum of values, or of a choice between them."""
    found = set(forms) - {Form.ZERO}
    if not found:
        return Form.ZERO
    if not found <= {Form.FIXED, Form.LINEAR, Form.AFFINE}:
        return Form.OTHER
    return found.pop() if len(found) == 1 else Form.AFFINE


def every(op: Op, forms: Sequence[Form]) -> Sequence[int]:
    return range(len(forms))


def one_factor(op: Op, forms: Sequence[Form]) -> Sequence[int]:
    return [i for i, form in enumerate(forms) if not form.fixed][:1]


def convert(op: Op, forms: Sequence[Form]) -> Sequence[int]:
    before, after = op.inputs[0].dtype, op.outputs[0].dtype
    exact = is_inexact(op.outputs[0]) or all(np.issubdtype(t, np.integer) for t in (before, after))
    return [0] if exact or forms[0].fixed else []


def numerator(op: Op, forms: Sequence[Form]) -> Sequence[int]:
    return [0] if is_inexact(op.outputs[0]) and not forms[0].fixed else []


def cases(op: Op, forms: Sequence[Form]) -> Sequence[int]:
    return range(1, len(forms))


def at(*positions: int) -> Callable[[Op, Sequence[Form]], Sequence[int]]:
    return lambda op, forms: positions
