"""Every shell block of the manual, line by line, in a fresh clone and a fresh environment.

`make test-manual` runs this. It tests what is committed.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
from manual import PAGES, ROOT, blocks
from PIL import Image

SECONDS = 1500

pytestmark = pytest.mark.timeout(2 * SECONDS)


def commands():
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    found = dict.fromkeys(re.sub(r"\s+#.*", "", line) for line in lines)
    # What CI runs by itself need not run twice.
    return [line for line in found if line not in (ROOT / ".ci" / "run").read_text().splitlines()]


def run(lines, folder, environment):
    """Run the lines side by side, and stop all that they started if one hangs."""
    log = folder.with_suffix(".log")
    with log.open("w") as output:
        options = {"cwd": folder, "env": environment, "stdout": output, "stderr": output}
        running = [subprocess.Popen(["sh", "-ec", x], process_group=0, **options) for x in lines]
    try:
        statuses = [process.wait(SECONDS) for process in running]
    finally:
        for process in running:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    assert not any(statuses), log.read_text()[-5000:]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual") / "meshwright"
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def environment(clone):
    """That of a user who has made an empty virtual environment, and entered it."""
    venv = clone.parent / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    own = {name: x for name, x in os.environ.items() if not name.startswith(("MAKE", "PYTHONPATH"))}
    constraints = [*own.get("PIP_CONSTRAINT", "").split(), str(clone / "constraints.txt")]
    variables = own | {
        "PATH": f"{venv / 'bin'}{os.pathsep}{own['PATH']}",
        "PIP_CONSTRAINT": " ".join(constraints),
        "MESHWRIGHT_CACHE": str(clone.parent / "cache"),
        "FIRST_HOST": "127.0.0.1",
        "ARGS": "meshwright-dp torch-ddp --rounds 1 --steps 1 --rows 8",  # For `make bench`.
    }
    run([f"pip install --quiet {shlex.quote(str(clone))}"], clone, variables)
    return variables


@pytest.fixture
def home(tmp_path):
    """A folder with the user's files that the manual names."""
    folder = tmp_path / "home"
    random = np.random.default_rng(0)
    for name in ("cats", "dogs"):
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(5):
            pixels = random.integers(256, size=(48, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / "photos" / name / f"{number}.jpg")
    (folder / "notes.txt").write_text(topics["assignment"][:4000], "utf-8")
    (folder / "chats.jsonl").write_text(blocks(ROOT / "docs" / "fine-tuning.md", "text")[0])
    (folder / "script.py").write_text(blocks(ROOT / "README.md", "python")[0])
    (folder / "job.py").write_text(blocks(ROOT / "docs" / "command-line.md", "python")[0])
    shutil.copy(ROOT / "examples" / "cluster" / "train.py", folder)
    return folder


@pytest.mark.parametrize("line", commands())
def test_a_command_succeeds_and_writes_what_it_names(line, clone, home, environment):
    in_the_clone = line.startswith(("make ", "pip ")) or " -m benchmarks" in line
    lines = [f"RANK={rank}; {line}" for rank in range(2)] if "$RANK" in line else [line]
    run(lines, clone if in_the_clone else home, environment)
    for name in re.findall(r"--(?:html|export|save|checkpoints) (\S+)", line):
        assert (home / name).exists()


def test_the_slurm_script_starts_the_example(home, environment):
    """With a stand-in for `srun`, which runs one task."""
    script = shlex.quote(str(ROOT / "examples" / "cluster" / "slurm.sbatch"))
    run([f'srun() {{ shift; "$@"; }}; . {script}'], home, environment)
    assert list((home / "run").glob("*-step-200"))
