"""The pass that gives recognised operations their kernels, and what it tells the user."""

import collections
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp

from meshwright.frontends.base import is_inexact
from meshwright.hardware.targets import Target
from meshwright.ir import bodies
from meshwright.ir.extract import extract, prune, without_unread
from meshwright.ir.graph import Graph, Op, Value, unique
from meshwright.ir.interpreter import Interpreter
from meshwright.ir.loss import LossGraph
from meshwright.ir.ops.dims import Dims
from meshwright.ir.trace import splice
from meshwright.kernels import sizes
from meshwright.kernels.kernel import Kernel, choose_kernel
from meshwright.patterns.formula import ATTENTION, CROSS_ENTROPY
from meshwright.patterns.fusing import Finding, Recognised, in_order, recognise
from meshwright.text.figures import human_bytes

_WORDS = {ATTENTION: "attention", CROSS_ENTROPY: "cross-entropy"}


def fuse(
    graph: Graph,
    trained: Collection[Value],
    target: Target,
    scale: float = 1,
    allowed: Callable[[Op], bool] = lambda op: True,
) -> Recognised:
    """The graph with a `kernel` in its operations' `params`. A batch is `scale` times its rows."""
    varied = bodies.varied(graph, trained)

    def accept(op: Op) -> Op | None:
        formula = op.params["formula"]
        wrt = tuple(i for i, value in enumerate(op.inputs) if value in varied)
        kernel = choose_kernel(formula, target, wrt)
        small = 4 * formula.scores.value.size * scale <= sizes.AS_WRITTEN_BYTES
        if (small and not kernel.library) or not allowed(op):
            return None
        # A loss's tiles are its recomputation.
        scopes = op.scopes if op.name == ATTENTION else ()
        return op.replace(params={**op.params, "kernel": kernel, "expected": ()}, scopes=scopes)

    return recognise(graph, accept)


def fused_loss(loss: LossGraph, target: Target) -> Recognised:
    """A whole batch's loss as the passes fuse it, to be priced."""
    trained = [loss.variables[path] for path in loss.trained]
    graph, findings = fuse(loss.graph, trained, target)
    return Recognised(
        with_expected_cotangents(graph, trained, Graph((), (), (loss.loss,))), findings
    )


def with_expected_cotangents(graph: Graph, unknown: Collection[Value], loss: Graph) -> Graph:
    """Give each cross-entropy its results' cotangents, where they follow from nothing `unknown`.

    They follow its operands, and `params["expected"]` says whose they are. `loss` computes the loss
    from values of `graph`, up to a factor.
    """
    fused = [op for op in graph.ops if op.name == CROSS_ENTROPY and op.params["kernel"].wrt]
    if not fused:
        return graph
    varying, ops = graph.reached(unknown), list(graph.ops)
    marked = any(value.row_dim is not None for value in graph.inputs)
    for op in fused:
        floats = [value for value in op.outputs if is_inexact(value)]
        # In float16 a cotangent underflows until the loss is scaled. Padding shows only in rows.
        narrow = any(value.dtype == jnp.float16 for value in op.inputs)
        if narrow or (marked and any(value.row_dim is None for value in floats)):
            continue
        if (found := _cotangents(graph, loss, floats)) and varying.isdisjoint(found.read()):
            dims, expected = op.params["dims"], tuple(map(op.outputs.index, floats))
            labels = (*dims.inputs, *(dims.outputs[i] for i in expected))
            params = {**op.params, "expected": expected, "dims": Dims(labels, dims.outputs)}
            new = op.replace(inputs=(*op.inputs, *found.outputs), params=params)
            ops[ops.index(op) : ops.index(op) + 1] = [*found.ops, new]
    return Graph(graph.inputs, in_order(ops), graph.outputs)


def _cotangents(graph: Graph, loss: Graph, values: Sequence[Value]) -> Graph | None:
    """The loss's derivative by `values`, as operations that read the other values of `graph`."""
    whole = Graph(graph.inputs, (*graph.ops, *loss.ops), loss.outputs)
    after = whole.reached(values)
    others = [value for value in (*graph.inputs, *graph.producers()) if value not in after]
    rest = without_unread(extract(whole, [*values, *others], loss.outputs))
    free = rest.read() - {*rest.inputs, *rest.producers()}
    opaque = any(op.primitive is None and not op.bodies for op in rest.walk())
    if opaque or not all(value.constant for value in free) or after.isdisjoint(loss.outputs):
        return None
    inputs = unique([*values, *rest.inputs])
    run = Interpreter().function(Graph(tuple(inputs), rest.ops, rest.outputs))

    def derivative(*args: jax.Array) -> Sequence[jax.Array]:
        own, others = args[: len(values)], args[len(values) :]
        return list(jax.grad(lambda own: run(*own, *others)[0])(own))

    return prune(splice(derivative, inputs))


def kernel_notes(findings: Sequence[Finding]) -> list[str]:
    """What was fused and how, and what was not and why."""
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for each in findings:
        counts[_describe(each)] += each.times
    return [f"{what} {_calls(count)}{how}." for (what, how), count in counts.items()]


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count} calls"


def _describe(finding: Finding) -> tuple[str, str]:
    if isinstance(op := finding.outcome, str):
        where = f" at {finding.dot.line}" if finding.dot.line else ""
        return "Not fused:", f" of a softmax of the matmul{where}, because {op}"
    kernel: Kernel | None = op.params.get("kernel")
    what = f"Fused {_WORDS[op.name]}:"
    if kernel is None:
        return what, ", small enough to be one tile that runs as written"
    if kernel.library:
        held = ", which holds the mask as an array of queries by keys" * bool(kernel.library.mask)
        return what, f", by {kernel.library.library.name}{held}"
    how = f", in tiles of at most {human_bytes(kernel.tile_bytes)}"
    if kernel.computed < 1:
        how += f" that skip {1 - kernel.computed:.0%} of the scores"
    return what, f"{how}. {kernel.refusal}" if kernel.refusal else how
