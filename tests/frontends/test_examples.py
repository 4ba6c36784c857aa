import subprocess
import sys
from pathlib import Path

import commands
import pytest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linen_model", "keras_model", "equinox_model", "custom_loop"])
def test_the_example_learns(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    done = subprocess.run(
        [sys.executable, path],
        env=commands.environment(),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    # Guessing among the four labels gets 0.25.
    assert float(done.stdout.split("accuracy")[-1]) > 0.8
