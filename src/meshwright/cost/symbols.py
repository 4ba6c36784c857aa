"""Symbolic dims: SymPy symbols and assumptions as JAX's shape-polymorphic dimensions."""

import ast
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import sympy

from meshwright.errors import Error, listing
from meshwright.formulas import for_jax, names_in, parse
from meshwright.spec import Spec

# For each comparison, the relation that it becomes and what is added to its right side.
_RELATIONS: dict[type, tuple[Any, int]] = {
    ast.LtE: (sympy.Le, 0),
    ast.Lt: (sympy.Le, -1),
    ast.GtE: (sympy.Ge, 0),
    ast.Gt: (sympy.Ge, 1),
    ast.Eq: (sympy.Eq, 0),
}


@dataclasses.dataclass(frozen=True)
class Fact:
    """Something that the formulas rely on."""

    relation: Any
    text: str


def read_facts(assume: str | Iterable[str], names: set[str]) -> tuple[tuple[Fact, ...], Any]:
    """The facts in `assume`, and the scope in which JAX knows them."""
    facts, constraints = [], []
    for text in [assume] if isinstance(assume, str) else assume:
        if not isinstance(text, str):
            raise TypeError(f"assume holds strings such as 's <= 1024', not {text!r}.")
        for left, (kind, shift), right in _comparisons(text):
            first, second = parse(ast.unparse(left)), parse(ast.unparse(right)) + shift
            if unknown := sorted(names_in(first).union(names_in(second)) - names):
                raise Error(
                    f"The assumption '{text}' speaks of {listing(unknown)}, which is no symbol of "
                    f"the inputs or of init. The symbols are {listing(sorted(names), 12)}."
                )
            facts.append(Fact(kind(first, second), f"the assumption '{text}'"))
            constraints.append(f"{_side(left, first)} {kind.rel_op} {for_jax(second)}")
    try:
        return tuple(facts), _scope(tuple(constraints))
    except (ValueError, NotImplementedError) as error:
        raise Error(
            f"JAX cannot use the assumptions {listing(constraints)}: {error}\n"
            "Remove any that contradict others, and keep sums off the left of '=='."
        ) from None


def _comparisons(text: str) -> list[tuple[ast.expr, tuple[Any, int], ast.expr]]:
    with contextlib.suppress(SyntaxError, KeyError):
        if isinstance(tree := ast.parse(text.strip(), mode="eval").body, ast.Compare):
            pairs = itertools.pairwise([tree.left, *tree.comparators])
            return [
                (left, _RELATIONS[type(op)], right)
                for op, (left, right) in zip(tree.ops, pairs, strict=True)
            ]
    raise Error(
        f"The assumption '{text}' is not a comparison. Write it like 's <= 1024' or 'd % 8 == 0'."
    )


def _side(node: ast.expr, size: Any) -> str:
    """JAX uses a fact about a remainder only if it is written as one."""
    match node:
        case ast.BinOp(top, ast.Mod(), bottom) | ast.Call(ast.Name("mod"), [top, bottom]):
            return f"mod({', '.join(for_jax(parse(ast.unparse(x))) for x in (top, bottom))})"
    return for_jax(size)


# Analyses with the same facts share a scope, and so the traces that JAX has cached.
_scope = functools.lru_cache(maxsize=32)(jax.export.SymbolicScope)

# Part of the key of every `jit`, so that a trace made for analysis is never run.
_analysis = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def analysing(scope: Any) -> Iterator[None]:
    with _analysis(scope):
        yield


def is_analysing() -> bool:
    return _analysis.value is not None


def dimension(size: Any) -> Any:
    """A size as JAX takes it, during an analysis."""
    if isinstance(size, int):
        return size
    return jax.export.symbolic_shape(for_jax(size), scope=_analysis.value)[0]


def abstract(spec: Any) -> jax.ShapeDtypeStruct:
    """A `Spec` or an array as an argument to trace with, during an analysis."""
    shape = Spec(spec.shape).shape
    dtype = jax.dtypes.canonicalize_dtype(spec.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(tuple(map(dimension, shape)), dtype)
