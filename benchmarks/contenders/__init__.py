"""The table of contenders.

Each is a module here with `build(member, machine, **settings)`, which joins the other process and
returns `step(batch)`. That trains on a whole batch, waits for the update, and returns the loss.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Contender:
    """A module of this package, its settings, and the contenders that it is measured against."""

    module: str
    settings: dict = dataclasses.field(default_factory=dict)
    rivals: tuple[str, ...] = ()
    processes: int = 1
    """The fewest that it runs on."""

    @property
    def job(self):
        """The name of its job, or `None` for the reference job."""
        return self.settings.get("job")


# The step's matmuls and nothing else: the limit that the others are a share of.
PEAK = "matmul"

CONTENDERS = {
    PEAK: Contender("matmul"),
    "meshwright-dp": Contender("ours", {}, ("jax-dp", "torch-ddp")),
    "jax-dp": Contender("plain_jax", {"fsdp": False}),
    "torch-ddp": Contender("pytorch", {"parallelism": "ddp"}),
    "meshwright-fsdp": Contender("ours", {"shard": "weights"}, ("jax-fsdp", "torch-fsdp2")),
    "jax-fsdp": Contender("plain_jax", {"fsdp": True}),
    "torch-fsdp2": Contender("pytorch", {"parallelism": "fsdp2"}),
    "meshwright-pipeline": Contender("ours", {"stages": 2}, ("torch-1f1b",), processes=2),
    "torch-1f1b": Contender("pytorch", {"parallelism": "1f1b"}, processes=2),
}


def _pair(job, name, rival):
    """Meshwright and one rival on a job of `other_jobs`."""
    theirs = f"{rival}-{name}"
    return {
        f"meshwright-{name}": Contender("others", {"job": job, "runner": "meshwright"}, (theirs,)),
        theirs: Contender("others", {"job": job, "runner": rival}),
    }


CONTENDERS |= _pair("llama", "llama", "jax") | _pair("resnet", "resnet", "jax")
CONTENDERS |= _pair("keras_mlp", "mlp", "keras")

# These run only when they are named, and each in one process.
LONG = {
    f"{runner}-{job}": Contender(job, {"job": job, "runner": runner}, rivals)
    for job in ("long", "mixture", "lora")
    for runner, rivals in {
        "meshwright": (f"transformers-{job}", f"jax-{job}"),
        "transformers": (),
        "jax": (),
    }.items()
    if (runner, job) != ("jax", "lora")
}
CONTENDERS |= LONG
