import dataclasses
import itertools
import random

import jax
import numpy as np
import pytest

import meshwright as mw
from meshwright.sharding.topology import device_grid, host_size, transfer_fault


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100"
    coords: tuple = ()
    core_on_chip: int = 0


def tpus(slices):
    """Slices of 4 x 4 x 2 chips, with a process for each 2 x 2 x 1."""
    places = itertools.product(range(slices), range(2), range(4), range(4))
    return [
        Device(n, 8 * s + 4 * z + y // 2 * 2 + x // 2, s, "tpu", "TPU v5p", (x, y, z))
        for n, (s, z, y, x) in enumerate(places)
    ]


def distinct(devices, attribute):
    return {getattr(device, attribute) for device in np.ravel(devices)}


def test_devices_of_one_process_keep_their_order():
    devices = jax.devices()[::-1]
    grid = device_grid(devices, 2, 2, 2)
    assert (grid.shape, list(grid.flat), host_size(devices)) == ((2, 2, 2), devices, 8)


@pytest.mark.parametrize("process_of", [lambda n: n % 4, lambda n: n], ids=["host", "device"])
def test_tensor_stays_in_a_host_and_stages_cross_hosts(process_of):
    devices = [Device(n, process_of(n), slice_index=n % 4) for n in range(32)]
    random.Random(0).shuffle(devices)
    grid = device_grid(devices, 2, 4, 4)
    assert (set(grid.flat), host_size(devices)) == (set(devices), 8)
    assert all(len(distinct(group, "slice_index")) == 1 for group in grid.reshape(-1, 4))
    assert [distinct(stage, "slice_index") for stage in grid] == [{0, 1}, {2, 3}]


@pytest.mark.parametrize(("slices", "stages"), [(1, 1), (1, 2), (2, 1), (2, 2), (4, 2)])
def test_on_tpus_a_tensor_group_is_a_line_of_the_torus(slices, stages):
    grid = device_grid(tpus(slices), stages, 8 * slices // stages, 4)
    assert set(grid.flat) == set(tpus(slices))
    assert sum(len(distinct(stage, "process_index")) for stage in grid) == 8 * slices
    for group in grid.reshape(-1, 4):
        assert len(distinct(group, "slice_index")) == 1
        spans = [len(set(axis)) for axis in zip(*(device.coords for device in group), strict=True)]
        assert sorted(spans) == [1, 1, 4]


@pytest.mark.parametrize(("slices", "shape"), [(3, (2, 12, 4)), (3, (8, 3, 4)), (2, (1, 1, 64))])
def test_stages_that_share_slices_get_every_device(slices, shape):
    grid = device_grid(tpus(slices), *shape)
    assert (grid.shape, set(grid.flat)) == (shape, set(tpus(slices)))


@dataclasses.dataclass(frozen=True)
class Chip:
    """Of a single slice, so it has no `slice_index`."""

    id: int
    process_index: int
    coords: tuple
    device_kind: str
    platform: str = "tpu"
    core_on_chip: int = 0


def one_slice(size, kind="TPU v5p"):
    """Hosts of 2 x 2 x 1 chips, numbered in no order of the torus."""
    places = list(itertools.product(*map(range, size)))
    hosts = list({(x // 2, y // 2, z) for x, y, z in places})
    random.Random(0).shuffle(hosts)
    return [
        Chip(n, hosts.index((x // 2, y // 2, z)), (x, y, z), kind)
        for n, (x, y, z) in enumerate(places)
    ]


def extent(chips):
    places = zip(*(chip.coords for chip in np.ravel(chips)), strict=True)
    return sorted(max(line) - min(line) + 1 for line in places)


@pytest.mark.parametrize(
    ("size", "kind"),
    [((4, 4, 4), "TPU v5p"), ((4, 4, 12), "TPU v4"), ((8, 16, 1), "TPU v5 lite")],
)
def test_each_stage_of_a_single_slice_is_a_box_of_whole_hosts(size, kind):
    chips = one_slice(size, kind)
    assert host_size(chips) == len(chips)
    for stages in (n for n in range(1, len(chips) + 1) if len(chips) % n == 0):
        each = len(chips) // stages
        grid = device_grid(chips, stages, each // np.gcd(each, 4), np.gcd(each, 4))
        assert set(grid.flat) == set(chips)
        assert all(np.prod(extent(stage)) == each for stage in grid)
        assert (transfer_fault(chips, stages) is None) == (each % 4 == 0 or each < 3)


def test_every_axis_of_a_plan_is_a_ring_of_the_torus():
    (grid,) = device_grid(one_slice((4, 4, 4)), 1, 4, 1, 4, 4)
    for axis in (0, 2, 3):
        assert all(extent(x) == [1, 1, 4] for x in np.moveaxis(grid, axis, -1).reshape(-1, 4))


def test_chips_that_cannot_be_laid_out_do_not_pass_in_silence():
    chips = one_slice((4, 4, 4))
    with pytest.warns(UserWarning, match="form no box"):
        device_grid(chips[:6], 1, 3, 2)
    with pytest.raises(AssertionError, match="megacore"):
        device_grid([dataclasses.replace(x, core_on_chip=1) for x in chips], 1, 16, 4)


def test_stages_must_line_up_with_the_processes():
    devices = [Device(n, n // 8, n // 8) for n in range(24)]
    assert [n for n in (1, 2, 3, 4, 6, 8, 12, 24) if transfer_fault(devices, n)] == [2, 4, 8]
    cluster = mw.Cluster("h100", 24)
    assert [n for n in (1, 2, 3, 4, 6, 8, 12, 24) if not cluster.takes_stages(n, 24)] == [2, 4, 8]


def test_degrees_must_use_every_device():
    with pytest.raises(mw.Error, match="take 4 devices, and there are 8"):
        device_grid(jax.devices(), 2, 2, 1)
