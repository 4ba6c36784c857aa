import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from small_models import CONFIGS, IMAGES, TOKENS, arrays, build, call

import meshwright as mw
from meshwright.models import RotaryScaling, rotary
from meshwright.models.attention import Places
from meshwright.models.presets import PRESETS


def llama_by_the_paper(weights, row):
    """One row, a head and a position at a time, in float64 and with complex rotations."""

    def norm(path, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[f"{path}/scale"]

    def linear(path, x):
        return x @ weights[f"{path}/kernel"]

    def turned(x):
        angles = np.arange(len(row))[:, None, None] * np.array([1, 0.01])
        return (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * angles)

    x = weights["tokens/embedding"][row].astype(np.float64)
    for block in ("blocks/0", "blocks/1"):
        h = norm(f"{block}/attention_norm", x)
        q, k, v = (
            linear(f"{block}/attention/{name}", h).reshape(len(row), -1, 4)
            for name in ("query", "key", "value")
        )
        q, k, mixed = turned(q), turned(k), np.zeros(q.shape)
        for t, head in np.ndindex(len(row), 4):
            scores = np.exp((k[: t + 1, head // 2].conj() @ q[t, head]).real / 2)
            mixed[t, head] = scores @ v[: t + 1, head // 2] / scores.sum()
        x = x + linear(f"{block}/attention/out", mixed.reshape(len(row), -1))
        h = norm(f"{block}/mlp_norm", x)
        gate, up = linear(f"{block}/mlp/gate", h), linear(f"{block}/mlp/up", h)
        x = x + linear(f"{block}/mlp/down", gate / (1 + np.exp(-gate)) * up)
    return linear("head", norm("norm", x))


def test_llama_follows_the_formulas():
    model = build("Llama")
    expected = [llama_by_the_paper(arrays(model), row) for row in TOKENS]
    np.testing.assert_allclose(call(model, TOKENS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "stretch", "amplitude"),
    [
        (None, [1, 1, 1], 1),
        ("linear", [4, 4, 4], 1),
        # Twice the original context gives 1 + 4 for the slowest wave.
        ("dynamic", [1, 5**0.5, 5], 1),
        # In 32 tokens the waves turn 5.09, 1.27 and 0.32 times, and 1.27 is 9.1% from 1 to 4.
        ("llama3", [1, 1 / (0.25 + 0.75 * 0.09108), 4], 1),
        # The ramp runs from pair 0 to pair 2.
        ("yarn", [1, 1 / (0.5 + 0.5 / 4), 4], 1 + 0.1 * np.log(4)),
    ],
)
def test_rotary_scalings_stretch_each_wave(kind, stretch, amplitude):
    scaling = kind and RotaryScaling(kind=kind, factor=4, original_context=32)
    x = np.broadcast_to(np.float32([1, 1, 1, 0, 0, 0]), (64, 1, 6))
    turned = np.asarray(
        jax.jit(lambda: rotary.rotate(x, 64, scaling, Places(np.arange(len(x)))))()
    )[1, 0]
    angles = np.array([1, 1 / 4, 1 / 16]) / stretch
    np.testing.assert_allclose(turned[:3] + 1j * turned[3:], amplitude * np.exp(1j * angles), 1e-5)


@pytest.mark.parametrize(
    ("name", "count"),
    [("llama-2-7b", 6_738_415_616), ("llama-3-8b", 8_030_261_248), ("llama-3-70b", 70_553_706_496)],
)
def test_llama_presets_have_the_published_parameter_counts(name, count):
    model = nnx.eval_shape(lambda: PRESETS[name].task().init(jax.random.key(0)))
    assert sum(leaf.size for leaf in arrays(model).values()) == count


def test_resnet_50_has_the_published_parameters_and_matmuls():
    task = PRESETS["resnet-50"].task()
    cost = mw.analyze(task.init, mw.Spec(("b", *task.batch["inputs"].shape[1:])))
    assert (cost.parameters, cost.at(b=1).matmul_flops) == (25_557_032, 2 * 4_089_184_256)


def test_llama_traces_with_symbolic_rows_and_length():
    scaling = RotaryScaling(kind="dynamic", factor=2, original_context=4)
    rows, length = jax.export.symbolic_shape("b, s")
    model = build("Llama", rotary_scaling=scaling)
    logits = jax.eval_shape(model.__call__, jax.ShapeDtypeStruct((rows, length), "int32"))
    assert logits.shape == (rows, length, 12)


@pytest.mark.parametrize("name", CONFIGS)
def test_with_16_bit_weights_every_matmul_is_in_16_bits(name):
    model, inputs = build(name), IMAGES if name == "ResNet" else TOKENS
    params = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda array: array.astype(jnp.bfloat16), params))
    operations = jax.make_jaxpr(model.__call__)(inputs).eqns
    matmuls = [op for op in operations if op.primitive.name.startswith(("dot_", "conv_"))]
    assert {op.invars[0].aval.dtype.name for op in matmuls} == {"bfloat16"}


def test_images_with_their_channels_first_are_refused():
    with pytest.raises(mw.Error, match="channels last"):
        build("ResNet")(IMAGES.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Llama", {"key_heads": 3}),
        ("Llama", {"head_size": 3}),
        ("Llama", {"rotary_base": 0}),
        ("ResNet", {"depths": (1,)}),
        ("ResNet", {"classes": 0}),
    ],
)
def test_a_bad_configuration_names_the_setting(name, change):
    with pytest.raises(mw.Error, match=next(iter(change))):
        dataclasses.replace(CONFIGS[name], **change)
