"""The estimate's constants: how each family of devices falls short of its peaks."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """docs/planning.md says which were fitted to published runs, and which are assumed."""

    #: Filling and draining tiles costs a matmul as much as this many more entries on each side.
    edge: float
    #: Filling and draining the device costs a kernel as much as moving up to this many more bytes.
    ramp: float = 0
    #: Seconds that a kernel takes however small it is.
    launch: float
    #: The bytes that a library's attention streams for a score, in each of its matmuls.
    attention: float = 0
    #: The share of a layer's last matmuls that full recomputation repeats, though nothing needs it.
    replayed: float = 0
    #: The share of adding up a micro-batch's gradients that the matmuls writing them do not hide.
    accumulation: float = 1
    #: The shares of memory's peak bandwidth that a plain pass over an array reaches, as in the
    #: optimizer or a matmul, and that a fused kernel with its reductions and masks does.
    stream: float = 0.85
    fused: float
    #: The same for the link and the network.
    link: float
    network: float
    #: The share of a gather or a scatter that kernels hide, of weights or of activations.
    overlap: float = 0
    #: The same for weights that cross the network, and for an all-reduce of activations.
    network_overlap: float = 0
    sum_overlap: float = 0
    #: Where rates were measured, the share of them that a step reaches. A probe repeats one kernel
    #: on warm operands in the best order.
    probed: float = 0.9
    #: What an operation on one element costs, in FLOPs of a matmul.
    element: float = 8
    #: The operations that draw one random number.
    draw: float = 16
    #: The host's time for one action of a pipeline, in starts of a trivial program.
    action: float = 2
    #: How many times a collective's latency it takes within a step, where devices arrive apart.
    skew: float = 1
    #: The bytes of the cache that keeps values from one kernel for the next.
    cache: float = 0


TRAITS = {
    "gpu": Traits(
        edge=36,
        ramp=110e6,
        launch=4e-6,
        attention=4.1,
        replayed=0.45,
        accumulation=0.3,
        fused=0.47,
        link=0.85,
        network=0.6,
        overlap=0.8,
        network_overlap=0.19,
        sum_overlap=0.4,
    ),
    "tpu": Traits(
        edge=24,
        launch=1e-6,
        attention=2,
        fused=0.8,
        link=0.9,
        network=0.62,
        overlap=0.9,
        network_overlap=0,
        sum_overlap=0.9,
    ),
    "cpu": Traits(
        edge=36,
        launch=2e-6,
        fused=0.55,
        link=0.85,
        network=0.9,
        probed=0.78,
        element=26,
        draw=64,
        action=24,
        skew=5,
        cache=2**24,
    ),
}

#: Published runs had slower kernels than XLA and cuDNN now give. These were timed on one H100.
TIMED_GPU = dataclasses.replace(TRAITS["gpu"], attention=0.75, fused=0.7, replayed=0, probed=1)
