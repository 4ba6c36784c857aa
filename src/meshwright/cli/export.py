"""`meshwright export`, and what `train` writes at its end."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import meshwright as mw
from meshwright.cli import options, output
from meshwright.errors import Error, listing
from meshwright.storage import mirror
from meshwright.storage.places import Place, locate

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace another model or adapter in the folder.")
]


@dataclasses.dataclass(frozen=True)
class Exports:
    """The folders for the merged model and for its adapters, and the run's other outputs."""

    model: Place | None
    adapter: Place | None
    overwrite: bool
    others: Sequence[Place] = ()

    def _beside(self, folder: Place) -> list[Place]:
        return [x for x in (self.model, self.adapter) if x and x != folder] + list(self.others)

    def check(self, name: str, task: "mw.Task") -> None:
        """Find out before the training, not after it, that its result could not be kept."""
        if self.model is None and self.adapter is None:
            return
        from meshwright.models.hub import adapters, destination
        from meshwright.models.hub.architectures import FORMATS
        from meshwright.task import traced

        kinds = list(dict.fromkeys(form.model for form in FORMATS))
        if not isinstance(traced(task).outline, tuple(kinds)):
            raise Error(
                f"--export writes {listing([kind.__name__ for kind in kinds])} from mw.models, "
                f"and '{name}' has another model. Keep its weights with --checkpoints."
            )
        if self.model and self.adapter and self.model.resolve() == self.adapter.resolve():
            raise Error("transformers would add the adapters to the merged model. Use two folders.")
        source = getattr(traced(task).outline, "source", None)
        replaces = source and self.model and source.folder == mirror.path_of(self.model).resolve()
        if self.adapter and replaces:
            raise Error(
                "--export would replace the model that the adapters need. Use a new folder."
            )
        if self.model is not None:
            destination.check_destination(
                task, self.model, self.overwrite, self._beside(self.model)
            )
        if self.adapter is not None:
            adapters.check_adapter(task, self.adapter, self.overwrite, self._beside(self.adapter))

    def write(self, subject: Any, amend: Callable[[Path], None] | None = None) -> Iterator[str]:
        """Write each, and say so."""
        if self.model is None and self.adapter is None:
            return
        from meshwright.models.hub import adapters, saving

        if self.adapter is not None:
            adapters.export_adapter(
                subject, self.adapter, self.overwrite, self._beside(self.adapter)
            )
            yield f"Exported the adapters to '{self.adapter}'."
        if self.model is not None:
            beside, overwrite = self._beside(self.model), self.overwrite
            saving.export(subject, self.model, overwrite=overwrite, beside=beside, amend=amend)
            yield f"Exported to '{self.model}'."


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A folder of checkpoints, or one.")],
    folder: Annotated[Path, typer.Argument(metavar="OUT", parser=options.named_folder)],
    *,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the adapters, as PEFT loads them.")
    ] = False,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Where the tokenizer is, if no longer where it was."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a run's newest checkpoint as a Hugging Face folder, with any adapters merged in."""
    import json

    from meshwright.data.tokenizing import tokenizer_folder
    from meshwright.models.hub.description import Stored
    from meshwright.models.hub.variables import Origin
    from meshwright.training.checkpoints import folders, reading

    checkpoint, stored = reading.newest(folders.locate(run), Stored.of)
    origin = getattr(stored.outline, "origin", None)
    if tokenizer is not None:
        settings = json.dumps((checkpoint.record.model or {})["settings"])
        stored.outline.origin = origin = Origin(tokenizer_folder(tokenizer), settings)
    if origin is not None and not origin.folder.is_dir() and not adapter:
        raise Error(
            f"The model's tokenizer and settings are no longer in '{origin.folder}'. Name the "
            "model or a folder that has them, with --tokenizer."
        )
    model, adapters = (None, locate(folder)) if adapter else (locate(folder), None)
    with output.opened(False) as out:
        for line in Exports(model, adapters, overwrite, [locate(run)]).write(stored):
            out.say(f"Step {checkpoint.record.step}: {line}")
