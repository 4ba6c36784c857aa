"""`checkpoint.json`: everything in a checkpoint but the arrays' values."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from meshwright.errors import Error
from meshwright.plans import file as plan_file
from meshwright.sharding.digests import summary
from meshwright.storage import places
from meshwright.storage.places import Place
from meshwright.task import TracedTask
from meshwright.training.checkpoints.shards import frozen_paths, state_shapes
from meshwright.training.checkpoints.sums import DamagedError, reading
from meshwright.training.identity import Run
from meshwright.training.job import Job
from meshwright.training.position import Position
from meshwright.training.stepping import LossScale

FORMAT = 2
FILE = "checkpoint.json"
ARRAYS = "arrays"


@dataclasses.dataclass(frozen=True)
class Record:
    """`arrays` gives each array's type and shape, such as `float32[4, 8]`, by kind and path."""

    step: int
    seed: int
    microbatches: int
    data: Position
    run: Run
    loss_scale: LossScale
    arrays: dict[str, dict[str, str]]
    plan: dict[str, Any]
    trained: Sequence[str] = ()
    frozen: Mapping[str, Any] | None = None
    """The `paths` of the variables that are kept once for the run, and the `name` of that copy."""
    adapters: Mapping[str, Any] | None = None
    model: Mapping[str, Any] | None = None
    """What the model's own `meshwright_description` said."""

    @property
    def name(self) -> str:
        return f"{self.run.id}:{self.step}"

    @classmethod
    def of(cls, job: Job, copy: str | None) -> "Record":
        """Every process must call this. `copy` names that of the frozen weights."""
        adapters = job.task.task.adapters
        return cls(
            step=job.steps,
            seed=job.task.task.seed,
            microbatches=job.plan.microbatches,
            data=job.position.of_all(),
            run=job.run,
            loss_scale=job.stepper.scale,
            arrays=describe_arrays(job.task),
            plan=plan_file.to_json(job.plan.report),
            trained=job.task.trained,
            frozen={"name": copy, "paths": frozen_paths(job.task)} if copy else None,
            adapters=None if adapters is None else dataclasses.asdict(adapters),
            model=getattr(job.task.outline, "meshwright_description", lambda: None)(),
        )

    def write(self, checkpoint: Place) -> None:
        fields = {"format_version": FORMAT, **dataclasses.asdict(self)}
        places.write(checkpoint / FILE, f"{json.dumps(fields, indent=1)}\n".encode())

    @classmethod
    def read(cls, checkpoint: Place) -> "Record":
        with reading(checkpoint, FILE):
            text = places.read(checkpoint / FILE)
        try:
            fields = json.loads(text)
            if (version := fields.pop("format_version")) in (1, FORMAT):
                fields = _from_format_1(fields) if version == 1 else fields
                parts = {"data": Position, "run": Run, "loss_scale": LossScale}
                return cls(**fields | {key: kind(**fields[key]) for key, kind in parts.items()})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedError(f"'{FILE}' cannot be read ({error!r})") from None
        raise Error(
            f"The checkpoint '{checkpoint}' has format version {version}, and this Meshwright "
            f"reads up to {FORMAT}. Upgrade Meshwright."
        )


def describe_arrays(task: TracedTask) -> dict[str, dict[str, str]]:
    """A task's arrays, as a record gives them."""
    found: dict[str, dict[str, str]] = {"variables": {}, "slots": {}}
    for (kind, path), array in state_shapes(task).items():
        found[kind][path] = f"{array.dtype}{list(array.shape)}"
    return found


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 names no run, so checkpoints that agree in all that it says count as one's."""
    run = summary([fields["seed"], fields["data"]["first"], fields["arrays"]])
    return fields | {"run": {"id": run, "start": None}, "loss_scale": {}}
