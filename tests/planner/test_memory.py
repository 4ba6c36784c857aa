"""The reserve, recomputation by layer, and the advice where nothing fits."""

import ast
import functools
import re

import pytest

import meshwright as mw
from benchmarks.planning import gpt
from meshwright.hardware.compile_targets import CARDS
from meshwright.hardware.gpu_memory import TUNED_SHARE

WHOLE = {"data": 1, "microbatches": 1, "fuse": True}


@functools.cache
def task(rows=32, scanned=False, width=1024):
    return gpt.task(width, 8, 8, rows, vocabulary=1024, length=1024, dropout=0, scanned=scanned)


def a100(devices, memory, **options):
    return mw.Cluster("a100", devices, memory=memory, **options)


def peak(task, **pins):
    return mw.plan(task, a100(1, "1 TB"), **WHOLE, **pins).estimate.peak_bytes


@pytest.mark.parametrize("name", CARDS)
def test_a_step_5_percent_over_its_estimate_fits_in_jax_s_pool(name):
    assert mw.Cluster(name, 1).usable / 0.95 <= TUNED_SHARE * CARDS[name].memory
    assert a100(1, CARDS[name].memory).usable / 0.95 <= TUNED_SHARE * CARDS[name].memory


def test_the_search_leaves_the_reserve_free_unless_a_given_memory_holds_nothing_else():
    plain = peak(task(), remat="none")
    assert mw.plan(task(), a100(1, plain, reserve=0), **WHOLE).remat == "none"
    assert mw.plan(task(), a100(1, plain), **WHOLE).estimate.peak_bytes <= 0.85 * plain
    assert "it may run out" in " ".join(
        mw.plan(task(), a100(1, plain), remat="none", **WHOLE).notes
    )
    with pytest.raises(mw.Error, match="of which 5% is kept in reserve"):
        mw.plan(task(), a100(1, plain, reserve="5%"), remat="none", **WHOLE)


def test_a_preset_never_fills_its_reserve():
    assert 72e9 < peak(task(192), remat="none") < 80e9
    for cluster in (mw.Cluster("a100", 1), a100(1, "80 GB")):
        with pytest.raises(mw.Error, match="of which 10% is kept in reserve"):
            mw.plan(task(192), cluster, remat="none", **WHOLE)


@pytest.mark.parametrize("reserve", [1, -0.1, "much", "100%", float("nan")])
def test_a_reserve_is_a_share(reserve):
    with pytest.raises(mw.Error, match="is not a share below 1"):
        mw.Cluster("h100", 8, reserve=reserve)


@pytest.mark.parametrize("scanned", [False, True])
def test_only_as_many_layers_are_recomputed_as_must_be(scanned):
    own = task(scanned=scanned)
    cluster = a100(1, (peak(own, remat="none") + peak(own, remat="full")) / 2, reserve=0)
    planned = functools.partial(mw.plan, own, cluster, **WHOLE)
    plan = planned()
    assert 1 < plan.remat_layers < 8
    with pytest.raises(mw.Error, match="fits in memory"):
        planned(remat=plan.remat, remat_layers=plan.remat_layers - 1)
    every = planned(remat=plan.remat)
    assert every.remat_layers is None
    assert plan.estimate.step_seconds < every.estimate.step_seconds


def test_the_time_of_recomputation_grows_with_the_layers():
    pins = [{"remat": "none"}, {"remat": "full", "remat_layers": 2}, {"remat": "full"}]
    plans = (mw.plan(task(), a100(1, "1 TB"), **WHOLE, **each) for each in pins)
    none, some, every = (plan.estimate.time["recomputation"] for plan in plans)
    assert some - none == pytest.approx((every - none) / 4, rel=0.05)


def pins_in(text):
    return {name: ast.literal_eval(x) for name, x in re.findall(r"(\w+)=('\w+'|\w+)", text)}


@pytest.mark.parametrize(
    ("devices", "pins"),
    [
        (1, {}),
        (2, {"microbatches": 1}),
        (4, {"tensor": 2, "remat": "none", "microbatch_size": 32}),
        (4, {"stages": 2, "schedule": "gpipe", "shard": "none", "remat": "none"}),
        (8, {"data": 8, "shard": "none", "fuse": False}),
    ],
)
def test_the_advice_works_when_it_is_followed(devices, pins):
    planned = functools.partial(mw.plan, task(scanned=True, width=2048))
    with pytest.raises(mw.Error, match="fits in memory") as error:
        planned(a100(devices, "3 GB", reserve=0.1), **pins)
    text = str(error.value)
    least = int(re.search(r"at least ([\d,]+) bytes", text)[1].replace(",", ""))
    assert planned(a100(devices, least), **pins).estimate.peak_bytes == least
    count, settings = re.search(r"would do has (\d+) devices, with (.*)", text).groups()
    larger = a100(int(count), "3 GB", reserve=0.1)
    assert planned(larger, **pins_in(settings)).estimate.peak_bytes <= 2.7e9
    assert planned(larger).estimate.peak_bytes <= 2.7e9
    for settings in re.findall(r"With fewer pins it fits: (.*)", text):
        assert planned(a100(devices, "3 GB", reserve=0.1), **pins_in(settings)).devices == devices
