"""ResNet (He et al., 2015): stages of residual blocks of convolutions, then a linear classifier."""

import dataclasses

import jax
from flax import nnx

from meshwright.errors import Error
from meshwright.models.published import Published
from meshwright.models.settings import MAX_ENTRIES, MAX_LAYERS, MAX_WIDTH, check_sizes, checked_size

_BOTTLENECK = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    """The sizes of a ResNet. The defaults are those of ResNet-50 v1.5."""

    classes: int = 1000
    channels: int = 3
    stem_width: int = 64
    #: The channels that each stage puts out, and its number of blocks.
    widths: tuple[int, ...] = (256, 512, 1024, 2048)
    depths: tuple[int, ...] = (3, 4, 6, 3)
    #: Blocks of three convolutions with a narrow middle, or else of two, as in ResNet-18.
    bottleneck: bool = True
    #: Whether the first stage halves the image, as the others do.
    stride_first_stage: bool = False
    #: Whether a bottleneck strides in its first convolution (v1), and not in its second (v1.5).
    stride_first_convolution: bool = False

    def __post_init__(self) -> None:
        check_sizes(self, MAX_ENTRIES, "classes")
        check_sizes(self, MAX_WIDTH, "channels", "stem_width")
        for name, least in (("widths", _BOTTLENECK if self.bottleneck else 1), ("depths", 1)):
            sizes = tuple(
                checked_size(name, size, MAX_WIDTH, least) for size in getattr(self, name)
            )
            object.__setattr__(self, name, sizes)
        if sum(self.depths) > MAX_LAYERS:
            raise Error(
                f"depths={self.depths} is too large. The limit is {MAX_LAYERS:,} blocks in all."
            )
        if len(self.widths) != len(self.depths) or not self.depths:
            raise Error(
                f"widths={self.widths} and depths={self.depths} describe no stages. "
                "Give one width and one depth for each stage."
            )


class ResNet(Published):
    """Maps images `[rows, height, width, channels]` to logits `[rows, classes]`.

    >>> config = ResNetConfig(classes=5, stem_width=4, widths=(8,), depths=(1,))
    >>> ResNet(config, rngs=nnx.Rngs(0))(jax.numpy.zeros((2, 16, 16, 3))).shape
    (2, 5)
    """

    def __init__(self, config: ResNetConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.stem = Unit(config.channels, config.stem_width, 7, 2, rngs=rngs)
        self.stages = nnx.List[nnx.List[Block]]()
        inputs = config.stem_width
        for width, depth in zip(config.widths, config.depths, strict=True):
            stride = 2 if self.stages or config.stride_first_stage else 1
            first = Block(config, inputs, width, stride, rngs=rngs)
            rest = [Block(config, width, width, 1, rngs=rngs) for _ in range(depth - 1)]
            self.stages.append(nnx.List([first, *rest]))
            inputs = width
        self.head = nnx.Linear(inputs, config.classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        if images.ndim < 3 or images.shape[-1] != self.config.channels:
            raise Error(
                f"The images have the shape {images.shape}, and the model takes [rows, height, "
                f"width, {self.config.channels}]. Put the channels last: from PyTorch's order, "
                "with images.transpose(0, 2, 3, 1)."
            )
        x = nnx.max_pool(jax.nn.relu(self.stem(images)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return self.head(x.mean((-3, -2)))


class Block(nnx.Module):
    """Convolutions that are added to their input, which is projected if its shape changes."""

    def __init__(
        self, config: ResNetConfig, inputs: int, outputs: int, stride: int, *, rngs: nnx.Rngs
    ) -> None:
        shapes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        if config.bottleneck:
            narrow = outputs // _BOTTLENECK
            first, second = (stride, 1) if config.stride_first_convolution else (1, stride)
            shapes = [(inputs, narrow, 1, first), (narrow, narrow, 3, second)]
            shapes.append((narrow, outputs, 1, 1))
        self.units = nnx.List([Unit(*shape, rngs=rngs) for shape in shapes])
        same = inputs == outputs and stride == 1
        self.shortcut = None if same else Unit(inputs, outputs, 1, stride, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        first, *rest = self.units
        y = first(x)
        for unit in rest:
            y = unit(jax.nn.relu(y))
        return jax.nn.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class Unit(nnx.Module):
    """A square convolution and its batch normalisation."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, *, rngs: nnx.Rngs
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            kernel_init=nnx.initializers.variance_scaling(2, "fan_out", "normal"),
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        # The statistics stay in float32, and would promote all that follows to it.
        dtype = self.conv.kernel.dtype
        y: jax.Array = self.norm(self.conv(x.astype(dtype)))
        return y.astype(dtype)
