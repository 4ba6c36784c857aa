"""What to train: a model, a loss, an optimizer and an example batch."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import optax

from meshwright.adapters.bypass import with_adapters
from meshwright.adapters.factors import Adapters
from meshwright.adapters.model import adapted, narrowed
from meshwright.errors import Error, whole_number
from meshwright.ir.loss import LossGraph
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.losses import explaining, trace_loss
from meshwright.patterns.experts.routing import with_experts, with_rows_kept_apart
from meshwright.sharding.axes import AXIS_NAMES
from meshwright.sharding.batches import BatchShape, read_batch
from meshwright.sharding.patterns import as_patterns, select
from meshwright.variables.abstract_model import AbstractModel, first_line, takes, trace_init
from meshwright.variables.slots import Slot, find_slots

Settings = ParamSpec("Settings")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Task:
    """A training job as it is written for one device.

    Args:
        init: Builds the model. If it has a parameter `key`, that is `jax.random.key(seed)`.
        loss: `loss(model, batch)` returns a scalar or `(scalar, aux)`. If it has parameters
            `training` or `key`, it gets the mode and a new random key for each micro-batch.
        optimizer: An Optax transformation, or `None` for a task that only evaluates and predicts.
        batch: An example batch: a pytree of arrays or `Spec`s.
        seed: Seeds both keys.
        frozen: Patterns for the paths of parameters that are not trained.
        trainable: Patterns for those that are, if not all. `frozen` wins where both match.
        shared: Patterns for the batch's arrays that have no rows.
        row_axis: The axis of the batch's arrays that holds the rows.
        compute_dtype: The type of matmuls, convolutions and activations. Labels, masks and tables
            arrive unrounded, and weights, optimizer state and other state keep their own types.
        exact: Whether micro-batches give the whole batch's loss where rows interact at the end, as
            in a contrastive or a balance loss. That takes a second forward pass. If false, such
            terms are computed for each micro-batch and averaged, and the others stay exact.
        adapters: Set by `mw.lora`.
    """

    init: Callable[..., Any]
    loss: Callable[..., Any]
    optimizer: Any
    batch: Any
    _: dataclasses.KW_ONLY
    seed: int = 0
    frozen: str | Iterable[str] = ()
    trainable: str | Iterable[str] = ()
    shared: str | Iterable[str] = ()
    row_axis: int = 0
    compute_dtype: Any = None
    exact: bool = True
    adapters: Adapters | None = None

    def __post_init__(self) -> None:
        _check_call("init", self.init, (), "lambda: Model(...)", ("key",))
        _check_call("loss", self.loss, (0, 0), "loss(model, batch)", ("key", "training"))
        methods = (getattr(self.optimizer, name, None) for name in ("init", "update"))
        if self.optimizer is not None and not all(map(callable, methods)):
            raise TypeError(
                "optimizer must be an Optax transformation such as optax.adamw(3e-4), "
                f"not {type(self.optimizer).__name__}."
            )
        if not isinstance(self.exact, bool):
            raise TypeError(f"exact must be True or False, not {self.exact!r}.")
        checked = {
            "seed": whole_number("seed", self.seed, least=None),
            "row_axis": whole_number("row_axis", self.row_axis, least=None),
            "frozen": as_patterns(self.frozen, "frozen"),
            "trainable": as_patterns(self.trainable, "trainable"),
            "shared": as_patterns(self.shared, "shared"),
            "compute_dtype": _compute_dtype(self.compute_dtype),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        traced(self)

    def __repr__(self) -> str:
        leaves = traced(self).example.leaves
        batch = ", ".join(f"{leaf.path}: {leaf.dtype}{list(leaf.shape)}" for leaf in leaves)
        return f"Task(loss={getattr(self.loss, '__name__', self.loss)}, batch={{{batch}}})"

    @functools.cached_property
    def _traced(self) -> "TracedTask":
        return TracedTask(self)


def traced(task: Task) -> "TracedTask":
    """What has been read from a task. Each function is traced on first use, and kept."""
    if not isinstance(task, Task):
        raise TypeError(f"task must be an mw.Task, not {type(task).__name__}.")
    return task._traced


def per_task(
    fn: Callable[Concatenate["TracedTask", Settings], Result],
) -> Callable[Concatenate["TracedTask", Settings], Result]:
    """Cache a function of a task and some settings, for as long as the task lives."""

    @functools.wraps(fn)
    def cached(task: "TracedTask", /, *args: Settings.args, **kwargs: Settings.kwargs) -> Result:
        if (key := (fn, *args, *kwargs.items())) not in task.cache:
            task.cache[key] = fn(task, *args, **kwargs)
        found: Result = task.cache[key]
        return found

    return cached


class TracedTask:
    """A task as shapes and graphs, free of any framework's types."""

    def __init__(self, task: Task, routed: "TracedTask | None" = None) -> None:
        """Given its `routed` twin, it leaves mixtures of experts as they are written."""
        self.task, self._routed = task, routed
        self.example, _ = read_batch(task.batch, task.row_axis, tuple(task.shared))
        self.loss_graph = functools.lru_cache(maxsize=32)(self._trace_loss)
        self.analysis = functools.lru_cache(maxsize=16)(self._analysis)
        self.cache: dict[object, Any] = {}

    @functools.cached_property
    def base_model(self) -> AbstractModel:
        """The model as `init` makes it."""

        def exercise(model: Any) -> Any:
            zeros = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in self.example.leaves]
            batch = self.example.unflatten(zeros)
            with explaining(self.example, self.example):
                return self.call_loss(model, batch, jax.random.key(0), True)

        return trace_init(self.task.init, self.task.seed, exercise, AXIS_NAMES)

    @functools.cached_property
    def abstract_model(self) -> AbstractModel:
        """The variables that a trainer holds: the model's, and any adapters."""
        if (adapters := self.task.adapters) is None:
            return self.base_model
        return adapted(self.base_model, self._held, adapters, self.task.seed)

    @functools.cached_property
    def _held(self) -> AbstractModel:
        if self.task.adapters is None:
            return self.base_model
        return narrowed(self.base_model, self.frozen, self.task.compute_dtype)

    @functools.cached_property
    def outline(self) -> Any:
        """The user's model, with shapes in place of arrays."""
        return self.base_model.frame.build(dict(self.base_model.shapes))

    @functools.cached_property
    def frozen(self) -> set[str]:
        """The paths that the task freezes."""
        model, task = self.base_model, self.task
        found = select(task.frozen, model.shapes, "frozen")
        if task.trainable or task.adapters or task.optimizer is None:
            thawed = select(task.trainable, model.shapes, "trainable")
            found |= model.trainable - (thawed if task.optimizer else set())
        return found

    @property
    def optimizer(self) -> Any:
        return optax.identity() if self.task.optimizer is None else self.task.optimizer

    def require_optimizer(self) -> None:
        """Raise if the task cannot train."""
        if self.task.optimizer is None:
            raise Error(
                "This task has optimizer=None, so it can only evaluate and predict. To train, "
                "give it an optimizer such as optax.adamw(3e-4)."
            )

    @functools.cached_property
    def trained(self) -> tuple[str, ...]:
        """The paths of the trained variables, in the order of the optimizer's tree."""
        model = self.abstract_model
        paths = model.trainable - self.frozen
        if self.task.optimizer is None:
            return ()
        if not paths:
            raise Error(
                "The model has nothing to train: it holds no floating-point parameter that is "
                "not frozen.\nReturn the model from init, or change frozen or trainable."
            )
        return tuple(jax.tree.leaves(model.frame.tree({path: path for path in paths})))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells this model from one with other paths, shapes or types."""
        shapes = self.abstract_model.shapes
        text = "\n".join(f"{p} {shapes[p].shape} {shapes[p].dtype}" for p in sorted(shapes))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def with_changes(self, **changes: Any) -> "TracedTask":
        """With other fields than `init`, which is not traced again."""
        other = traced(dataclasses.replace(self.task, **changes))
        other.base_model = self.base_model
        return other.under(fuse=self._routed is None)

    def under(self, fuse: bool) -> "TracedTask":
        """The task as a plan with this `fuse` sees it."""
        routed = self._routed or self
        return routed if fuse else routed._as_written

    @functools.cached_property
    def _as_written(self) -> "TracedTask":
        if not self.loss_graph(self.example, True).routes:
            return self
        other = TracedTask(self.task, self)
        other.base_model = self.base_model
        return other

    def tree(self, leaves: Sequence[Any]) -> Any:
        """One leaf for each of `trained`, in the tree that the optimizer sees."""
        return self.abstract_model.frame.tree(dict(zip(self.trained, leaves, strict=True)))

    @functools.cached_property
    def optimizer_state(self) -> Any:
        """The optimizer's state, as shapes."""
        shapes = [self.abstract_model.shapes[path] for path in self.trained]
        return jax.eval_shape(lambda leaves: self.optimizer.init(self.tree(leaves)), shapes)

    @functools.cached_property
    def slots(self) -> list[Slot]:
        shapes = {path: array.shape for path, array in self.abstract_model.shapes.items()}
        return find_slots(self.optimizer_state, self.tree(self.trained), shapes)

    def read(self, batch: Any) -> tuple[BatchShape, list[Any]]:
        """Check a batch, and return its shape and leaves."""
        return read_batch(batch, self.task.row_axis, (), like=self.example)

    def _analysis(self, batch: BatchShape, training: bool) -> BatchAnalysis:
        def for_rows(rows: int) -> LossGraph:
            return self.loss_graph(batch.with_rows(rows), training)

        return BatchAnalysis(self.loss_graph(batch, training), for_rows, exact=self.task.exact)

    def call_loss(self, model: Any, batch: Any, key: Any, training: bool) -> Any:
        offered = {"key": key, "training": training}
        extras = {name: value for name, value in offered.items() if takes(self.task.loss, name)}
        return self.task.loss(model, batch, **extras)

    def _trace_loss(self, batch: BatchShape, training: bool) -> LossGraph:
        model, adapters, dtype = self._held, self.task.adapters, self.task.compute_dtype
        # The model runs as it would if the adapted weights themselves were trained.
        moved = (
            *(p for p in self.trained if p in model.shapes),
            *(adapters.roles if adapters else ()),
        )
        with explaining(batch, self.example):
            loss = trace_loss(self.call_loss, model, moved, self.frozen, batch, training, dtype)
        if adapters is not None:
            loss = with_adapters(loss, adapters, self.abstract_model.shapes, self.trained)
        return with_experts(loss) if self._routed is None else with_rows_kept_apart(loss)


def _compute_dtype(dtype: Any) -> Any:
    if dtype is None:
        return None
    try:
        if jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return jnp.dtype(dtype)
    except TypeError:
        if not isinstance(dtype, str):
            raise
    raise Error(f"compute_dtype={dtype!r} is no floating-point type. Use 'bfloat16' or 'float32'.")


def _check_call(
    name: str, fn: Any, args: tuple[Any, ...], example: str, optional: Sequence[str]
) -> None:
    if not callable(fn):
        raise TypeError(f"{name} must be a function such as `{example}`, not {type(fn).__name__}.")
    try:
        inspect.signature(fn).bind(*args, **{key: None for key in optional if takes(fn, key)})
    except TypeError as error:
        raise TypeError(
            f"{name} must be a function such as `{example}`, and calling this one that way "
            f"would fail: {first_line(error)}. Its other parameters may be named "
            f"{' and '.join(map(repr, optional))}."
        ) from None
    except ValueError:  # Some built-in callables have no signature.
        return
