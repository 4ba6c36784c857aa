"""`meshwright plan` for several sizes, with the run's length and price, and `--batch max`."""

import json
from pathlib import Path

import pytest

TASK = """
import jax.numpy as jnp, optax, meshwright as mw
def init():
    return {"table": jnp.ones((64, 4096)), "w": jnp.ones((4096, 4096))}
def loss(model, batch):
    return jnp.tanh(model["table"][batch] @ model["w"]).mean()
task = mw.Task(init, loss, optax.adam(0.1), mw.Spec((64, 512), "int32"))
"""


@pytest.fixture(autouse=True)
def job(tmp_path):
    (tmp_path / "job.py").write_text(TASK)
    (tmp_path / "floats.py").write_text(
        TASK.replace("[batch]", "[0] * batch[:, :1]").replace(', "int32"', "")
    )


def as_json(command, flags):
    status, out, err = command(f"plan {flags} --json")
    assert status == 0, err
    return json.loads(out)


def test_each_size_gets_its_plan_days_and_dollars(command):
    flags = "job.py --cluster h100:16,2 --tokens 1.5T --price 2.50"
    sizes = as_json(command, f"{flags} --html page.html")["sizes"]
    assert [size["devices"] for size in sizes] == [2, 16]
    text, page = command(f"plan {flags}")[1], Path("page.html").read_text()
    for size in sizes:
        alone = as_json(command, f"job.py --cluster h100:{size['devices']}")
        assert size["plan"] == alone
        rate = 64 * 512 / alone["estimate"]["step_seconds"]
        hours = 1.5e12 / rate / 3600
        assert size["tokens_per_second"] == pytest.approx(rate)
        assert size["days"] == pytest.approx(hours / 24)
        assert size["dollars"] == pytest.approx(2.5 * size["devices"] * hours)
        assert f"${size['dollars']:,.0f}" in text
        assert page.count(f">${size['dollars']:,.0f}<") == 2  # In the table, and in the plot.
    assert page.count("<polyline") == 2


def test_one_size_is_priced_under_its_plan_and_slices_are_hosts(command):
    found = as_json(command, "floats.py --cluster tpu-v5p:4x2 --steps 1000")
    (size,) = found["sizes"]
    assert (size["devices"], size["hosts"], found["estimate"]["tokens_per_second"]) == (8, 2, None)
    assert size["device_hours"] == pytest.approx(8000 * found["estimate"]["step_seconds"] / 3600)


def test_a_size_that_is_too_small_is_a_row_unless_all_are(command):
    line = "plan job.py --memory 200MB --cluster h100:1"
    status, out, _ = command(f"{line},8")
    assert (status, "none fits" in out, "No plan fits in memory on 1 device" in out) == (
        0,
        True,
        True,
    )
    assert command(line.replace("200", "2") + ",2")[0] == 2


def test_the_largest_batch_fits_and_one_more_row_does_not(command):
    flags = "job.py --cluster h100:2 --memory 2GB --reserve 0.1"
    found = as_json(command, f"{flags} --batch max")
    rows = found["sizes"][0]["rows"]
    assert found["microbatches"] == 1
    assert 1.7e9 < found["estimate"]["peak_bytes"] <= 1.8e9
    assert "fits in memory" in command(f"plan {flags} --microbatches 1 --batch {rows + 1}")[2]
    assert as_json(command, f"{flags} --batch max --microbatches 3")["sizes"][0]["rows"] > 2 * rows


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens 1,000", "without commas"),
        ("--tokens 1e99", "from 1 to 1e18"),
        ("--tokens 1T --price -1", "--price cannot read"),
        ("--price 2", "Add --tokens"),
        ("--tokens 1T --steps 5", "Leave one out"),
        ("--batch most", "a number of rows, or `max`"),
        ("--batch max --microbatch-size 2", "any batch fits"),
        ("--cluster h100:8,16 --save p.json", "one size"),
        ("--cluster h100:16x2", "Write h100:32"),
        ("--cluster h100:8x0", "1 or more"),
        ("--cluster h100:8,", "cannot read"),
        ("--cluster h100:99999999", "past the limit"),
    ],
)
def test_bad_flags_name_the_fix(command, flags, message):
    status, _, err = command(f"plan job.py {flags}")
    assert (status, message in err) == (2, True), err


def test_tokens_need_token_ids(command):
    assert "with --steps" in command("plan floats.py --tokens 1T")[2]
