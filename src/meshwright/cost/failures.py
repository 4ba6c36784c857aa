"""Errors from symbolic tracing: where in the model it failed, and what would help."""

import contextlib
import linecache
import re
import traceback
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any

import jax

from meshwright.errors import Error, listing
from meshwright.ir.marks import Recorder
from meshwright.variables.abstract_model import first_line

Frames = list[tuple[FrameType, int]]

_LIBRARIES = re.compile(r"(jax|jaxlib|flax|keras|equinox|numpy|optax|contextlib|meshwright)(\.|$)")
_MISMATCH = re.compile(r"shape|dimension|incompatible|broadcast|rank|ndim", re.IGNORECASE)
_SYMBOLIC = re.compile(r"_DimExpr|symbolic|polymorphi|non-constant", re.IGNORECASE)
_NEEDS_VALUE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

# What JAX's message shows, and the advice that follows from it.
_ADVICE = (
    (r"min\((\w+), (\d+)\)", 'Add assume=["{0} <= {1}"]'),
    (r"min\((\d+), (\w+)\)", 'Add assume=["{1} <= {0}"]'),
    (r"no `None` dimensions", "Keras needs numbers for its variables' shapes. Use mw.nn's layers"),
    (r"mod\(\d+, ", "Pad with zeros there in place of wrapping around"),
    (r"axis size \(= (\w+)\).*padding length \(= (\d+)\)", 'Add assume=["{0} > {1}"]'),
    (r"non-integer powers", "Use jax.numpy there, such as jnp.sqrt or jnp.power"),
    (r"comparison '(.+?)' (\S+) '(.+?)'", 'Add assume=["{0} {1} {2}"] or its opposite'),
    (r"mod\((\w+), (?:- )?(\d+)\)", 'Write {0} as "{1}*{0}", or add assume=["{0} % {1} == 0"]'),
    (r"mod\(|divide evenly", 'Write the size that is divided as a product, such as "8*d"'),
    (r"floordiv\(", 'Write sizes that strides divide as multiples, such as "32*h"'),
    (r"'_DimExpr' object has no", "If it is no size, give that parameter of init a default"),
)


@contextlib.contextmanager
def explained(
    names: Collection[str], recorder: Recorder, variables: Mapping[int, str] | None = None
) -> Iterator[None]:
    """Turn a failure of the user's code into an `Error`. `variables` has paths by array identity.

    Use it inside the traced function: outside, JAX has removed its own frames.
    """
    try:
        yield
    except Error as error:
        if layer := recorder.blamed(error):
            raise Error(f"In layer {layer}: {error}") from error
        raise
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        users = [i for i, (frame, _) in enumerate(frames) if not _LIBRARIES.match(_module(frame))]
        inner = frames[users[-1] :] if users else frames
        message = _summary(error)
        diagnosis = _diagnosis(error, message, inner, _symbols(error, message, inner, names))
        if diagnosis is None:
            raise
        place = _part(recorder.blamed(error), inner, variables or {})
        line = _line(*inner[0]) if users else ":"
        raise Error(f"{diagnosis[0]}{place}{line}\n{message}\n{diagnosis[1]}.") from error


def _diagnosis(
    error: Exception, message: str, frames: Frames, symbols: list[str]
) -> tuple[str, str] | None:
    """What went wrong and what would help, or `None` if the fault has nothing to do with us."""
    if not symbols:
        if isinstance(error, _NEEDS_VALUE):
            fix = "Use jax.numpy and jax.lax there, or wrap that part in mw.nn.Fn(outputs=...)"
            return "The model needs an array's values", fix
        if isinstance(error, TypeError | ValueError) and _MISMATCH.search(message):
            return "Shapes do not fit", "Change the input, or the layer's sizes"
        return None
    problem = f"Cannot trace with the symbol {listing(symbols)}"
    concrete = f"give a number for {' and '.join(symbols)}"
    for pattern, advice in _ADVICE:
        if found := re.search(pattern, message):
            return problem, f"{advice.format(*found.groups())}, or {concrete}"
    if re.search(r"got \(|shapes", message) and not _SYMBOLIC.search(message):
        return "Shapes do not fit", f"Use one symbol for sizes that are equal, or {concrete}"
    modules = [_module(frame) for frame, _ in frames]
    flax = any(re.match(r"flax\.nnx\.nn\.(linear|normalization)$", name) for name in modules)
    if flax and not any(name.startswith("meshwright.nn.") for name in modules):
        return problem, f"Use layers from mw.nn, which take symbolic widths, or {concrete}"
    if len(frames) == 1 and "range(" in _line(*frames[0]):
        return problem, f"Use mw.nn.Repeat or jax.lax.scan in place of the loop, or {concrete}"
    if len(frames) == 1 or modules[1].startswith("numpy"):
        return problem, f"Use jax.numpy there in place of NumPy or math, or {concrete}"
    return problem, f"This needs a Python integer, so {concrete}"


def _summary(error: BaseException) -> str:
    # Keras puts its own lines before and after the cause, which is in bold.
    bold = re.search(r"\x1b\[1m(.+?)(\x1b|\n)", str(error))
    return bold[1] if bold else first_line(error) or type(error).__name__


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _part(layer: str | None, frames: Frames, paths: Mapping[int, str]) -> str:
    if layer:
        return f" in layer {layer}"
    read = (paths.get(id(x)) for frame, _ in frames[1:] for x in _locals(frame))
    return next((f" where '{path}' is used" for path in read if path), "")


def _line(frame: FrameType, number: int) -> str:
    text = linecache.getline(frame.f_code.co_filename, number).strip()
    return f", at {frame.f_code.co_filename}, line {number}:" + f"\n    {text}" * bool(text)


def _locals(frame: FrameType) -> list[Any]:
    """A frame's variables, and the items of those that are tuples or lists."""
    values = frame.f_locals.values()
    return [x for value in values for x in (value if type(value) in (tuple, list) else [value])]


def _symbols(error: Exception, message: str, frames: Frames, names: Collection[str]) -> list[str]:
    """The symbols to blame: those in the message's sizes, or else those that the code uses."""

    def among(texts: list[Any]) -> list[str]:
        return sorted({name for name in re.findall(r"\w+", str(texts)) if name in names})

    def dims(values: list[Any]) -> list[str]:
        return among([x for x in values if jax.export.is_symbolic_dim(x)])

    frame, line = frames[0]
    used = [*_mentioned(linecache.getline(frame.f_code.co_filename, line), frame)]
    used += [x for inner, _ in frames[1:2] for x in _locals(inner)]
    if isinstance(error, (*_NEEDS_VALUE, AssertionError)):
        return dims(used)
    if "no `None` dimensions" in message:  # Keras shows every symbol as None.
        given = (getattr(x, "shape", ()) for inner, _ in frames for x in _locals(inner))
        symbolic = [shape[1:] for shape in given if isinstance(shape, tuple) and among([shape])]
        return among(symbolic[-1:]) or sorted(names)
    quoted = among(re.findall(r"'[^']*'|[(\[].*[)\]]|: \w+\.", message))
    if not _SYMBOLIC.search(message):
        return [] if isinstance(error, LookupError | AttributeError | NameError) else quoted
    innermost = _locals(frames[-1][0])
    shapes = [getattr(x, "shape", ()) for x in innermost]
    return quoted or dims(used) or dims(innermost) or among(shapes) or sorted(names)


def _mentioned(code: str, frame: FrameType) -> Iterator[Any]:
    """The values that a line names as `n`, `self.n`, `x.shape` or `x.shape[i]`."""
    for name, attributes, index in re.findall(r"(\w+)((?:\.\w+)*)(?:\[(-?\d+)\])?", code):
        value = frame.f_locals.get(name)
        for attribute in attributes.split(".")[1:]:
            value = getattr(value, attribute, None)
        if not isinstance(value, tuple):
            yield value
        else:
            yield from value[int(index) :][:1] if index else value
