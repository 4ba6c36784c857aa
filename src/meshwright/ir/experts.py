"""The operation `experts`: a mixture of experts, however the model wrote it.

    result[t] = the sum of expert(e, t) over the experts e for which active[t, e] holds

Its first input is `active`, as `[*tokens, experts]`. Its body is one expert, on as many rows as the
tokens make choices. `params["roles"]` says what each of the other inputs is:

| role | shape | the body takes |
| --- | --- | --- |
| token | `[*tokens, ...]` | `[rows, ...]` |
| pair | `[experts, *tokens, ...]`, such as the gates | `[rows, ...]` |
| stack | `[experts, ...]`, such as the weights | `[...]` |
| shared | anything | all of it |

`params["choices"]` is how many experts a token has as a rule. Any number gives the right result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.trace import trace

EXPERTS = "experts"
Role = Literal["token", "pair", "stack", "shared"]
BY_ROW = ("token", "pair")


def experts_op(
    like: Op,
    active: Value,
    operands: Sequence[tuple[Role, Value]],
    one_token: Callable[..., Any],
    choices: int,
) -> Op:
    """`one_token` computes one expert for one token, from their parts of the operands."""
    roles, values = zip(*operands, strict=True)
    params = {"roles": roles, "choices": choices, "one_token": one_token}
    op = like.replace(name=EXPERTS, inputs=(active, *values), params=params, primitive=None)
    body = expert_body(op, token_count(op) * choices)
    (result,) = body.outputs
    output = Value((*active.shape[:-1], *result.shape[1:]), result.dtype)
    return op.replace(outputs=(output,), bodies=(body,))


def token_count(op: Op) -> int:
    return math.prod(op.inputs[0].shape[:-1])


def expert_count(op: Op) -> int:
    return int(op.inputs[0].shape[-1])


def stacks_of_experts(op: Op) -> list[int]:
    """The positions of an operation's inputs that have one entry for each expert."""
    roles = op.params["roles"] if op.name == EXPERTS else ()
    return [i for i, role in enumerate(roles, 1) if role == "stack"]


def expert_body(op: Op, rows: int) -> Graph:
    """One expert on so many rows."""
    (active, *values), roles = op.inputs, op.params["roles"]
    dropped = {"token": active.ndim - 1, "pair": active.ndim, "stack": 1, "shared": 0}
    inputs = [
        Value(
            (rows,) * (role in BY_ROW) + value.shape[dropped[role] :], value.dtype, weak=value.weak
        )
        for role, value in zip(roles, values, strict=True)
    ]
    mapped = jax.vmap(op.params["one_token"], [0 if role in BY_ROW else None for role in roles])
    return trace(lambda *args: [mapped(*args)], inputs, differentiable=True)


def as_rows(op: Op, args: Sequence[jax.Array]) -> list[jax.Array]:
    """The operation's arguments, with all the tokens on one dim."""
    count, rank = token_count(op), op.inputs[0].ndim - 1
    first = {"token": 0, "pair": 1}
    return [
        x.reshape(*x.shape[: first[role]], count, *x.shape[first[role] + rank :])
        if role in BY_ROW
        else x
        for role, x in zip(("token", *op.params["roles"]), map(jnp.asarray, args), strict=True)
    ]


def on_every_token(run: Callable[..., list[Any]], op: Op, args: list[Any]) -> list[Any]:
    """Its meaning, for where no plan routes the tokens: each expert in turn runs on all of them."""
    (active, *operands), roles = as_rows(op, args), op.params["roles"]
    body = expert_body(op, len(active))
    own = {i: x for i, x in enumerate(operands) if roles[i] in ("pair", "stack")}

    def add(total: jax.Array, expert: Any) -> tuple[jax.Array, None]:
        (result,) = run(body, [expert[1].get(*each) for each in enumerate(operands)])
        return total + jnp.where(lax.broadcast_in_dim(expert[0], total.shape, [0]), result, 0), None

    (result,) = body.outputs
    total, _ = lax.scan(add, jnp.zeros(result.shape, result.dtype), (active.T, own))
    return [total.reshape(op.outputs[0].shape)]
