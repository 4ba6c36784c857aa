"""`fit` goes on where it stopped, in the data too."""

import signal
import sys
import threading

import grain
import numpy as np
import pytest
from oracle import close
from training import resumable

from meshwright.training import autosave

COUNT = 7


class Source:
    """Random access to the batches, noting which were read."""

    def __init__(self):
        self.read = set()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.read.add(int(index))
        return resumable.batch(index)

    def __repr__(self):
        return "Source()"


def loader(source):
    sampler = grain.samplers.IndexSampler(COUNT, grain.sharding.NoSharding(), num_epochs=1)
    return grain.DataLoader(data_source=source, sampler=sampler, worker_count=0)


DATA = {
    "list": lambda: list(resumable.batches(COUNT)),
    "generator": lambda: (resumable.batch(i) for i in range(COUNT)),
    "Grain data set": lambda: grain.MapDataset.source(Source()),
    "Grain iterator": lambda: iter(grain.MapDataset.source(Source())),
    "Grain loader": lambda: loader(Source()),
}


class CrashError(Exception):
    pass


def at(number, action):
    return lambda step, _: step == number and action()


def crash():
    raise CrashError


def fit(trainer, *arguments, **options):
    return [record["loss"] for record in trainer.fit(*arguments, progress=False, **options)]


@pytest.mark.parametrize("kind", DATA)
def test_a_run_that_crashes_twice_reads_each_batch_once(new_trainer, straight, tmp_path, kind):
    for step in (3, 5):
        options = {"save_every": 2, "prefetch": 3, "on_step": at(step, crash)}
        with pytest.raises(CrashError):
            fit(new_trainer(), DATA[kind](), None, tmp_path, **options)
    close(fit(new_trainer(), DATA[kind](), None, tmp_path), straight(COUNT)[5:])
    finished = new_trainer()
    assert (fit(finished, DATA[kind](), None, tmp_path), finished.steps) == ([], COUNT)


BAD = {
    "raises": (crash, CrashError),
    "exits": (sys.exit, SystemExit),
    "is text": (lambda: {"x": "text"}, TypeError),
    "lacks a key": (lambda: {"x": resumable.batch(3)["x"]}, ValueError),
    "is narrow": (lambda: {name: x[:, :3] for name, x in resumable.batch(3).items()}, ValueError),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_data_lose_no_step(new_trainer, straight, tmp_path, fault):
    def batches():
        yield from resumable.batches(3)
        yield BAD[fault][0]()

    with pytest.raises(BAD[fault][1]):
        fit(new_trainer(), batches(), None, tmp_path)
    close(fit(new_trainer(), DATA["list"](), None, tmp_path), straight(COUNT)[3:])


def fails_at_3(error):
    def log(record):
        if record["step"] == 3:
            raise error

    return log


@pytest.mark.parametrize(
    ("options", "error", "saved"),
    [
        ({"on_step": at(3, crash)}, CrashError, 3),
        ({"on_step": at(3, sys.exit)}, SystemExit, 3),
        (
            {"on_step": lambda step, _: fails_at_3(KeyboardInterrupt)({"step": step})},
            KeyboardInterrupt,
            3,
        ),
        ({"log": fails_at_3(OSError("The disk is full."))}, OSError, 4),
        ({"eval_batches": [{"x": np.ones((2, 9))}], "eval_every": 3}, ValueError, 3),
        ({"eval_batches": [{"x": "text"}]}, TypeError, COUNT),
    ],
)
def test_whatever_the_exception_the_last_step_is_saved(
    new_trainer, tmp_path, options, error, saved
):
    trainer = new_trainer()
    with pytest.raises(error):
        fit(trainer, DATA["list"](), None, tmp_path, **options)
    assert trainer.steps == saved
    assert [path.name for path in tmp_path.iterdir()] == [f"000001-step-{saved}"]


def test_what_was_read_ahead_is_there_for_the_next_fit(new_trainer, straight):
    trainer, data = new_trainer(), DATA["generator"]()
    with pytest.raises(CrashError):
        fit(trainer, data, on_step=at(2, crash))
    close(fit(trainer, data), straight(COUNT)[2:])


def test_grain_goes_to_its_place_without_reading_up_to_it(new_trainer, tmp_path):
    serial = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    for steps, read in [(5, {0, 1, 2, 3, 4}), (6, {0, 5})]:
        source = Source()
        fit(new_trainer(), grain.MapDataset.source(source).to_iter_dataset(serial), steps, tmp_path)
        assert source.read == read


def test_a_run_may_change_the_kind_of_its_data(new_trainer, straight, tmp_path):
    kinds = ["Grain data set", "list", "Grain loader", "Grain data set"]
    found = [fit(new_trainer(), DATA[kind](), i, tmp_path) for i, kind in enumerate(kinds, 1)]
    close([loss for (loss,) in found], straight(4))


@pytest.mark.parametrize("same", [DATA["list"], DATA["generator"]])
def test_several_calls_of_fit_are_one_run(new_trainer, straight, tmp_path, same):
    trainer, data = new_trainer(), same()
    close(fit(trainer, data, 2, tmp_path) + fit(trainer, data, 4, tmp_path), straight(4))
    trainer, data = new_trainer(), same()
    assert fit(trainer, data, 2, tmp_path) == []
    close(fit(trainer, data, 6, tmp_path), straight(6)[4:])


@pytest.mark.parametrize(("kind", "counted"), [(list, True), (list, False), (iter, False)])
def test_a_loop_over_epochs_reads_the_data_again(new_trainer, tmp_path, kind, counted):
    trainer, plain, data = new_trainer(), new_trainer(), list(resumable.batches(2))
    for steps in (2, 4):
        assert fit(trainer, kind(data), steps if counted else None, tmp_path) == fit(plain, data)


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_loop_over_epochs_that_starts_again_trains_on_each_once(
    new_trainer, straight, tmp_path, stop
):
    epochs, seen = [DATA["list"]()[i : i + 2] for i in (0, 2, 4)], []

    def program(crash_at):
        def on_step(step, result):
            seen.append(result.loss)
            if step == crash_at:
                crash()

        trainer = new_trainer()
        for data in epochs:
            fit(trainer, data, None, tmp_path, on_step=on_step)

    with pytest.raises(CrashError):
        program(stop)
    program(None)
    close(seen, straight(6))


def test_other_data_are_read_from_their_start(new_trainer, straight, tmp_path):
    data = DATA["list"]()
    fit(new_trainer(), data, 2, tmp_path)
    with pytest.warns(UserWarning, match="do not begin as those of the checkpoint"):
        close(fit(new_trainer(), data[2:], 4, tmp_path), straight(4)[2:])


def test_fit_goes_on_from_steps_taken_by_hand(new_trainer, straight, tmp_path):
    trainer, data = new_trainer(), DATA["list"]()
    trainer.step(data[0])
    trainer.save(tmp_path)
    trainer.restore(tmp_path)
    assert len(fit(trainer, data[:1])) == 1
    close(fit(new_trainer(), data, 3, tmp_path), straight(3)[1:])


def test_without_save_every_it_saves_by_the_clock(new_trainer, tmp_path, monkeypatch):
    trainer, data = new_trainer(), DATA["list"]()
    fit(trainer, data, 3, tmp_path)
    monkeypatch.setattr(autosave, "_SECONDS_BETWEEN_SAVES", -1)
    fit(trainer, data, 5, tmp_path, keep=None)
    assert sorted(path.name[-6:] for path in tmp_path.iterdir()) == ["step-3", "step-4", "step-5"]


@pytest.fixture
def default_signals():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("default_signals")
@pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals need the main thread"
)
class TestSignals:
    @pytest.mark.parametrize(
        ("number", "ending"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
    )
    def test_a_signal_saves_and_exits(self, new_trainer, straight, tmp_path, number, ending):
        handler, send = signal.getsignal(number), at(3, lambda: signal.raise_signal(number))
        with pytest.raises(ending):
            fit(new_trainer(), resumable.batches(), 50, tmp_path, on_step=send)
        assert signal.getsignal(number) == handler
        close(fit(new_trainer(), resumable.batches(), 5, tmp_path), straight(5)[3:])

    def test_a_second_ctrl_c_does_not_wait(self, new_trainer, tmp_path):
        twice = at(1, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
        with pytest.raises(KeyboardInterrupt):
            fit(new_trainer(), resumable.batches(), 50, tmp_path, on_step=twice)
        assert not list(tmp_path.iterdir())
