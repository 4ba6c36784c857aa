"""Batch-dim rules for one operation: whether it keeps rows apart, reduces them or mixes them."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from meshwright.ir.graph import Op, Value
from meshwright.ir.ops.dims import Dims
from meshwright.ir.ops.linearity import Form
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import dims_of, form_after, record_of
from meshwright.sharding.placement import is_key

NOT_LINEAR = "the loss is not linear in its sums over rows"
FLOWS_BACK = "a sum over rows flows back into the rows, as in batch normalisation"
TWO_DIMS = "a value has rows on two axes, as in a contrastive loss"
MOVED = "rows are moved, picked or combined with other rows"
UNKNOWN = "an operation is unknown: if it treats each row by itself, wrap its call in mw.rowwise"
POSITION = "a row's position in the batch is used as a number"


@dataclasses.dataclass(frozen=True)
class Fact:
    """What is known of one value."""

    dim: int | None = None
    """The dim with rows. Its size is a multiple of the row count."""
    inner: int | None = None
    """How many neighbours along that dim belong to one row; `None` if all rows are alike."""
    form: Form = Form.FIXED
    learned: bool = False
    """Whether it depends on what differs between micro-batches or has a gradient."""
    counted: bool = False
    """Whether it depends on the row count, or on a sum over the whole batch that is not learned."""
    position: frozenset[int] | None = None
    """The columns (of the last dim) that count along `dim`. If it is empty, every element."""
    never: bool = False
    """Whether it is the test `position < 0` that JAX puts before every index."""
    mixed: str | None = None
    """Why micro-batches would not give the whole batch's value."""


def because(reason: str, op: Op) -> str:
    return f"{reason} ({op.name} at {op.line})" if op.line else f"{reason} ({op.name})"


def constant_fact(value: Value, dim: int | None) -> Fact:
    if dim is None:
        zero = value.size == 1 and not is_key(value) and not np.asarray(value.data).any()
        return Fact(form=Form.ZERO if zero else Form.FIXED)
    data = np.moveaxis(np.asarray(value.data), dim, -1)
    if (data == data[..., :1]).all():
        return Fact(dim, form=Form.FIXED if data.any() else Form.ZERO)
    if (data == np.arange(data.shape[-1])).all():
        return Fact(dim, position=frozenset())
    return Fact(dim, mixed="the loss builds a constant that differs from row to row")


def after(op: Op, facts: Sequence[Fact], out_dims: Sequence[int | None], rows: int) -> list[Fact]:
    """The facts of the outputs of an operation without bodies, given their row dims."""
    if op.name in ("optimization_barrier", "device_put"):
        return list(facts)
    if op.name == "select_n" and (facts[0].never or facts[0].form is Form.ZERO):
        return [facts[1]]
    if op.name == "raise_error":  # It never returns.
        return [Fact(dim, form=Form.ZERO) for dim in out_dims]
    base = Fact(
        learned=any(fact.learned for fact in facts),
        counted=any(fact.counted for fact in facts),
        mixed=next((fact.mixed for fact in facts if fact.mixed), None),
    )
    if op.name == "steer" and (facts[0].form.fixed or facts[0].form is Form.MAX):
        return [base]
    if all(dim is None for dim in (*out_dims, *(fact.dim for fact in facts))):
        forms = [fact.form for fact in facts]
        form = _any_or_all(op, forms) or form_after(op, forms)
        mixed = base.mixed or (because(NOT_LINEAR, op) if form is Form.OTHER else None)
        return [dataclasses.replace(base, form=form, mixed=mixed)] * len(out_dims)
    results = []
    for out, dim in zip(op.outputs, out_dims, strict=True):
        found = _with_rows(op, facts, out_dims, out, dim, rows)
        if isinstance(found, str):
            inner = None if dim is None else max(out.shape[dim] // rows, 1)
            form = Form.OTHER if dim is None else Form.FIXED
            found = Fact(dim, inner, form, mixed=because(found, op))
        elif not all(fact.form.fixed for fact in facts):
            found = dataclasses.replace(found, mixed=because(FLOWS_BACK, op))
        mixed = base.mixed or found.mixed
        results.append(
            dataclasses.replace(found, learned=base.learned, counted=base.counted, mixed=mixed)
        )
    return results


def _any_or_all(op: Op, forms: Sequence[Form]) -> Form | None:
    """The form of a test that holds if it does in any micro-batch (`MAX`), or in all (`MIN`)."""
    falls = {"not": (0,), "gt": (1,), "ge": (1,), "lt": (0,), "le": (0,), "or": (), "and": ()}
    varying = [(i, form) for i, form in enumerate(forms) if not form.fixed]
    if op.name not in falls or op.outputs[0].dtype != bool or not varying:
        return None
    opposite = {Form.MAX: Form.MIN, Form.MIN: Form.MAX}
    found = {opposite.get(form) if i in falls[op.name] else form for i, form in varying}
    if len(varying) > 1:
        return found.pop() if found == {{"or": Form.MAX, "and": Form.MIN}.get(op.name, 0)} else None
    return found.pop() if found <= opposite.keys() else None


def _with_rows(
    op: Op,
    facts: Sequence[Fact],
    out_dims: Sequence[int | None],
    out: Value,
    dim: int | None,
    rows: int,
) -> Fact | str:
    """The fact of one output of an operation on rows, or the reason why it mixes them."""
    if op.name == "iota" and dim == op.params["dimension"]:
        return Fact(dim, position=frozenset())
    if op.name == "rowwise":
        return _vouched(op, facts, out, dim, rows)
    if op.name == "tile" and dim is not None and facts[0].dim is None:  # A copy for each row.
        inner = op.inputs[0].shape[dim]
        return MOVED if out.shape[dim] % (rows * inner) else Fact(dim, inner if inner > 1 else None)
    if (rule := dims_of(op)) is None:
        return UNKNOWN
    position = None
    if any(fact.position is not None or fact.never for fact in facts):
        if op.name == "lt" and facts[0].position == frozenset() and facts[1].form is Form.ZERO:
            return Fact(dim, never=True)
        if (own_rows := _indexing_own_rows(op, facts, rule)) is not None:
            rule = own_rows
        elif (position := _position(op, facts, dim)) is None:
            return POSITION
    if op.name == "reshape":
        inner = _reshaped(op, facts[0], dim, rows)
        return inner if isinstance(inner, str) else Fact(dim, inner, position=position)
    if dim is not None and (copies := _whole_copies(op, facts, dim, rows)):
        return copies

    sides = [*zip(rule.inputs, (f.dim for f in facts), strict=True)]
    sides += zip(rule.outputs, out_dims, strict=True)
    label, *others = {labels[i] for labels, i in sides if i is not None}
    inners = {fact.inner for fact in facts} - {None}
    if (
        others
        or label is None
        or len(inners) > 1
        or any(i is None and label in s for s, i in sides)
    ):
        return MOVED
    if dim is None:
        return _reduced(op, facts, rule)
    if op.name in ("random_bits", "random_split") and facts[0].dim is None:
        return Fact(dim, out.shape[dim] // rows)
    return Fact(dim, next(iter(inners), None), position=position)


def _vouched(op: Op, facts: Sequence[Fact], out: Value, dim: int | None, rows: int) -> Fact | str:
    """A result's rows lie as those of an input of the same length do, or else each in one piece."""
    if dim is None:
        return "a result of mw.rowwise has no rows: sum outside it, and wrap a whole custom_vjp"
    if any(fact.position is not None or fact.never for fact in facts):
        return POSITION
    pairs = zip(op.inputs, facts, strict=True)
    given = {(v.shape[f.dim], f.inner) for v, f in pairs if f.dim is not None and f.inner}
    if all(size == rows * inner for size, inner in given):
        return Fact(dim, out.shape[dim] // rows)
    (size, inner), *others = given
    return Fact(dim, inner) if size == out.shape[dim] and not others else MOVED


def _whole_copies(op: Op, facts: Sequence[Fact], dim: int, rows: int) -> Fact | None:
    """The fact where arrays that each hold all the rows are joined along them, or parted again.

    A preference or Siamese loss does so to call the model once for both sides of its pairs.
    """
    if op.name == "slice":
        along = not op.params["strides"] or op.params["strides"][dim] == 1
        places = [op.params["start_indices"][dim]]
    else:
        key = {"concatenate": "dimension", "split": "axis"}.get(op.name)
        along, places = (
            (op.name == "tile" and op.params["reps"][dim] > 1)
            or (key is not None and op.params[key] == dim),
            [],
        )
    inners = {fact.inner for fact in facts if fact.inner is not None}
    if not along or len(inners) > 1 or any(f.dim != dim or f.position is not None for f in facts):
        return None
    places += (value.shape[dim] for value in (*op.inputs, *op.outputs))
    inner = next(iter(inners), math.gcd(*places) // rows)
    if not inner or any(place % (rows * inner) for place in places):
        return None
    return Fact(dim, inner if inners or len(facts) > 1 else None)


def _reduced(op: Op, facts: Sequence[Fact], rule: Dims) -> Fact | str:
    forms = {"sum": Form.LINEAR, "max": Form.MAX, "min": Form.MIN}
    if rule.reduce not in forms or (
        record_of(op).kind is Kind.SCATTER and facts[0].form is not Form.ZERO
    ):
        return "rows are reduced by something other than a sum"
    return Fact(form=forms[rule.reduce])


def _reshaped(op: Op, fact: Fact, dim: int | None, rows: int) -> int | str | None:
    """The new `inner`: consecutive rows must stay the same distance apart in memory."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    scattered = "a reshape spreads the rows over several axes"
    if fact.dim is None or dim is None or op.params["dimensions"] is not None:
        return scattered
    if fact.inner is None:
        return None
    inner, rest = divmod(
        fact.inner * math.prod(before[fact.dim + 1 :]), math.prod(after[dim + 1 :]) or 1
    )
    return scattered if rest or not inner or after[dim] % (rows * inner) else int(inner)


def _position(op: Op, facts: Sequence[Fact], dim: int | None) -> frozenset[int] | None:
    """Follow a position through the steps by which JAX builds the indices of `x[arange(n), y]`."""
    if dim is None or any(fact.never for fact in facts):
        return None
    out = op.outputs[0]
    if op.name == "concatenate" and op.params["dimension"] == out.ndim - 1:
        if all(v.shape[-1] == 1 and not f.position for v, f in zip(op.inputs, facts, strict=True)):
            return frozenset(i for i, fact in enumerate(facts) if fact.position is not None)
    elif op.name in ("add", "mul"):  # As `arange` writes a start of 0 and a step of 1.
        for fact, other in zip(facts, op.inputs[::-1], strict=True):
            if other.constant and not other.shape and other.data == (op.name == "mul"):
                return fact.position
    elif op.name in ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "copy"):
        (fact,), (value,) = facts, op.inputs
        same_size = fact.dim is not None and value.shape[fact.dim] == out.shape[dim]
        if same_size and (not fact.position or value.shape == out.shape):
            return fact.position
    return None


def _indexing_own_rows(op: Op, facts: Sequence[Fact], rule: Dims) -> Dims | None:
    """The labels of a gather or scatter in which each row indexes itself, if this is one."""
    if op.name != "gather" and record_of(op).kind is not Kind.SCATTER:
        return None
    operand, indices, *rest = facts
    if operand.dim is None or indices.dim is None or indices.position is None:
        return None
    numbers = op.params["dimension_numbers"]
    if op.name == "gather":
        indexed, dropped = numbers.start_index_map, numbers.collapsed_slice_dims
    else:
        indexed, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
    counted = [indexed[i] for i in indices.position or range(len(indexed))]
    if (
        counted != [operand.dim]
        or operand.dim not in dropped
        or op.inputs[0].shape[operand.dim] != op.inputs[1].shape[indices.dim]
        or any(fact.position is not None for fact in (operand, *rest))
    ):
        return None
    own = rule.inputs[1][indices.dim]
    labels = tuple(own if i == operand.dim else label for i, label in enumerate(rule.inputs[0]))
    return Dims((labels, *rule.inputs[1:]), rule.outputs if op.name == "gather" else (labels,))
