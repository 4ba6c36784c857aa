import pytest

import meshwright as mw
from meshwright.hardware import units
from meshwright.hardware.presets import Link

LAB = """\
devices = 16
host_devices = 4
memory = "48 GiB"
flops = "362 TFLOP/s"
memory_bandwidth = "864 GB/s"

[link]
bandwidth = "32 GB/s"
latency = "5 µs"

[network]
bandwidth = "100 Gb/s"
latency = "0.02 ms"
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **options):
        (tmp_path / "lab.toml").write_bytes(text.encode(encoding))
        return mw.Cluster.load(tmp_path / "lab.toml", **options)

    return load


def test_a_file_without_a_preset(load):
    cluster = load(LAB)
    assert (cluster.name, cluster.devices, cluster.hosts) == ("lab", 16, 4)
    assert (cluster.memory, cluster.speeds.flops) == (48 * 2**30, 362e12)
    assert cluster.speeds.memory_bandwidth == 864e9
    assert cluster.speeds.link == Link(32e9, pytest.approx(5e-6))
    assert cluster.speeds.network == Link(12.5e9, pytest.approx(2e-5))
    assert load(LAB, memory=1e9).memory == 10**9


def test_a_file_changes_only_what_it_names_of_a_preset(load):
    assert load('name = "tpu-v4"\npreset = "v4"\ndevices = 64') == mw.Cluster("tpu-v4", 64)
    speeds = load('preset="a100"\ndevices=64\nflops=1e14\nnetwork.bandwidth="400Gbps"').speeds
    assert (speeds.link.bandwidth, speeds.network.bandwidth) == (300e9, 50e9)
    assert speeds.float32_flops == pytest.approx(5e13)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_how_a_file_was_saved_does_not_matter(load, encoding, end):
    assert load(LAB.replace("\n", end).replace(" =", "\xa0=").rstrip(), encoding) == load(LAB)


@pytest.mark.parametrize(
    ("dimension", "amount", "spellings"),
    [
        (units.BYTES, 80e9, ["80 GB", "80gb", "80G", "80\xa0GB", "0.08 TB", "80_000 MB", 8e10]),
        (units.BYTES, 80 * 2**30, ["80GiB", "80 Gi", "81920 MiB"]),
        (units.BANDWIDTH, 50e9, ["400 Gb/s", "400Gbps", "400 gbps", "400 Gbit/s", "0.4 Tb/s"]),
        (units.BANDWIDTH, 50e9, ["50 GB/s", "50 GBps", "50 GB / sec", "50 gigabytes/s", "5e10"]),
        (units.FLOPS, 312e12, ["312 TFLOP/s", "312 TFLOPS", "312tflops", "0.312 PFLOPs/s"]),
        (units.SECONDS, 5e-6, ["5 us", "5\xb5s", "5 \u03bcs", "0.005 ms", "5 microseconds", 5e-6]),
    ],
)
def test_units(dimension, amount, spellings):
    for text in spellings:
        assert units.quantity("x", text, dimension) == pytest.approx(amount), text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory =", "memroy =", "unknown key 'memroy'.*'memory'"),
        ("[link]", "[nvlink]", "unknown key 'nvlink.bandwidth'.*'link.bandwidth'"),
        ("[link]", "[gpu]\n[link]", "unknown key 'gpu'"),
        ("[network]", "dispatch = 0\n[network]", r"Move 'dispatch' above \[link\]"),
        ('"48 GiB"', "48 GiB", "line 3.*quotes"),
        ('"48 GiB"', "48", "memory = 48 is not understood.*80 GB"),
        ('"48 GiB"', "true", "memory = True"),
        ('"48 GiB"', '"48 GB/s"', "not understood"),
        ('"48 GiB"', '"1,024 GB"', "without commas"),
        ('"48 GiB"', '"-48 GB"', "out of range"),
        ('"48 GiB"', '"0 GB"', "out of range"),
        ('"100 Gb/s"', '"100 gb/s"', "for bytes or .* for bits"),
        ('"100 Gb/s"', '"100 GBPS"', "for bytes or .* for bits"),
        ('"100 Gb/s"', '"100G"', "for bytes or .* for bits"),
        ('"0.02 ms"', "20", "network.latency = 20"),
        ("devices = 16", "devices = 1.5", "not a count"),
        ("devices = 16", "", "'devices' is missing"),
        ("devices = 16", 'devices = 16\npreset = "l40"', "Unknown device 'l40'"),
        ("devices = 16", 'devices = 16\nplatform = "npu"', "platform = 'npu'"),
        ("host_devices = 4", "", "'host_devices' is missing"),
        ('bandwidth = "100 Gb/s"', "", "'network.bandwidth' is missing"),
    ],
)
def test_a_fault_names_the_file_and_the_key(load, old, new, message):
    with pytest.raises(mw.Error, match=f"lab.toml.*{message}"):
        load(LAB.replace(old, new))


def test_a_file_that_cannot_be_read(load, tmp_path):
    with pytest.raises(mw.Error, match="No such file"):
        mw.Cluster.load(tmp_path / "absent.toml")
    with pytest.raises(mw.Error, match="Save it as UTF-8"):
        load(LAB, "cp1252")
