"""`mw.analyze`: a model's FLOPs, parameters and activation bytes, from its inputs' shapes."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.cost.activations import residuals_of
from meshwright.cost.backward import reverse
from meshwright.cost.counting import FormulaCounter
from meshwright.cost.failures import explained
from meshwright.cost.figures import Cost, Figures, Layers, partition, total
from meshwright.cost.symbols import Fact, abstract, analysing, dimension, read_facts
from meshwright.cost.tally import Tally
from meshwright.formulas import names_in, parse
from meshwright.frontends.base import is_array
from meshwright.ir.extract import prune
from meshwright.ir.graph import Graph, Value
from meshwright.ir.marks import PATH, Recorder
from meshwright.ir.owners import layer_of, owners
from meshwright.ir.precision.tracing import trace_mixed
from meshwright.sharding.patterns import select
from meshwright.spec import Spec
from meshwright.variables.abstract_model import check_init, parameters_of, takes, trace_init


def analyze(
    init: Callable[..., Any],
    *inputs: Any,
    call: Callable[..., Any] | None = None,
    assume: str | Iterable[str] = (),
) -> Cost:
    """What a model costs, as numbers or formulas. Nothing is allocated.

    Args:
        init: Builds the model. Its parameters that have no default become symbols of those
            names, but for `key`, which is a random key.
        inputs: Pytrees of `Spec`s or arrays. Other leaves, such as `None`, pass through.
        call: `call(model, *inputs)` runs the model. The default is `model(*inputs)`.
        assume: Facts about the symbols, such as `"s <= 1024"`.

    >>> from flax import nnx
    >>> from meshwright import nn
    >>> cost = analyze(lambda d: nn.Linear(d, 4 * d, rngs=nnx.Rngs(0)), Spec(("b", "d")))
    >>> cost.matmul_flops, cost.at(b=8, d=16).parameters
    (8*b*d**2, 1088)
    """
    check_init(init)
    if not any(map(_has_shape, jax.tree.leaves(inputs))) and any(map(_is_shape, inputs)):
        shape = next(filter(_is_shape, inputs))
        raise TypeError(f"No input is an array or a Spec. For a shape, pass mw.Spec({shape!r}).")
    if call is not None and not callable(call):
        raise TypeError(f"call must be a function such as `lambda model, x: ...`, not {call!r}.")
    return Subject(init, inputs, call or _call_model, assume).cost()


def _call_model(model: Any, *inputs: Any) -> Any:
    if not callable(model):
        raise TypeError(
            f"The model is a {type(model).__name__}, which cannot be called. "
            "Pass call=lambda model, x: ... to say how it runs."
        )
    return model(*inputs)


@dataclasses.dataclass(frozen=True)
class Subject:
    """What to analyse. `frozen` and `compute_dtype` mean what they do in a `Task`."""

    init: Callable[..., Any]
    inputs: tuple[Any, ...]
    call: Callable[..., Any]
    assume: str | Iterable[str] = ()
    frozen: Iterable[str] = ()
    compute_dtype: Any = None

    def cost(self) -> Cost:
        widths = _widths(self.init)
        specs = [leaf for leaf in jax.tree.leaves(self.inputs) if _has_shape(leaf)]
        names = {*widths}.union(*(names_in(n) for spec in specs for n in Spec(spec.shape).shape))
        facts, scope = read_facts(self.assume, names)
        with analysing(scope):
            return _count(self._trace(widths, [*map(abstract, specs)], names), names, facts)

    def _trace(self, widths: list[str], data: list[Any], names: set[str]) -> "_Traced":
        recorder, results = Recorder(_shapes), []

        def build(key: Any) -> Any:
            sizes = {name: dimension(parse(name)) for name in widths}
            with explained(names, recorder):
                return self.init(**sizes, **({"key": key} if takes(self.init, "key") else {}))

        def run(model: Any, arrays: Iterable[Any], paths: dict[int, str] | None = None) -> Any:
            given = iter(arrays)
            inputs = jax.tree.map(lambda x: next(given) if _has_shape(x) else x, self.inputs)
            with explained(names, recorder, paths), recorder.watching(model):
                return self.call(model, *inputs)

        model = trace_init(build, 0, lambda m: run(m, [jnp.zeros(x.shape, x.dtype) for x in data]))
        trained = model.trainable - select(tuple(self.frozen), model.shapes, "frozen")

        def pure(*args: Any) -> list[Any]:
            arrays = dict(zip(model.shapes, args, strict=False))
            paths = {id(array): path for path, array in arrays.items()}
            inputs = args[len(arrays) :]
            result, after = model.frame.call(arrays, lambda m: run(m, inputs, paths), True, trained)
            outputs = list(filter(is_array, jax.tree.leaves(result)))
            results.append((_shapes(result), len(outputs)))
            return [*outputs, *(x for path, x in after.items() if path not in model.trainable)]

        given, cast = [*model.shapes.values(), *data], model.trainable - model.overwritten
        graph = trace_mixed(pure, given, self.compute_dtype, list(model.shapes), cast, trained)
        graph = prune(graph, effects=True)
        shapes, count = results[-1]
        variables = dict(zip(graph.inputs, model.shapes, strict=False))
        return _Traced(
            graph=graph,
            data=graph.inputs[len(variables) :],
            variables=variables,
            parameters=[value for value, path in variables.items() if path in model.trainable],
            trained=[value for value, path in variables.items() if path in trained],
            results=graph.outputs[:count],
            shapes=shapes,
            recorder=recorder,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Traced:
    graph: Graph
    data: Sequence[Value]
    variables: dict[Value, str]
    parameters: Sequence[Value]
    trained: Sequence[Value]
    results: Sequence[Value]
    shapes: Any
    recorder: Recorder


def _count(traced: _Traced, names: set[str], facts: tuple[Fact, ...]) -> Cost:
    graph, recorder = traced.graph, traced.recorder
    count = FormulaCounter(graph, names)
    tally, owned = Tally(count), owners(graph, traced.variables, recorder.classes)
    terms: dict[str, Figures] = collections.defaultdict(lambda: Figures(*([] for _ in range(6))))
    for op, work in tally.forward(graph.ops):
        terms[owned.ops[op]].matmul_flops.append(work.matmul)
        terms[owned.ops[op]].flops.append(work.flops)
    backward = reverse(graph, traced.trained, traced.results)
    for op, work in tally.backward(backward):
        terms[owned.ops[op]].backward_matmul_flops.append(work.matmul)
        terms[owned.ops[op]].backward_flops.append(work.flops)
    for item in residuals_of(backward, traced.data, count):
        size = count.size((*item.value.shape, item.value.dtype.itemsize)) * item.copies
        terms[owned.ops[item.ops[-1]] if item.ops else ""].activation_bytes.append(size)
    for value in traced.parameters:
        layer = layer_of(traced.variables[value], recorder.classes)
        terms[layer].parameters.append(count.size(value.shape))
    figures = {path: Figures(*(total(tuple(x)) for x in part)) for path, part in terms.items()}
    calls = {mark.text: mark for mark in recorder.results if mark.kind == PATH} | dict(owned.calls)
    shapes = {path: recorder.results.get(mark) for path, mark in calls.items()} | {
        "": traced.shapes
    }
    as_spec = functools.partial(_as_spec, count)
    return Layers(
        parts=partition(figures) or {"": Figures()},
        outputs={path: jax.tree.map(as_spec, tree) for path, tree in shapes.items()},
        notes=tuple(count.notes),
        names=frozenset(count.names),
        facts=(*facts, *count.facts),
    ).whole()


def _widths(init: Callable[..., Any]) -> list[str]:
    """The parameters of `init` that become symbols."""
    parameters = parameters_of(init).values()
    named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return [p.name for p in named if p.default is p.empty and p.name != "key"]


def _has_shape(leaf: Any) -> bool:
    return isinstance(leaf, Spec | jax.ShapeDtypeStruct) or is_array(leaf)


def _is_shape(given: Any) -> bool:
    sizes = given if isinstance(given, tuple | list) else ()
    return bool(sizes) and all(isinstance(size, int | str) for size in sizes)


def _shapes(result: Any) -> Any:
    return jax.tree.map(lambda x: Value.like(x) if is_array(x) else x, result)


def _as_spec(count: FormulaCounter, leaf: Any) -> Any:
    if not isinstance(leaf, Value):
        return leaf
    return Spec((count.size([size]) for size in leaf.shape), leaf.dtype)
