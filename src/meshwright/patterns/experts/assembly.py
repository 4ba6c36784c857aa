"""Writing the operation `experts` in place of the operations that a recogniser has found."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from meshwright.ir.experts import Role, experts_op
from meshwright.ir.graph import Op, Value
from meshwright.patterns.experts.core import in_layout, with_leading
from meshwright.patterns.experts.surroundings import Written
from meshwright.patterns.factors import Factors, Layout, flat, leaves


class Laid(NamedTuple):
    value: Value
    layout: Layout


class Mixture(NamedTuple):
    tokens: Layout
    expert: Factors
    operands: Sequence[Laid]
    one_token: Callable[..., Any]
    choices: int

    def active(self, written: Written, live: Laid) -> Value:
        """From a value that is not zero where a token goes to an expert."""
        lead = (*self.tokens, self.expert)

        def anywhere(array: Any) -> list[Any]:
            spread = with_leading(array != 0, live.layout, lead)
            features = range(len(lead), spread.ndim)
            return [spread.any(tuple(features)) if features else spread]

        return written.call(anywhere, live.value)[0]

    def chosen(self, written: Written, indices: Laid, column: int) -> Value:
        """The same from a column of indices, whose other dims have the layout."""
        (expert,) = self.expert

        def one_hot(array: Any) -> list[Any]:
            ids = array[..., column].astype(jnp.int32).clip(0, expert.size - 1)
            spread = with_leading(ids, indices.layout, self.tokens)
            return [spread[..., None] == jnp.arange(expert.size)]

        return written.call(one_hot, indices.value)[0]

    def ops(self, written: Written, active: Value, result: Laid) -> list[Op]:
        """All that has been written, and then the mixture, whose value is `result`."""
        operands = [self._operand(written, each) for each in self.operands]
        op = experts_op(written.like, active, operands, self.one_token, self.choices)
        (made,) = written.call(
            lambda x: [in_layout(x, self.tokens, result.layout)], *written.add(op)
        )
        return written.ending_in(made, result.value)

    def _operand(self, written: Written, operand: Laid) -> tuple[Role, Value]:
        own = set(flat(operand.layout))
        by_token, by_expert = (
            not own.isdisjoint(x) for x in (flat(self.tokens), leaves(self.expert))
        )
        roles: Sequence[Role] = ("shared", "token", "stack", "pair")
        lead = (self.expert,) * by_expert + self.tokens * by_token
        (value,) = written.call(lambda x: [with_leading(x, operand.layout, lead)], operand.value)
        return roles[by_token + 2 * by_expert], value


def token_dims(layout: Layout, tokens: Factors) -> Layout:
    """The dims of a layout, with only these factors."""
    own = (tuple(x for x in leaves(dim) if x in leaves(tokens)) for dim in layout)
    return tuple(dim for dim in own if dim)
