"""Keras 3: trainable variables are trained, and the others, seeds included, are state."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import keras
import numpy as np
from keras.src.backend.common import global_state

from meshwright.errors import Error, listing
from meshwright.frontends.base import Arrays, Parts, T, is_array, is_inexact
from meshwright.frontends.keras_contents import layers_in, review, roots_in, variables_in
from meshwright.frontends.keras_copy import Copier
from meshwright.sharding.layouts import check_fit
from meshwright.sharding.written import Layout, deferred, in_effect, lay_out, layout_of, spec_in

_NAME_COUNTERS = "object_name_uids"
_MIXED_POLICIES = {"bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}


@dataclasses.dataclass(frozen=True)
class KerasFrame:
    template: Any
    """A private copy of the model. Its variables' values are never read."""
    variables: Mapping[str, Any]
    originals: Mapping[str, Any]
    """The variables that the template's were copied from, which a global name may still reach."""
    constants: Mapping[int, str]
    """By `id`, the paths of arrays that layers computed in `init` and keep outside variables."""

    def build(self, arrays: Arrays) -> Any:
        return self._instance(arrays)[0]

    def call(
        self, arrays: Arrays, fn: Callable[[Any], T], training: bool, trained: Collection[str]
    ) -> tuple[T, Arrays]:
        model, variables = self._instance(arrays)
        for path, variable in variables.items():
            if (dtype := str(arrays[path].dtype)) != variable.dtype and dtype in _MIXED_POLICIES:
                _use_policy(model, _MIXED_POLICIES[dtype])
                break
        before = {path: variable.value for path, variable in variables.items()}
        pairs = [*variables.items(), *self.originals.items()]
        mapping = [(variable, before[path]) for path, variable in pairs]
        scope = keras.StatelessScope(mapping, collect_losses=True, initialize_variables=False)
        try:
            with scope, deferred():
                result = jax.tree.map(_as_array, fn(model))
        finally:
            # A compiled loss makes its metrics on first use. They must not hold traced values.
            with jax.ensure_compile_time_eval():
                _make_pending_variables()
        known = {id(variable) for variable in variables.values()}
        if new := [variable.path for variable in variables_in(model) if id(variable) not in known]:
            raise Error(
                f"The loss made the variables {listing(new)}, which training never used.\n"
                "Build their layers in init, with layer.build(input_shape)."
            )
        after = ((path, scope.get_current_value(variable)) for path, variable in pairs)
        return result, {path: value for path, value in after if value is not before[path]}

    def tree(self, trained: Arrays) -> Any:
        return dict(trained)

    def _instance(self, arrays: Arrays) -> tuple[Any, dict[str, Any]]:
        copier = Copier(lambda tracer, name: arrays.get(self.constants.get(id(tracer), "")))
        model = copier(self.template)
        variables = {path: copier.of(variable) for path, variable in self.variables.items()}
        for path, variable in variables.items():
            _hold(variable, keras.ops.convert_to_tensor(arrays[path], variable.dtype))
        return model, variables


def accepts(model: Any) -> bool:
    """Whether `model` is a Keras layer, model or variable, or a container of them."""
    return bool(roots_in(model))


def check_backend() -> None:
    """Raise unless Keras computes with JAX."""
    if (backend := keras.backend.backend()) != "jax":
        raise Error(
            f"Keras is running on its '{backend}' back end, and Meshwright needs 'jax'.\nSet the "
            'environment variable KERAS_BACKEND=jax, or os.environ["KERAS_BACKEND"] = "jax", '
            "before Keras is first imported."
        )


@contextlib.contextmanager
def fresh_process(seed: int) -> Iterator[None]:
    """Inside, Keras draws seeds as after `set_random_seed(seed)`. Its counters are put back."""
    generator, counters = random.getstate(), global_state.get_global_attribute(_NAME_COUNTERS)
    random.seed(seed)
    global_state.set_global_attribute(_NAME_COUNTERS, copy.copy(counters))
    try:
        yield
    finally:
        random.setstate(generator)
        global_state.set_global_attribute(_NAME_COUNTERS, counters)


def build(init: Callable[[], Any]) -> Any:
    """Run `init` with Keras's automatic names starting over, as in a fresh process."""
    generator, counters = random.getstate(), global_state.get_global_attribute(_NAME_COUNTERS)
    global_state.set_global_attribute(_NAME_COUNTERS, None)
    try:
        return init()
    except ValueError as error:
        if not ("name" in str(error) and "unique" in str(error)):
            raise
    # A new layer took the name of one made outside `init`, so go on counting from there.
    random.setstate(generator)
    global_state.set_global_attribute(_NAME_COUNTERS, counters)
    return init()


def split(model: Any, exercise: Callable[[Any], Any] | None) -> Parts:
    """Take a Keras model apart, building it first if need be. `model` itself is not changed."""
    check_backend()
    if any(map(is_array, jax.tree.leaves(model))):
        raise Error("init returns arrays beside a Keras model. Make each a keras.Variable.")
    copier = Copier()
    template = copier(model)
    sources = {id(copier.of(variable)): variable for variable in variables_in(model)}
    _ensure_built(template, exercise)
    _forget_traced_training_state(template)
    variables: dict[str, Any] = {}
    for variable in variables_in(template):
        variables[_unused(variable.path, variables)] = variable
    arrays = {path: variable.value for path, variable in variables.items()}
    for variable in variables.values():
        variable._value = None
    if exercise is not None and _held_tracers(template):
        # A layer may keep its last output, which is no part of the model. A run under a trace of
        # its own replaces that with an expired value, which `trace_init` leaves out.
        values = [(variable, arrays[path]) for path, variable in variables.items()]
        jax.eval_shape(lambda: _rehearse(template, exercise, values))
    constants = {}
    for name, tracer in _held_tracers(template):
        constants[id(tracer)] = path = _unused(name, arrays)
        arrays[path] = tracer
    trained = {
        id(v) for root in roots_in(template) for v in getattr(root, "trainable_variables", ())
    }
    trained |= {id(root) for root in roots_in(template) if root.trainable}
    trainable = [p for p, v in variables.items() if id(v) in trained and is_inexact(arrays[p])]
    originals = {path: sources[id(v)] for path, v in variables.items() if id(v) in sources}
    written = {path: getattr(v, "written_layout", None) for path, v in variables.items()}
    return Parts(
        KerasFrame(template, variables, originals, constants),
        arrays,
        frozenset(trainable),
        {path: spec_in(layout) for path, layout in written.items() if layout is not None},
        review=functools.partial(review, template, variables),
        overwritten=frozenset(p for p in trainable if variables[p].overwrite_with_gradient),
        constraints={p: variables[p].constraint for p in trainable if variables[p].constraint},
    )


def move(variable: Any, layout: Layout) -> None:
    """Put a variable in a layout that is in effect. Keras then keeps it there."""
    if (target := in_effect(layout)) is None:
        return
    check_fit(target.spec, variable.shape, target.mesh.shape, variable.path)
    if variable._value is None:  # Keras makes it later, when the scope that it is in ends.
        initializer = variable._initializer
        variable._initializer = lambda shape, dtype: initializer(shape, dtype=dtype)
    else:
        variable._value = lay_out(variable._value, target, variable.path)
    variable._layout = target


def _hold(variable: Any, array: Any) -> None:
    """Give a variable this very array, whose layout Keras then keeps through `assign`."""
    variable._value, variable._layout = array, layout_of(array)


def _unused(path: str, taken: Collection[str]) -> str:
    candidates = itertools.chain([path], (f"{path}_{n}" for n in itertools.count(1)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _as_array(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, keras.Variable) else leaf


def _ensure_built(model: Any, exercise: Callable[[Any], Any] | None) -> None:
    if all(layer.built for layer in layers_in(model)):
        return
    if exercise is not None:
        _rehearse(model, exercise, [])
        _make_pending_variables()
        return
    for root in roots_in(model):
        inner = layers_in(root)[1:]
        finished = inner and all(layer.built for layer in inner)
        if not getattr(root, "built", True) and not finished and (inner or not root.variables):
            raise Error(
                f"The Keras model '{root.name}' is not built, so its variables are unknown.\n"
                "Start it with keras.Input, or call it once on zeros inside init."
            )


def _rehearse(model: Any, exercise: Callable[[Any], Any], values: list[tuple[Any, Any]]) -> None:
    """Run the model and drop what that does to statistics and seeds. New variables are kept."""
    scope = keras.StatelessScope(values, collect_losses=True, initialize_variables=False)
    with scope, keras.SymbolicScope():
        exercise(model)


def _make_pending_variables() -> None:
    """Keras makes the variables that were declared in a stateless scope when such a scope ends."""
    with keras.StatelessScope():
        pass


def _forget_traced_training_state(model: Any) -> None:
    """What `compile` or a call made inside `init` is no part of the model."""
    for layer in layers_in(model):
        layer._losses.clear()
        for variable in layer.metrics_variables:
            if isinstance(variable._value, jax.core.Tracer):
                with jax.ensure_compile_time_eval():
                    variable._value = jax.numpy.asarray(np.zeros(variable.shape, variable.dtype))
        slots = getattr(getattr(layer, "optimizer", None), "variables", ())
        if any(isinstance(slot._value, jax.core.Tracer) for slot in slots):
            layer.optimizer = None
            vars(layer).pop("_compile_config", None)


def _held_tracers(model: Any) -> list[tuple[str, Any]]:
    """The traced arrays that the model keeps outside variables, by who holds them."""
    found: list[tuple[str, Any]] = []
    Copier(lambda tracer, name: found.append((name, tracer)))(model)
    return found


def _use_policy(model: Any, policy: str) -> None:
    for layer in layers_in(model):
        if layer.dtype_policy.name == "float32":
            layer.dtype_policy = policy
