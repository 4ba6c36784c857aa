"""The static sizes of routing: how many tokens travel in a round, and how many run in a block."""

import dataclasses
import math
from collections.abc import Collection

from meshwright.ir import bodies
from meshwright.ir.experts import EXPERTS, expert_body, expert_count, token_count
from meshwright.ir.graph import Graph, Op, Value

SLACK = 1.25
"""Buffers hold this many times the tokens of even routing. Any more take another round."""

KEPT, COMPUTED = 1.4, 1.15
"""As a rule, the rows that keep residuals and those that run, for each routed token."""

# So that routing which is all but even needs no further block.
_MARGIN = 1.06
# What a block costs besides its matmuls, in tokens: its expert's weights and gradients move.
_OVERHEAD = {"cpu": 16, "gpu": 500, "tpu": 500}
_FEWEST_BLOCKS = 3


@dataclasses.dataclass(frozen=True)
class Dispatch:
    devices: int
    experts: int
    """On each device."""
    capacity: int
    """The most tokens that a device sends to another in one round."""
    block: int
    kept: int
    """How many blocks keep their residuals. The backward pass computes any others again."""

    @classmethod
    def of(cls, op: Op, devices: int, platform: str) -> "Dispatch":
        """For a device with the tokens of `op`. Blocks balance padding against overhead."""
        tokens, experts = token_count(op), expert_count(op) // devices
        load = tokens * op.params["choices"] / experts
        blocks = max(round(math.sqrt(load / (2 * _OVERHEAD[platform]))), _FEWEST_BLOCKS)
        block = math.ceil(load * _MARGIN / blocks)
        block += -block % 8 * (block > 128)
        capacity = math.ceil(tokens * sent_share(op, devices))
        kept = experts * math.ceil(load * SLACK / block)
        return cls(devices, experts, capacity, block, kept)


def sent_share(op: Op, devices: int) -> float:
    """The part of a device's tokens for which it has room in a round to one other device."""
    return min(SLACK * int(op.params["choices"]) / devices, 1.0)


def with_dispatch(graph: Graph, trained: Collection[Value], devices: int, platform: str) -> Graph:
    """The graph with a `dispatch` in each mixture's `params`, and bodies that take one block."""
    if all(op.name != EXPERTS for op in graph.walk()):
        return graph
    varied = bodies.varied(graph, trained)

    def rewrite(op: Op) -> Op:
        if op.name != EXPERTS:
            return op.replace(bodies=tuple(map(walk, op.bodies))) if op.bodies else op
        # In another mode, the loss may have a mixture that the plan was not checked against.
        sharing = devices if expert_count(op) % devices == 0 else 1
        dispatch = Dispatch.of(op, sharing, platform)
        wrt = tuple(i for i, value in enumerate(op.inputs[1:]) if value in varied)
        params = {**op.params, "dispatch": dispatch, "wrt": wrt}
        return op.replace(params=params, bodies=(expert_body(op, dispatch.block),))

    def walk(graph: Graph) -> Graph:
        return Graph(graph.inputs, tuple(map(rewrite, graph.ops)), graph.outputs)

    return walk(graph)
