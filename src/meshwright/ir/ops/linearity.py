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


def form_after(op: Op, forms: Sequence[Form]) -> Form:
    """The form of the outputs of an operation that neither reads nor writes rows."""
    linear = _LINEAR_IN[op.name](op, forms) if op.name in _LINEAR_IN else ()
    if not all(form.fixed for i, form in enumerate(forms) if i not in linear):
        return Form.OTHER
    return join([forms[i] for i in linear]) if linear else Form.FIXED


def _all(op: Op, forms: Sequence[Form]) -> Sequence[int]:
    return range(len(forms))


def _one_factor(op: Op, forms: Sequence[Form]) -> Sequence[int]:
    return [i for i, form in enumerate(forms) if not form.fixed][:1]


def _convert(op: Op, forms: Sequence[Form]) -> Sequence[int]:
    before, after = op.inputs[0].dtype, op.outputs[0].dtype
    exact = is_inexact(op.outputs[0]) or all(np.issubdtype(t, np.integer) for t in (before, after))
    return [0] if exact or forms[0].fixed else []


# The inputs in which each primitive is linear, while its other inputs are held fixed.
_LINEAR_IN: dict[str, Callable[[Op, Sequence[Form]], Sequence[int]]] = {
    **dict.fromkeys(
        """add add_any broadcast_in_dim concatenate copy cumsum name neg pad reduce_sum reshape rev
        sharding_constraint slice split squeeze stack stop_gradient sub tile transpose
        unstack""".split(),  # noqa: SIM905
        _all,
    ),
    **dict.fromkeys(("mul", "dot_general", "conv_general_dilated"), _one_factor),
    **dict.fromkeys(("gather", "dynamic_slice"), lambda op, forms: [0]),
    **dict.fromkeys(("scatter", "scatter-add"), lambda op, forms: [0, 2]),
    "convert_element_type": _convert,
    "div": lambda op, forms: [0] if is_inexact(op.outputs[0]) and not forms[0].fixed else [],
    "dynamic_update_slice": lambda op, forms: [0, 1],
    "select_n": lambda op, forms: range(1, len(forms)),
}
