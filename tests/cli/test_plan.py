import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import meshwright as mw

NAME = "<img src=x onerror=alert(1)>&amp;"
TASK = f"""
import jax.numpy as jnp, numpy as np, optax, meshwright as mw
data = [np.ones((8, 4), "int32")] * 2
def init():
    return {{"first": jnp.full((4, 4), 0.5), {NAME!r}: jnp.ones((4, 4))}}
def loss(model, batch):
    return jnp.mean(model["first"][batch] @ model[{NAME!r}])
task = mw.Task(init, loss, optax.sgd(0.1), data[0])
"""
CHROMIUM = next(filter(shutil.which, ["chromium", "chromium-browser", "google-chrome"]), None)


@pytest.fixture(autouse=True)
def job(tmp_path):
    (tmp_path / "job.py").write_text(TASK)
    (tmp_path / "other.py").write_text(TASK.replace("first", "second"))
    (tmp_path / "lab.toml").write_text('preset = "a100"\ndevices = 4\nmemory = "2 GiB"')


def test_a_saved_plan_trains_its_own_model_on_its_own_devices_only(command):
    status, out, err = command(
        "plan job.py --cluster h100:8 --data-parallel 8 --save p.json --json"
    )
    assert status == 0, err
    assert json.loads(out) == json.loads(Path("p.json").read_text())
    status, out, _ = command("train job.py --plan p.json")
    assert (status, str(mw.Plan.load("p.json")) in out, "Loss 2 at step 1" in out) == (
        0,
        True,
        True,
    )
    for line, message in [
        ("train other.py --plan p.json", "'p.json' was made for another model than 'other.py'"),
        ("train job.py --plan p.json --cpu-devices 8 --stages 2", "Leave out the pins ('stages')"),
        ("train job.py --plan job.py", "'job.py' is damaged"),
    ]:
        status, _, err = command(line)
        assert (status, message in err) == (2, True), err
    command("plan job.py --cluster lab.toml --save p.json")
    assert (
        "'p.json' is for 4 devices, and this job has 8" in command("train job.py --plan p.json")[2]
    )


def test_the_batch_and_the_sequence_reach_the_estimate(command):
    def activations(flags):
        line = f"plan job.py --cluster lab.toml --data-parallel 4 --microbatches 1 {flags} --json"
        return json.loads(command(f"{line} --remat none")[1])["estimate"]["memory"][0][
            "activations"
        ]

    assert activations("--batch 16 --sequence 12") == 6 * activations("") > 0


@pytest.mark.slow
def test_check_lists_the_reduction_of_the_gradients(command):
    line = "plan job.py --cluster h100:16 --batch 16 --data-parallel 16 --shard none --check"
    status, out, err = command(f"{line} --json --html r.html")
    assert status == 0, err
    record = json.loads(out)
    (reduction,) = record["collectives"]
    assert (reduction["kind"], reduction["axis"]) == ("all-reduce", "data")
    assert reduction["nbytes"] == pytest.approx(2 * 16 * 4, abs=8)
    assert 2 * 16 * 4 < record["check"]["peak_bytes"] < record["check"]["memory"]
    assert all(text in Path("r.html").read_text() for text in ("all-reduce", "The step compiles"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected", "message"),
    [
        ("os.abort()", 128 + signal.SIGABRT, "The compiler was ended by signal 6"),
        ("raise jax.errors.JaxRuntimeError('INTERNAL: no')", 2, "does not compile for simulated"),
    ],
)
def test_a_compiler_that_fails_leaves_a_message_and_the_plan(command, fault, expected, message):
    Path("job.py").write_text(
        f"{TASK}\nimport jax, os, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"def fail(*_, **__): {fault}\njax.stages.Lowered.compile = fail"
    )
    status, out, err = command("plan job.py --cluster tpu-v4:2 --check --json --save p.json")
    assert (status, message in err, "Traceback" in err) == (expected, True, False), err
    assert json.loads(out) == json.loads(Path("p.json").read_text())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cluster h100", "such as h100:512"),
        ("--cluster h101:8", "'h100'"),
        ("--cluster h100:0", "devices=0"),
        ("--cluster absent.toml", "'absent.toml'"),
        ("--cluster h100:8 --cpu-devices 8", "Leave one out"),
        ("--cluster h100:8 --memory 100B", "memory"),
        ("--cluster h100:1 --html job.py/x.html", "Cannot write 'job.py/x.html'"),
    ],
)
def test_bad_input_is_one_message(command, flags, message):
    status, _, err = command(f"plan job.py {flags}")
    assert (status, message in err) == (2, True), err


@pytest.fixture
def report(command, tmp_path):
    line = "plan job.py --cluster h100:2 --stages 2 --microbatches 4 --schedule 1f1b --html r.html"
    status, _, err = command(line)
    assert status == 0, err
    return tmp_path / "r.html"


def test_the_page_escapes_names_and_refers_to_nothing(report):
    page = report.read_text()
    assert "&lt;img src=x onerror=alert(1)&gt;&amp;amp;" in page
    assert not any(part in page for part in ("<img", "<script", "<link", "://", "url("))


MEASURE = """<meta charset="utf-8"><iframe src="r.html" width="1100" onload="
const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
document.body.textContent = JSON.stringify({
  images: all('img').length,
  named: all('td').some(cell => cell.textContent == NAME),
  passes: all('path').map(path => path.getAttribute('d').split('M').length - 1),
  drawn: all('path').every(path => path.getBBox().width > 0),
  bars: all('.memory').filter(bar => bar.getBBox().width > 0).length,
  overflows: page.documentElement.scrollWidth > 1100,
})"></iframe>"""


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="No Chromium or Chrome is on the PATH.")
def test_a_browser_draws_the_page_and_shows_names_as_text(report, tmp_path):
    (tmp_path / "measure.html").write_text(f"<script>NAME = {json.dumps(NAME)}</script>{MEASURE}")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    line = [CHROMIUM, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run(
        [*line, (tmp_path / "measure.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(done.stdout.partition("<body>")[2].partition("</body>")[0])
    assert sum(seen.pop("passes")) == 2 * 4 * 2
    assert seen.pop("bars") >= 4
    assert seen == {"images": 0, "named": True, "drawn": True, "overflows": False}
