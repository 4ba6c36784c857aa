"""Reading a formula as standard attention: a scale, a soft cap, a mask, a softmax, the values."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from meshwright.patterns.factors import flat
from meshwright.patterns.formula import Formula, Node

_MASKED = -1e4


class Unusual(Exception):
    """How an attention differs from the standard one."""


@dataclasses.dataclass(frozen=True)
class Standard:
    value: Node
    masked: Node
    """What the softmax reads. With scores of zero, it is zero just where a key is visible."""
    scale: float
    cap: float | None
    """The scores are `cap * tanh(scale * q @ k / cap)`."""


def read_standard(formula: Formula) -> Standard:
    """Raises `Unusual` for any other."""
    (mixture,), result = formula.mixtures, _uncast(formula.results[0])
    weights, value = mixture.args
    if any(node.kind == "draw" for node in formula.nodes):
        raise Unusual("it has dropout on its weights")
    weights, zeroed = _unzeroed(formula, weights)
    if result is not mixture and result.name == "div" and _uncast(result.args[0]) is mixture:
        exponentials, total = weights, _uncast(result.args[1])
    elif result is mixture and weights.name == "div":
        exponentials, total = map(_uncast, weights.args)
    else:
        raise Unusual("its weights are not a plain softmax")
    terms, unsummed = _unzeroed(formula, total.args[0] if total.args else total)
    normalised = total.name == "reduce_sum" and terms is exponentials
    sliced = any(factor.within for node in (mixture, total) for factor in flat(node.layout))
    if sliced or not normalised or exponentials.name != "exp" or formula.query is None:
        raise Unusual("its weights are not a plain softmax")
    shifted = _uncast(exponentials.args[0])
    if shifted.name != "sub" or formula.inner in shifted.args[1].varies:
        raise Unusual("its weights are not a plain softmax")
    scale, cap, tests = _read_scores(formula, shifted.args[0])
    if not {zeroed, unsummed} <= {None, *tests}:
        raise Unusual("its weights are changed after the softmax")
    return Standard(value, shifted.args[0], scale, cap)


def _unzeroed(formula: Formula, node: Node) -> tuple[Node, Node | None]:
    """Zeroing masked weights changes only the queries that see no key. Also returns that mask."""
    node = _uncast(node)
    if node.name == "select_n" and node.args[1].number == 0:
        return _uncast(node.args[2]), _uncast(node.args[0])
    if node.name == "mul" and node.args[0] in formula.from_scores:
        return _uncast(node.args[0]), _uncast(node.args[1])
    return node, None


def _read_scores(formula: Formula, node: Node) -> tuple[float, float | None, list[Node]]:
    """The scale, the cap, and the tests of the masks that are applied by `where`."""
    if (node := _uncast(node)) is formula.scores:
        return 1.0, None, []
    own = [i for i, arg in enumerate(node.args) if arg in formula.from_scores]
    if node.kind != "map" or len(own) != 1:
        raise Unusual("its scores are more than scaled, capped and masked")
    (at,), others = own, [arg for i, arg in enumerate(node.args) if i not in own]
    scale, cap, tests = _read_scores(formula, node.args[at])
    number = others[-1].number if others else None
    if number is not None and number > 0 and (node.name, at) in _SCALINGS:
        number = 1 / number if node.name == "div" else number
        return scale * number, cap and cap * number, tests
    if node.name == "tanh" and cap is None:
        if not any(x.name in ("select_n", "add") for x in _chain(formula, node)):
            return scale, 1.0, tests
    elif node.name == "select_n" and at and len(others) == 2 and _is_low(number):
        return scale, cap, [*tests, _uncast(others[0])] if at == 2 else tests
    elif (node.name == "max" and _is_low(number)) or (node.name == "add" and _is_mask(others[0])):
        return scale, cap, tests
    raise Unusual("it has a bias, or does more to its scores than scale, cap and mask them")


_SCALINGS = {("mul", 0), ("mul", 1), ("div", 0)}


def _chain(formula: Formula, node: Node) -> list[Node]:
    before = (arg for arg in node.args if arg in formula.from_scores)
    return [node, *(x for arg in before for x in _chain(formula, arg))]


def _is_low(number: float | None) -> bool:
    # In bfloat16, -10,000 is -9,984.
    return number is not None and number <= 0.99 * _MASKED


def _is_mask(node: Node) -> bool:
    """Whether a term is meant to be zero or very low. The kernel checks that as it runs."""
    node = _uncast(node)
    if node.number is not None:
        return node.number == 0 or _is_low(node.number)
    if node.kind == "operand" and node.value.constant:
        data = np.asarray(node.value.data)
        return bool(((data == 0) | (data <= 0.99 * _MASKED)).all())
    if node.name == "mul":
        return any(arg.number is not None and _is_low(-abs(arg.number)) for arg in node.args)
    terms = node.args[1:] if node.name == "select_n" else node.args
    return node.name in ("select_n", "add", "min") and all(map(_is_mask, terms))


def _uncast(node: Node) -> Node:
    """What a node is a copy of, perhaps in another floating-point type."""
    while node.name in ("convert_element_type", "copy", "name") and _is_float(node):
        node = node.args[0]
    return node


def _is_float(node: Node) -> bool:
    return bool(jnp.issubdtype(node.value.dtype, jnp.floating))
