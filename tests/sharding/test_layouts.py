"""Meshes and layout maps."""

import jax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import meshwright as mw


def test_a_mesh_fills_in_one_axis_and_leaves_partitioning_to_xla():
    mesh = mw.mesh(data=2, tensor=-1)
    assert dict(mesh.shape) == {"data": 2, "tensor": 4}
    assert mesh.axis_types == (AxisType.Auto,) * 2
    assert list(mw.mesh(jax.devices()[3:0:-1], x=3).devices) == jax.devices()[3:0:-1]


@pytest.mark.parametrize(
    ("devices", "axes", "message"),
    [
        (None, {"data": 3, "tensor": -1}, "does not fit 8 devices"),
        (None, {"data": 4}, "does not fit 8 devices"),
        (None, {"data": -1, "tensor": -1}, "only one may be"),
        (None, {"data": 0}, "too small"),
        (9, {"data": 9}, "there are 8"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(devices, axes, message):
    with pytest.raises(mw.Error, match=message):
        mw.mesh(devices, **axes)


def test_an_exact_path_wins_and_other_matches_must_agree():
    rules = {".*/w": P("data"), "a.*": P("data", None), "b.*": P(), "b/w": P(None, "data")}
    layouts = mw.LayoutMap(rules)
    assert [layouts[path] for path in ("a/w", "b/w", "c")] == [P("data"), rules["b/w"], P()]
    assert dict(layouts) == rules
    with pytest.raises(mw.Error, match="'bb/w' and disagree"):
        layouts["bb/w"]


def test_a_dot_in_a_plain_rule_matches_any_character():
    layouts = mw.LayoutMap({"h.0.q": P("tensor"), "h/0.q": P("data"), "h.10.q": P("data")})
    assert (layouts["h.0.q"], layouts["h_0_q"], layouts["h/10/q"]) == (
        P("tensor"),
        P("tensor"),
        P("data"),
    )
    assert "h.1.q" not in layouts
    with pytest.raises(mw.Error, match="Two layouts match 'h/0/q'"):
        layouts["h/0/q"]
