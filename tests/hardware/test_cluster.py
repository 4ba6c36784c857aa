import dataclasses
import json

import commands
import jax
import pytest

import meshwright as mw
from meshwright.hardware import local, probes


@pytest.mark.parametrize(
    ("name", "platform", "figures"),
    [
        ("a100", "gpu", (312e12, 80e9, 2.0e12, 300e9, 1)),
        ("A100 40GB", "gpu", (312e12, 40e9, 1555e9, 300e9, 1)),
        ("H100", "gpu", (989e12, 80e9, 3.35e12, 450e9, 1)),
        ("h200", "gpu", (989e12, 141e9, 4.8e12, 450e9, 1)),
        ("b200", "gpu", (2250e12, 180e9, 8e12, 900e9, 1)),
        ("tpu-v4", "tpu", (275e12, 32 * 2**30, 1.2e12, 45e9, 6)),
        ("TPU v5e", "tpu", (197e12, 16 * 2**30, 819e9, 45e9, 4)),
        ("v5p", "tpu", (459e12, 95 * 2**30, 2765e9, 90e9, 6)),
        ("tpu_v6e", "tpu", (918e12, 32 * 2**30, 1638e9, 90e9, 4)),
    ],
)
def test_presets_have_the_vendors_figures(name, platform, figures):
    cluster = mw.Cluster(name, 64)
    speeds, link = cluster.speeds, cluster.speeds.link
    found = speeds.flops, cluster.memory, speeds.memory_bandwidth, link.bandwidth, link.count
    assert (cluster.devices, cluster.platform, found) == (64, platform, figures)
    assert speeds.network.bandwidth < link.bandwidth


def test_a_group_that_leaves_its_host_uses_the_network():
    cluster = mw.Cluster("a100", 24)
    rates = {span: cluster.connection(span).bandwidth for span in (2, 3, 8, 24)}
    assert (cluster.hosts, rates) == (3, {2: 300e9, 3: 25e9, 8: 300e9, 24: 25e9})
    assert mw.Cluster("a100", 6).connection(3).bandwidth == 300e9
    assert mw.Cluster("a100", 24, host_devices=4).connection(8).bandwidth == 25e9


def test_memory_overrides_the_presets():
    assert mw.Cluster("a100", 8, memory=40e9) == mw.Cluster("a100", 8, memory="40 GB")
    assert mw.Cluster("a100", 8, memory=1000).memory == mw.Cluster.local(memory=1000).memory == 1000


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mw.Cluster("h1000", 8), mw.Error, "'h100'.*'tpu-v6e'"),
        (lambda: mw.Cluster(8, "h100"), TypeError, "name"),
        (lambda: mw.Cluster("h100", 0), mw.Error, "devices=0"),
        (lambda: mw.Cluster("h100", "8"), TypeError, "devices"),
        (lambda: mw.Cluster("h100", 8, memory=-1), mw.Error, "memory=-1"),
        (lambda: mw.Cluster("h100", 8, memory=[1]), TypeError, "memory"),
        (lambda: mw.Cluster.local(9), mw.Error, "there are 8"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.fixture
def measurements(tmp_path, monkeypatch):
    """An empty cache, and the devices of each measurement, which here gives an A100's figures."""
    calls = []

    def measure(devices):
        calls.append(devices)
        return dataclasses.replace(mw.Cluster("a100", 1).speeds, products=((64, len(calls)),))

    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(probes, "measure", measure)
    monkeypatch.setattr(local, "speeds", local.speeds.__wrapped__)
    return calls


def test_a_local_cluster_measures_only_when_asked_and_only_once(measurements):
    cluster = mw.Cluster.local(4)
    assert (cluster.devices, cluster.platform, repr(cluster)) == (4, "cpu", "Cluster.local(4)")
    assert {cluster} == {mw.Cluster.local(jax.devices()[:4])} != {mw.Cluster.local()}
    assert cluster.memory == mw.Cluster.local(1).memory // 4 > 0
    assert not measurements
    assert cluster.speeds == mw.Cluster.local(4).speeds != mw.Cluster.local(2).speeds
    assert list(map(len, measurements)) == [4, 2]


def test_a_damaged_cache_is_measured_again(measurements, tmp_path):
    good = dataclasses.asdict(mw.Cluster.local().speeds)
    (path,) = (tmp_path / "cache").rglob("*.json")
    damages = ["", "[]", "{}", *(json.dumps(good | {"flops": bad}) for bad in (0, "fast"))]
    for count, damage in enumerate(damages, 2):
        path.write_text(damage)
        assert mw.Cluster.local().speeds.products == ((64, count),)


def test_a_cache_that_cannot_be_written_is_no_error(measurements, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert mw.Cluster.local().speeds.products == ((64, 1),)


JOB = """
import dataclasses, json, os, sys, jax, meshwright as mw
mw.initialize(cpu_devices=2)
folder = os.path.join(sys.argv[1], str(jax.process_index()))
os.environ["MESHWRIGHT_CACHE"] = folder
cluster = mw.Cluster.local()
found = {"memory": cluster.memory, "hosts": cluster.hosts, **dataclasses.asdict(cluster.speeds)}
with open(folder + ".json", "w") as file:
    json.dump(found, file)
"""


@pytest.mark.slow
def test_processes_measure_together_and_get_the_same_figures(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    runs = []
    # The second time only the first process has a cache, and the other must not measure alone.
    for _ in range(2):
        done = commands.run("launch", "-n", 2, tmp_path / "job.py", tmp_path)
        assert done.returncode == 0, done.stderr
        runs += [json.loads((tmp_path / f"{n}.json").read_text()) for n in range(2)]
    assert not (tmp_path / "1").exists()
    found = runs[0]
    assert runs == [found] * 4
    assert (found["hosts"], found["measured"], len(found["products"])) == (2, True, 2)
    assert found["memory"] == mw.Cluster.local(4).memory
    assert found["link"] != found["network"]
    # Wide enough for any machine and load, and too narrow for a probe that XLA optimised away.
    assert all(1e7 < rate < 1e14 for _, rate in found["products"])
    assert 1e6 < found["memory_bandwidth"] < 1e13


@pytest.mark.parametrize("speedup", [1, 1000])
def test_a_probe_lasts_until_starting_it_no_longer_counts(monkeypatch, speedup):
    """On a stand-in clock, a program takes 1 ms to start and a repeat 1 ms / `speedup`."""
    counts = []
    monkeypatch.setattr(jax, "jit", lambda *_, **__: lambda x, y, count: counts.append(count))
    monkeypatch.setattr(probes, "_best", lambda run, x: run(x) or 1e-3 * (1 + counts[-1] / speedup))
    mesh = mw.mesh(2, network=1, link=2)
    assert probes._seconds(mesh, None, (1,), "float32", 2) == pytest.approx(
        1e-3 / speedup, rel=0.12
    )
