"""Partition rules from paths to `PartitionSpec`s, and the arithmetic of one spec."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from jax.sharding import PartitionSpec as P

from meshwright.errors import Error, listing
from meshwright.sharding.patterns import check_pattern, matches, select

Shape = tuple[int, ...]
AxisSizes = Mapping[str, int]


class LayoutMap(Mapping[str, P]):
    """Patterns, and the `PartitionSpec` of the variables that each matches.

    An exact path wins; otherwise two matches that disagree are an error. Looking up a path that
    nothing matches gives the replicated spec.

    >>> layouts = LayoutMap({".*/kernel": P(None, "tensor"), "head/kernel": P("tensor", None)})
    >>> layouts["mlp/kernel"] == P(None, "tensor"), layouts["mlp/bias"] == P()
    (True, True)
    """

    def __init__(self, rules: Mapping[str, P] | None = None) -> None:
        if rules is not None and not isinstance(rules, Mapping):
            raise TypeError(f"layouts must map patterns to PartitionSpecs, not be {rules!r}.")
        self._rules = {
            check_pattern(pattern, "layouts"): _as_spec(pattern, spec)
            for pattern, spec in (rules or {}).items()
        }
        # A planner's map has thousands of plain paths, which are too many to try one by one. A
        # dot is all that can match another character in them, so they are found by their dots.
        self._patterns: list[str] = []
        self._dots: dict[int, dict[tuple[int, ...], None]] = {}
        for rule in self._rules:
            if not re.fullmatch(r"[\w/ .-]*", rule):
                self._patterns.append(rule)
            elif dots := tuple(dot.start() for dot in re.finditer(r"\.", rule)):
                self._dots.setdefault(len(rule), {})[dots] = None

    @staticmethod
    def of(rules: Mapping[str, P]) -> "LayoutMap":
        """The rules as a `LayoutMap`, checked only if they are not one already."""
        return rules if type(rules) is LayoutMap else LayoutMap(rules)

    def __getitem__(self, path: str) -> P:
        rule = self.rule(path)
        return P() if rule is None else self._rules[rule]

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self.rule(path) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __hash__(self) -> int:
        return hash(self._items)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LayoutMap):
            return super().__eq__(other)
        return self is other or self._items == other._items

    @functools.cached_property
    def _items(self) -> frozenset[tuple[str, P]]:
        """A frozenset remembers its hash, and a search hashes one map thousands of times."""
        return frozenset(self._rules.items())

    def __repr__(self) -> str:
        rules = ", ".join(f"{rule!r}: {describe(spec)}" for rule, spec in self._rules.items())
        return f"LayoutMap({{{rules}}})"

    def rule(self, path: str) -> str | None:
        """The pattern that decides a path's layout, if there is one."""
        if path in self._rules:
            return path
        dotted = (
            "".join("." if i in dots else letter for i, letter in enumerate(path))
            for dots in self._dots.get(len(path), ())
        )
        likely = [*self._patterns, *(rule for rule in dotted if rule in self._rules)]
        found = [rule for rule in likely if matches(rule, path, "layouts")]
        for other in found[1:]:
            first, second = self._rules[found[0]], self._rules[other]
            if trimmed(first) != trimmed(second):
                raise Error(
                    f"Two layouts match '{path}' and disagree: '{found[0]}' gives "
                    f"{describe(first)} and '{other}' gives {describe(second)}.\n"
                    f"Tighten one pattern, or add a rule for the exact path '{path}'."
                )
        return found[0] if found else None


def resolve(layouts: Mapping[str, P], shapes: Mapping[str, Shape], axes: AxisSizes) -> dict[str, P]:
    """The spec of each variable that a rule matches, checked against its shape and the mesh."""
    rules = LayoutMap.of(layouts)
    select([rule for rule in rules if rule not in shapes], shapes, "layouts")
    specs = {}
    for path, shape in shapes.items():
        if (rule := rules.rule(path)) is not None:
            specs[path] = rules[rule]
            check_fit(specs[path], shape, axes, path, rule)
    return specs


def check_fit(spec: P, shape: Shape, axes: AxisSizes, path: str, rule: str | None = None) -> None:
    """Raise unless `spec` can lay out the array at `path` on a mesh with these axes."""
    source = f" of the rule '{rule}'" if rule not in (None, path) else ""
    unfit = f"Layout {describe(spec)}{source} does not fit '{path}'"
    if len(spec) > len(shape):
        raise Error(
            f"{unfit}: the layout has rank {len(spec)}, and the shape {shape} has rank "
            f"{len(shape)}.\nGive it at most {len(shape)} entries, or tighten the pattern."
        )
    split = axes_of(spec, len(shape))
    names = [name for entry in split for name in entry]
    for name in names:
        if name not in axes:
            raise Error(f"{unfit}: the mesh has no axis '{name}'.\nUse {listing(list(axes))}.")
        if names.count(name) > 1:
            raise Error(f"{unfit}: it uses the mesh axis '{name}' twice.\nUse each axis once.")
    for dim, (size, entry) in enumerate(zip(shape, split, strict=True)):
        count = math.prod(axes[name] for name in entry)
        if size % count:
            others = [f"axis {i} (size {n})" for i, n in enumerate(shape) if n % count == 0]
            fix = f"Split {others[0]}, or leave" if others else "Leave"
            raise Error(
                f"{unfit}: axis {dim} has size {size}, which {count} devices do not divide.\n"
                f"{fix} this variable to the planner."
            )


def axes_of(spec: P, rank: int) -> list[tuple[str, ...]]:
    """For each dim of an array, the mesh axes that split it."""
    entries = [() if e is None else e if isinstance(e, tuple) else (e,) for e in spec]
    return entries + [()] * (rank - len(entries))


def spec_of(split: Sequence[tuple[str, ...]]) -> P:
    """The inverse of `axes_of`."""
    if not any(split):
        return P()
    return P(*(None if not entry else entry[0] if len(entry) == 1 else entry for entry in split))


def trimmed(spec: P) -> P:
    """`spec` without its trailing `None`s, so that equal layouts compare equal."""
    split = axes_of(spec, 0)
    while split and not split[-1]:
        split.pop()
    return spec_of(split)


def shard_shape(spec: P, shape: Shape, axes: AxisSizes) -> Shape:
    """The shape of one device's part."""
    split = axes_of(spec, len(shape))
    return tuple(n // math.prod(axes[a] for a in e) for n, e in zip(shape, split, strict=True))


def divides(spec: P, shape: Shape, axes: AxisSizes) -> bool:
    """Whether `spec` splits every dim into equal parts."""
    split = axes_of(spec, len(shape))
    return all(n % math.prod(axes[a] for a in e) == 0 for n, e in zip(shape, split, strict=True))


def with_axes(
    spec: P, shape: Shape, axes: AxisSizes, names: Sequence[str], keep: int | None = None
) -> P:
    """`spec`, also split over those of these mesh axes that it does not use, if a dim divides.

    The earliest whole dim is taken, since its parts are contiguous, but never the dim `keep`.
    """
    split = axes_of(spec, len(shape))
    new = tuple(name for name in names if not any(name in entry for entry in split))
    count = math.prod(axes[name] for name in new)
    parts = enumerate(shard_shape(spec, shape, axes))
    fits = [dim for dim, n in parts if n and n % count == 0 and dim != keep]
    if count == 1 or not fits:
        return spec
    split[min(fits, key=lambda dim: bool(split[dim]))] += new
    return spec_of(split)


def describe(spec: P) -> str:
    """A spec as people write it."""
    return f"P({', '.join(map(repr, spec))})"


def _as_spec(pattern: str, spec: object) -> P:
    if isinstance(spec, P):
        return spec
    if isinstance(spec, tuple | list):
        return P(*spec)
    raise TypeError(
        f"The layout of '{pattern}' must be a jax.sharding.PartitionSpec such as "
        f"P(None, 'tensor'), not {spec!r}."
    )
