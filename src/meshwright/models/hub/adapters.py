"""Writing LoRA's adapters as the folder that PEFT loads."""

import collections
import contextlib
import os
import re
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from scipy import linalg

from meshwright.adapters.factors import Adapters, factor_paths
from meshwright.distributed import agreement, watchdog
from meshwright.errors import Error, listing
from meshwright.models.hub import destination, download, drafts, files, lineage, tensors
from meshwright.models.hub.description import Stored, format_of
from meshwright.models.hub.formats import Place
from meshwright.models.hub.loading import read_tensors
from meshwright.models.hub.saving import finite
from meshwright.models.hub.variables import stored_variables
from meshwright.storage import mirror, places
from meshwright.task import Task, traced
from meshwright.training.trainer import Trainer

_CONFIG, _, _WEIGHTS = destination.ADAPTER
_MARK = "meshwright_base"
_CACHED = re.compile(r".*/models--([^/]+)/snapshots/[^/]+")


def save_adapter(
    trainer: Trainer, folder: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Write the adapters of a `mw.lora` task for PEFT. All processes call it; the first writes.

    `folder` must be absent, empty, or an earlier export of adapters for the same model. With
    `overwrite`, any adapter there is replaced.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"save_adapter takes a Trainer, not {type(trainer).__name__}.")
    export_adapter(trainer, places.locate(folder), overwrite)


@watchdog.excused()
def export_adapter(
    subject: Trainer | Stored,
    folder: places.Place,
    overwrite: bool,
    beside: Collection[places.Place] = (),
) -> None:
    """`save_adapter`, also for a checkpoint. `beside` is as in `check_destination`."""
    model, adapters, modules = check_adapter(subject, folder, overwrite, beside)

    def read(path: str) -> np.ndarray:
        own = subject.checkpoint.variable if isinstance(subject, Stored) else subject._job.copy
        return finite(path, np.asarray(own(path)), np.dtype("float32"))

    arrays, ranks = {}, dict[str, int]()
    for name, parts in modules.items():
        # Where the files join several matrices, their adapters become one of a higher rank.
        downs, ups = ([read(factor_paths(path)[i]) for path in parts] for i in (0, 1))
        by_part = {place.layer.part: up for place, up in zip(parts.values(), ups, strict=True)}
        count, nothing = next(iter(parts.values())).layer.parts, ups[0][:, :0]
        up = linalg.block_diag(*(by_part.get(n, nothing) for n in range(count)))
        arrays[f"base_model.model.{name}.lora_A.weight"] = np.concatenate(downs, 1).T
        arrays[f"base_model.model.{name}.lora_B.weight"] = up
        ranks |= {name: len(parts)} if len(parts) > 1 else {}
    spots = [place for parts in modules.values() for place in parts.values()]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if hasattr(model, "tokens") else None,
        "base_model_name_or_path": _base_name(model),
        "r": adapters.rank,
        "lora_alpha": adapters.alpha,
        "target_modules": sorted(modules),
        "rank_pattern": {name: n * adapters.rank for name, n in ranks.items()},
        "alpha_pattern": {name: n * adapters.alpha for name, n in ranks.items()},
        "fan_in_fan_out": not all(place.layer.transposed for place in spots),
        "inference_mode": True,
    }
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
    with agreement.together(), destination.writing(folder):
        if jax.process_index() == 0:
            with drafts.drafting(folder) as draft:
                tensors.write(draft / _WEIGHTS, shapes, arrays.__getitem__, {_MARK: _base(model)})
                files.write_json(draft / _CONFIG, settings)
                drafts.commit(draft, folder, destination.ADAPTER)


def check_adapter(
    subject: Task | Trainer | Stored,
    folder: places.Place,
    overwrite: bool,
    beside: Collection[places.Place],
) -> tuple[Any, Adapters, dict[str, dict[str, Place]]]:
    """Raise unless the export can go ahead. Returns what it is of, by PEFT's modules."""
    if isinstance(subject, Stored):
        model, adapters = subject.outline, subject.adapters
        trained = {path for path in subject.checkpoint.record.trained if adapters}
    else:
        task = traced(subject) if isinstance(subject, Task) else subject._job.task
        model, adapters, trained = task.outline, task.task.adapters, set(task.trained)
    if adapters is None:
        raise Error("This run has no adapters. Train with mw.lora or --lora, or export the model.")
    form, variables = format_of(model), stored_variables(model)
    if others := sorted(trained & variables.keys()):
        raise Error(f"{listing(others)} is trained beside the adapters. Export the merged model.")
    modules: dict[str, dict[str, Place]] = collections.defaultdict(dict)
    for path in adapters.roles:
        place = form.places(path, variables[path].shape)[0]
        if "/experts/" in path:
            raise Error(
                f"PEFT has no linear layer for '{path}'. Leave a mixture's router and experts out "
                "of the targets, or export the merged model."
            )
        modules[place.name.removesuffix(".weight")][path] = place
    with agreement.together(), destination.writing(folder):
        if jax.process_index() == 0:
            destination.check_writable(folder)
            if folder.exists() and not overwrite:
                _check_own(folder, _base(model), beside)
    by_part = {
        n: dict(sorted(x.items(), key=lambda y: y[1].layer.part)) for n, x in modules.items()
    }
    return model, adapters, by_part


def _base(model: Any) -> str:
    source = getattr(model, "source", None)
    return str((source and source.digest) or model.config)


def _base_name(model: Any) -> str | None:
    """Where PEFT finds the frozen weights, unless an export or the like has replaced them."""
    if (source := getattr(model, "source", None)) is None:
        return None
    if on_hub := _CACHED.fullmatch(source.folder.as_posix()):
        return on_hub[1].replace("--", "/")
    with contextlib.suppress(Error):
        place = mirror.original(source.folder)
        if lineage.digest(read_tensors(format_of(model), download.local(place))) == source.digest:
            return str(place)
    return None


def _check_own(folder: places.Place, base: str, beside: Collection[places.Place]) -> None:
    drafts.finish(folder)
    names = [x.name for x in folder.iterdir() if x.name[0] != "."]
    if _WEIGHTS in names and files.CONFIG not in names:
        tensors.read(file := download.local(folder, [_WEIGHTS]) / _WEIGHTS)
        if tensors.metadata(file).get(_MARK) == base:
            return
    if others := sorted(x for x in names if not destination.is_beside(folder / x, beside)):
        raise Error(
            f"'{folder}' holds {listing(others)}, and is no earlier export of adapters for this "
            "model. Choose an empty folder, or pass overwrite=True (--overwrite)."
        )
