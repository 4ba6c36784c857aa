import json
from pathlib import Path

import pytest

import meshwright as mw

PLAN = json.loads((Path(__file__).parent / "fixtures" / "plan-format-1.json").read_text())
CLUSTER = 'preset = "a100"\ndevices = 8\n'

pytestmark = pytest.mark.timeout(60)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLUSTER + "name = " + "[\n" * 5000 + "]\n" * 5000, "limit of 64 levels"),
        (CLUSTER + "name = " + "{a=" * 100 + "1" + "}" * 100, "limit of 64 levels"),
        (CLUSTER + "a." * 900 + "a = 1", "limit of 64 levels"),
        (CLUSTER + "a." * 40_000 + "a = 1", "2,000 characters"),
        (CLUSTER + "# Nothing\n" * 20_000, "100,000 bytes"),
        ('preset = "a100"\ndevices = 1000000000', "too large.*1,048,576"),
    ],
    ids=["arrays", "tables", "a dotted key", "a longer one", "a large file", "devices"],
)
def test_a_cluster_file_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "cluster.toml").write_text(text)
    with pytest.raises(mw.Error, match=message):
        mw.Cluster.load(tmp_path / "cluster.toml")


def alternatives(depth):
    plan = PLAN | {"alternatives": [], "variables": []}
    for _ in range(depth):
        inner = {key: value for key, value in plan.items() if key != "format_version"}
        plan = plan | {"alternatives": [inner]}
    return plan


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000, "limit of 64 levels"),
        (json.dumps(alternatives(200)), "limit of 64 levels"),
        (json.dumps(PLAN | {"microbatches": 10**9}), "microbatches.*1,048,576"),
        (json.dumps(PLAN | {"chunks": 10**9}), "chunks.*1,048,576"),
        (json.dumps(PLAN | {"data": 10**9}), "data.*1,048,576"),
    ],
    ids=["arrays", "alternatives", "microbatches", "chunks", "data"],
)
def test_a_plan_file_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(mw.Error, match=message):
        mw.Plan.load(tmp_path / "plan.json")
