import dataclasses
import json
import subprocess
import sys

import commands
import jax
import numpy as np
import pytest

import meshwright as mw

# The loss is (w - 3)^2 from w = 0, and each step halves the distance: 9, 9/4, 9/16.
TASK = """
import jax.numpy as jnp, numpy as np, optax, meshwright as mw
print("chatter from the file")
batch = {"y": np.full(8, 3, "float32")}
def loss(model, batch):
    return jnp.mean((model["w"] - batch["y"]) ** 2)
task = mw.Task(lambda: {"w": jnp.zeros(())}, loss, optax.sgd(0.25), batch)
if __name__ == "__main__":
    raise SystemExit("not to be run")
"""
DATA = "data = [batch] * 3\n"


@pytest.fixture
def cli(command, tmp_path):
    """Runs a command in a folder where `job.py` holds `source`."""

    def run(line, source=TASK + DATA):
        (tmp_path / "job.py").write_text(source)
        return command(line)

    return run


def records(out):
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.parametrize("data", [DATA, "def data():\n    yield from [batch] * 3"])
def test_json_is_a_line_for_each_step_and_nothing_else(cli, data):
    status, out, err = cli("train job.py --json", TASK + data)
    assert status == 0
    assert [(r["step"], r["loss"]) for r in records(out)] == [(1, 9), (2, 9 / 4), (3, 9 / 16)]
    assert "chatter" in err


def test_train_stops_at_the_steps_given(cli):
    status, out, _ = cli("train job.py --steps 2")
    assert (status, out.splitlines()[-1]) == (0, "Loss 9 at step 1, 2.25 at step 2")


def test_a_profile_is_written_and_named_without_disturbing_the_json(cli, tmp_path):
    status, out, err = cli("train job.py --profile trace --json")
    (trace,) = (tmp_path / "trace").rglob("perfetto_trace.json.gz")
    assert (status, [r["loss"] for r in records(out)]) == (0, [9, 9 / 4, 9 / 16])
    assert str(trace.relative_to(tmp_path)) in err


@pytest.mark.parametrize(
    ("flags", "pins"),
    [
        ("", {}),
        ("--data-parallel 4 --tensor 2 --shard none", {"data": 4, "tensor": 2, "shard": "none"}),
        ("--microbatches 2 --microbatch-size 4", {"microbatches": 2, "microbatch_size": 4}),
        ("--stages 2 --chunks 3 --schedule gpipe", {"stages": 2, "chunks": 3, "schedule": "gpipe"}),
        ("--cuts a/1,a[2] --cuts b --remat full", {"cuts": ("a/1", "a[2]", "b"), "remat": "full"}),
        ("--sequence-parallel", {"sequence_parallel": True}),
        ("--no-sequence-parallel", {"sequence_parallel": False}),
        ("--fuse", {"fuse": True}),
        ("--no-fuse", {"fuse": False}),
    ],
)
@pytest.mark.parametrize("verb", ["train", "verify"])
def test_only_the_pins_given_reach_the_planner(cli, monkeypatch, verb, flags, pins):
    seen = []
    monkeypatch.setattr(mw, "plan", lambda task, cluster, **pins: sys.exit(seen.append(pins)))
    cli(f"{verb} job.py {flags}")
    assert seen == [pins]


@pytest.mark.parametrize("flags", ["--data a.txt --data b.txt", "--data a.txt b.txt --steps 1"])
def test_data_takes_several_files(cli, tmp_path, flags):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("text")
    assert "'a.txt', 'b.txt' is too short: it has 10" in cli(f"train gpt-tiny {flags}")[2]


@pytest.mark.parametrize(
    ("line", "source", "message"),
    [
        ("train gpt-tinny", "", "'gpt-tiny'"),
        ("train gpt-tiny --data [red]x.txt", "", "'[red]x.txt' does not exist"),
        ("train gpt-tiny notes.txt", "", "Put --data before"),
        ("train gpt-tiny --steps 0", "", "--steps"),
        ("train missing.py", "", "no file 'missing.py'"),
        ("launch -n 2 missing.py", "", "no file 'missing.py'"),
        ("launch -n 0 job.py", "", "-n"),
        ("train job.py", "x = 1", "defines no `task`"),
        ("train job.py", "\ntask = (", "'job.py', line 2: SyntaxError"),
        ("train job.py", "\n\nimport not_there", "'job.py', line 3: ModuleNotFoundError"),
        ("train job.py", TASK.replace('["y"])', '["z"])') + DATA, "line 6: KeyError: 'z'"),
        ("train job.py", TASK, "defines no `data`"),
        ("train job.py", TASK + "data = batch", "is a dict"),
        ("train job.py", TASK + "data = []", "no batch"),
        ("train job.py --data a.txt", TASK + DATA, "Leave out --data"),
        ("train job.py --learning-rate 1 --batch 2", TASK + DATA, "--batch and --learning-rate"),
        ("train job.py --export out", TASK + DATA, "has another model"),
        ("train job.py --metrics .", TASK + DATA, "Cannot write metrics"),
        ("train gpt-tiny --learning-rate nan", "", "out of range"),
        ("train gpt-tiny --held-out 5", "", "share is 5"),
        ("train job.py --checkpoints=", TASK + DATA, "'--checkpoints': it is empty"),
        ("train job.py --profile=", TASK + DATA, "'--profile': it is empty"),
        ("train gpt-tiny --restarts 1", "", "needs --checkpoints"),
        ("train gpt-tiny --eval-every 1", "", "needs --held-out"),
        ("train resnet-50 --sequence 8", "", "takes images"),
        ("train resnet-50", "", "--data FOLDER"),
        ("train job.py --data-parallel 3 --tensor 1", TASK + DATA, "3"),
        ("train job.py", TASK + DATA + "layouts = {'v': ()}", "'v'"),
        ("verify job.py", TASK.replace('np.full(8, 3, "float32")', "mw.Spec((8,))"), "no batch"),
    ],
    ids=lambda value: value[-40:],
)
def test_bad_input_is_one_message_and_status_2(cli, line, source, message):
    status, _, err = cli(line, source)
    assert status == 2
    assert message in err.partition("Error: ")[2]
    assert "Traceback" not in err


def test_a_loss_that_is_not_finite_fails_and_leaves_valid_json(cli):
    source = TASK + "data = [batch, {'y': batch['y'] * np.nan}, batch]"
    status, out, err = cli("train job.py --json", source)
    assert status == 2
    assert "step 2" in err
    assert "NaN" not in out
    assert records(out)[0]["loss"] == 9


def test_verify_uses_the_example_when_there_is_no_data(cli):
    status, out, _ = cli("verify job.py --microbatches 3 --json", TASK)
    (report,) = records(out)
    assert (status, report["agrees"], list(report["gradients"])) == (0, True, ["w"])


def test_verify_exits_1_on_a_difference(cli):
    # A root mean square of uneven rows is not the mean of its halves'.
    source = TASK.replace("np.full(8, 3, ", "np.arange(8, dtype=").replace("** 2)", "** 2) ** 0.5")
    source = source.replace("0.25), batch", "0.25), batch, exact=False")
    status, out, _ = cli("verify job.py --microbatches 2 --json", source)
    assert (status, records(out)[0]["agrees"]) == (1, False)


@pytest.mark.slow
def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "meshwright", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--data-parallel" in done.stdout
    assert "typer" in loaded
    assert not loaded & {"jax", "numpy", "flax", "grain"}


@pytest.mark.slow
def test_an_error_in_every_process_is_shown_once():
    done = commands.run("train", "gpt-tiny", "--processes", 2, "--data", "missing.txt", "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("Error: Data file 'missing.txt' does not exist.")
    assert done.stderr.count("\n") == 1


@pytest.mark.slow
def test_gpt_tiny_learns_english_on_two_processes(tmp_path):
    from pydoc_data.topics import topics

    english = tmp_path / "english.txt"
    english.write_bytes(
        " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")[:35_000]
    )
    done = commands.run("train", "gpt-tiny", "--data", english, "--processes", 2, "--json")
    assert done.returncode == 0, done.stderr
    steps = records(done.stdout)
    assert [record["step"] for record in steps] == list(range(1, 101))
    assert steps[0]["loss"] > 4.5
    assert np.mean([record["loss"] for record in steps[-5:]]) < 3.0


def test_a_preset_ends_with_text_that_is_safe_to_print(cli, monkeypatch):
    from meshwright.models.presets import PRESETS

    config = mw.models.GPT2Config(vocabulary=300, context=8, width=4, heads=1, layers=1)
    monkeypatch.setitem(PRESETS, "gpt-tiny", dataclasses.replace(PRESETS["gpt2"], config=config))
    status, out, _ = cli(f"train gpt-tiny --steps 1 --data-parallel {jax.device_count()}")
    plan, _, sample = out.partition("Generated text:\n")
    assert (status, "tokens/embedding" in plan) == (0, True)
    assert len(sample) > 200
    assert sample.replace("\n", "").isprintable()
