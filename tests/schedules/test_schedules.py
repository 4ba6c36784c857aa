import dataclasses
import itertools
import json
import random
import subprocess
import sys

import pytest

import meshwright as mw
from meshwright.schedules import Action, Schedule, build, simulate, validate
from meshwright.schedules.simulator import dispatch_order

KINDS = [("gpipe", 1), ("1f1b", 1), ("zero-bubble", 1), *(("interleaved", v) for v in (1, 2, 3))]


def parse(*rows, **counts):
    """A schedule of one chunk from lines such as "F0 B0 W0"."""
    kinds = {"F": "forward", "B": "backward", "W": "weights"}
    actions = [[(kinds[a[0]], int(a[1:]), n) for a in row.split()] for n, row in enumerate(rows)]
    return Schedule(actions, **counts)


def placed(*stages):
    """One micro-batch's passes, with piece `i` on `stages[i]`."""
    pieces = list(enumerate(stages))
    passes = [("forward", pieces), ("backward", pieces[::-1])]
    return Schedule(
        [(kind, 0, piece) for kind, order in passes for piece, stage in order if stage == n]
        for n in range(max(stages) + 1)
    )


def runs_in_order(order, schedule):
    """Whether each action finds its inputs there. This shares nothing with the validator."""
    done = set()
    for action in order:
        kind, i, piece = dataclasses.astuple(action)
        needs = {
            "forward": {("forward", i, p) for p in range(piece)},
            "backward": {("forward", i, p) for p in range(schedule.pieces)}
            | {("backward", i, p) for p in range(piece + 1, schedule.pieces)},
            "weights": {("backward", i, piece)},
        }
        if not needs[kind] <= done:
            return False
        done.add((kind, i, piece))
    return True


@pytest.mark.parametrize(("name", "chunks"), [*KINDS, ("zero-bubble-v", 2)])
def test_any_counts_give_one_order_that_runs(name, chunks):
    for stages, microbatches in itertools.product(range(1, 7), range(1, 15)):
        schedule = build(name, stages, microbatches, chunks)
        order = dispatch_order(schedule, backward_weights=microbatches % 2)
        assert len(order) == schedule.pieces * microbatches * (3 if "zero-bubble" in name else 2)
        assert runs_in_order(order, schedule)
        for stage, row in enumerate(schedule.actions):
            assert row == tuple(a for a in order if schedule.stage_of(a.piece) == stage)


@pytest.mark.parametrize(("name", "chunks"), KINDS)
def test_bubbles_match_their_formulas(name, chunks):
    f, b, w = 5, 5, 3
    for stages, microbatches in [(1, 3), (2, 2), (4, 8), (4, 9), (4, 11), (5, 23), (8, 24)]:
        idle = (stages - 1) * (f + b - w if name == "zero-bubble" else (f + b + w) / chunks)
        busy = microbatches * (f + b + w)
        run = simulate(build(name, stages, microbatches, chunks), f, b, w)
        assert run.makespan == pytest.approx(busy + idle)
        assert run.bubble == pytest.approx(idle / (busy + idle))


@pytest.mark.parametrize(
    ("counts", "times", "bubbles"),
    [
        ((8, 24), (18.522, 18.086, 9.337, 0.601), {"1f1b": 0.2431, "zero-bubble": 0.1585}),
        ((16, 48), (11.347, 11.248, 8.132, 0.377), {"1f1b": 0.2552, "zero-bubble": 0.1397}),
    ],
)
def test_bubbles_match_those_published_by_qi_et_al(counts, times, bubbles):
    assert {n: round(simulate(build(n, *counts), *times).bubble, 4) for n in bubbles} == bubbles


@pytest.mark.parametrize(
    ("name", "chunks", "held"),
    [
        ("gpipe", 1, (16, 16, 16, 16)),
        ("1f1b", 1, (4, 3, 2, 1)),
        ("zero-bubble", 1, (4, 4, 4, 4)),
        ("zero-bubble-v", 2, (4, 4, 4, 4)),
        ("interleaved", 2, (5.5, 4.5, 3.5, 2.5)),
    ],
)
def test_activations_held(name, chunks, held):
    run = simulate(build(name, 4, 16, chunks), 1, 2)
    assert (run.activations, run.peak_activations) == (held, held[0])


@pytest.mark.parametrize(("stages", "microbatches"), [(2, 3), (4, 16), (5, 12)])
def test_a_v_idles_only_until_the_first_micro_batch_arrives(stages, microbatches):
    as_v = build("zero-bubble-v", stages, microbatches)
    assert [*map(as_v.stage_of, range(2 * stages))] == [*range(stages), *range(stages)[::-1]]
    assert simulate(as_v, 2, 2, 2).makespan == 6 * microbatches + stages - 1


def test_a_time_for_each_piece_and_cut():
    assert simulate(build("gpipe", 3, 4), [1, 5, 2], [2, 10, 4]).makespan == 24 + 3 * 15
    assert simulate(build("gpipe", 3, 1), 1, 1, transfer=[10, 100]).makespan == 6 + 220
    assert simulate(build("interleaved", 2, 1, 2), [1, 2, 3, 4], 0).makespan == 10
    assert simulate(build("interleaved", 1, 1, 2), 1, 1, transfer=9).makespan == 2


def test_pieces_lie_where_their_actions_are():
    v = placed(0, 1, 1, 0)
    assert [v.stage_of(piece) for piece in range(4)] == [0, 1, 1, 0]
    # The turn of the V stays on one stage, so its transfer is free.
    assert simulate(v, 2, 2, transfer=[10, 100, 1000]).makespan == 8 + 2 * 1010
    assert v.steps.held([1, 2, 4, 8]) == [9, 6]
    assert str(v).splitlines() == [
        "stage 0 | F0a .   .   F0b B0b---- .   .   .   .   B0a----",
        "stage 1 | .   F0a F0b .   .   .   B0b---- B0a---- .   .",
    ]


def test_only_the_split_passes_of_a_mixed_schedule_are_split():
    schedule = parse("F0 F1 B0 B1", "F0 B0 F1 B1 W1")
    assert schedule.split == {(1, 1)}
    assert simulate(schedule, 1, 1, 10).makespan == 35


def test_shuffled_schedules_are_valid_just_when_they_can_run():
    rng, verdicts = random.Random(0), set()
    for _ in range(300):
        name, chunks = rng.choice(KINDS)
        rows = [list(row) for row in build(name, rng.randint(1, 3), 3, chunks).actions]
        for _ in range(3):
            row = rng.choice(rows)
            n = rng.randrange(len(row) - 1)
            if {row[n].kind, row[n + 1].kind} != {"forward"}:
                row[n : n + 2] = row[n + 1], row[n]
        schedule, order = Schedule(rows), []
        while row := next((r for r in rows if r and runs_in_order([*order, r[0]], schedule)), None):
            order.append(row.pop(0))
        verdicts.add(any(rows))
        if any(rows):
            with pytest.raises(mw.Error, match="deadlocks"):
                validate(schedule)
        else:
            shorter = schedule.first(2)
            assert {action.microbatch for action in dispatch_order(shorter)} == {0, 1}
            assert runs_in_order(dispatch_order(shorter), shorter)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (parse("F0 B0", "F0"), r"kind='backward', microbatch=0, piece=1\) is missing"),
        (parse("F0 B0", microbatches=2), r"kind='forward', microbatch=1, piece=0\) is missing"),
        (parse("F0 B0 F1 B1", microbatches=1), "there are 1 micro-batches"),
        (parse("F0 B0 B0"), "done so before"),
        (parse("F0 W0 B0"), "deadlocks"),
        (parse("F1 F0 B0 B1"), "forward passes in order"),
        (
            Schedule([[("forward", 0, 1)], [("backward", 0, 1), ("weights", 0, 1)]]),
            "Stage 0 runs the forward pass .* lies on stage 1",
        ),
        (placed(1, 0), "Piece 0 lies on stage 1"),
        (placed(0, 1, 1, 1), r"Stage 1 runs the pieces \[1, 2, 3\], and chunks=2"),
        (
            parse("F0 B0 F1 B1", "F0 F1 B0 B1"),
            r"(?s)deadlocks.*stage 0 \| F0 \[B0\] F1 B1\nstage 1 \| F0 \[F1\] B0 B1",
        ),
    ],
)
def test_faults_are_named(schedule, message):
    with pytest.raises(mw.Error, match=message):
        validate(schedule)
    assert str(schedule).startswith("stage 0 | F")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: build("2f2b", 2, 2), mw.Error, "'zero-bubble'"),
        (lambda: build("1f1b", 2, 2, 2), mw.Error, "interleaved"),
        (lambda: build("1f1b", 2, 0), mw.Error, "microbatches=0"),
        (lambda: build("1f1b", 2.0, 2), TypeError, "stages"),
        (lambda: build("1f1b", 2, 1).stage_of(2), mw.Error, "No stage runs piece 2"),
        (lambda: Action("sideways", 0, 0), mw.Error, "'forward'"),
        (lambda: Action("forward", -1, 0), mw.Error, "microbatch=-1"),
        (lambda: Schedule([Action("forward", 0, 0)]), TypeError, "for each stage"),
        (lambda: Schedule([[]]), mw.Error, "no actions"),
        (lambda: parse("F0 B0", stages=2), mw.Error, "2 lists"),
        (lambda: simulate("1f1b", 1, 1), TypeError, "Schedule"),
        (lambda: simulate(build("1f1b", 2, 2), [1], 1), mw.Error, "one per piece"),
        (lambda: simulate(build("1f1b", 2, 2), 1, float("nan")), mw.Error, "backward=nan"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_json_round_trip():
    schedule = build("interleaved", 2, 3, 2)
    data = json.loads(json.dumps(schedule.to_json()))
    assert {Schedule.from_json(data)} == {schedule}
    for damaged in (None, {}, data | {"actions": 3}, data | {"microbatches": 4}):
        with pytest.raises(mw.Error):
            Schedule.from_json(damaged)


def test_timelines():
    assert str(build("zero-bubble", 2, 2)).splitlines() == [
        "stage 0 | F0 F1 .  B0 W0 B1 W1",
        "stage 1 | .  F0 B0 F1 B1 W0 W1",
    ]
    assert str(build("interleaved", 1, 1, 2)) == "stage 0 | F0a F0b B0b---- B0a----"


@pytest.mark.slow
def test_needs_no_jax():
    code = "import sys, meshwright as mw; mw.schedules.build; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
