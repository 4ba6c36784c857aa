"""Parameter groups: the hierarchy that paths spell, and which of its groups are layers.

A flat dictionary spells it in its keys, so `layers.0.q` and `layer_0_q` count as `layers/0/q` does.
"""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Mapping

from meshwright.sharding.layouts import Shape

_GROUP_END = re.compile(r"(?=[/.])|(?<=\d)(?=[_:-])|(?<=\d\])(?=\[)|\Z")
_NUMBERED = re.compile(r"(.*?)(\d+)\]?", re.DOTALL)


class Groups:
    """The groups of some parameters, given their shapes. A group is named by a prefix of paths.

    >>> Groups({"h.0.attn/q_w": (4, 4)}).above["h.0.attn/q_w"]
    ['h', 'h.0', 'h.0.attn', 'h.0.attn/q_w']
    """

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        self.above = {p: [p[: end.start()] for end in _GROUP_END.finditer(p)] for p in shapes}
        """The groups that hold each path, from the top, and then the path itself."""

    @functools.cached_property
    def named(self) -> dict[str, set[str]]:
        """The parameters that each name stands for in a cut.

        A node of the model's tree stands for what is below it alone: `fc1` not for `fc1_scale`.
        """
        nodes, spelt = (collections.defaultdict[str, set[str]](set) for _ in range(2))
        for path, groups in self.above.items():
            for group in groups:
                (nodes if path[len(group) :][:1] in ("", "/") else spelt)[group].add(path)
        return {**spelt, **nodes}

    def names(self, path: str) -> list[str]:
        """The names that stand for a path in a cut, from the shortest."""
        return [group for group in self.above[path] if path in self.named[group]]

    def common(self, paths: Iterable[str]) -> list[str]:
        """The groups that hold all of the paths, from the top."""
        columns = zip(*(self.above[path] for path in paths), strict=False)
        return [groups[0] for groups in itertools.takewhile(lambda c: len(set(c)) == 1, columns)]

    @functools.cached_property
    def layers(self) -> set[str]:
        """The numbered groups, but for those that only hold layers, like a ResNet's stages.

        Such a group is like none of its series, and holds a series of blocks.
        """
        held: dict[str, list[Shape]] = collections.defaultdict(list)
        outer: dict[str, list[str]] = {}
        for path, groups in self.above.items():
            for depth, group in enumerate(groups):
                held[group].append(self._shapes[path])
                outer[group] = groups[:depth]
        stems = {group: found[0] for group in held if (found := numbered(group))}
        series = collections.Counter(stems.values())
        kinds = {group: (stem, *sorted(held[group])) for group, stem in stems.items()}
        alike = collections.Counter(kinds.values())
        blocks = (
            group
            for group, stem in stems.items()
            if series[stem] > 1 and sum(len(shape) > 1 for shape in held[group]) > 1
        )
        holders = {group for block in blocks for group in outer[block]}
        return {
            group
            for group, stem in stems.items()
            if group not in holders or alike[kinds[group]] > 1
            if series[stem] > 1 or not stem[-1:].isalpha()  # A lone `gpt2` is only a name.
        }


def numbered(group: str) -> tuple[str, int] | None:
    """What precedes the number that a name ends in, and the number."""
    match = _NUMBERED.fullmatch(group)
    return (match[1], int(match[2])) if match else None
