"""Reading a compiled program's HLO text: which instructions run, and how often."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_CALLED = re.compile(r"\b(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|\S+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_ARRAY = re.compile(r"\b([a-z]+(\d*)\w*)\[([\d,]*)\]")
_CALLERS = ("while", "conditional", "call", "fusion", "async")


class Instruction(NamedTuple):
    name: str
    result: str
    """Its type, such as `(f32[8,4]{1,0}, u8[0]{0})`."""
    opcode: str
    rest: str
    """The operands and the attributes."""


class Run(NamedTuple):
    """An instruction as the program reaches it."""

    instruction: Instruction
    times: int
    callers: tuple[Instruction, ...]


def runs(text: str, calls: int = 1) -> Iterator[Run]:
    """A loop's body counts for each trip, or once if the trips are unknown; every branch counts."""
    computations: dict[str, list[Instruction]] = {}
    body: list[Instruction] = []
    entry = body
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            body.append(Instruction(*match.groups()))
        elif header := _HEADER.match(line):
            body = computations[header[2]] = []
            entry = body if header[1] else entry

    def walk(body: list[Instruction], times: int, *callers: Instruction) -> Iterator[Run]:
        for each in body:
            yield Run(each, times, callers)
            if each.opcode.removesuffix("-start") in _CALLERS:
                trips = int(known[1]) if (known := _TRIPS.search(each.rest)) else 1
                for name in re.findall(r"[\w.-]+", " ".join(_CALLED.findall(each.rest))):
                    yield from walk(computations[name], times * trips, *callers, each)

    return walk(entry, calls)


def is_open_ended(instruction: Instruction) -> bool:
    """Whether it is a loop whose trips the data decide."""
    return instruction.opcode == "while" and not _TRIPS.search(instruction.rest)


def bytes_by_dtype(result: str) -> dict[str, int]:
    """The size of a type's arrays, under XLA's names for their elements: `bf16`, `f32`."""
    sizes: dict[str, int] = {}
    for dtype, bits, shape in _ARRAY.findall(result):
        sizes[dtype] = sizes.get(dtype, 0) + math.prod(numbers(shape)) * int(bits or 8) // 8
    return sizes


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
