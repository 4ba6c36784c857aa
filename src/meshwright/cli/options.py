"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from meshwright.errors import Error, listing
from meshwright.storage.places import locate

TargetName = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="A preset such as gpt-tiny, a Hugging Face name or folder, or a Python file that "
        "defines `task`.",
    ),
]
DataFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--data",
        metavar="PATH ...",
        help="Text or conversations in text, JSON, JSON Lines, CSV, TSV or Parquet files and "
        "folders of them, or one folder of images.",
    ),
]
CpuDevices = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Run each process on N simulated CPU devices."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Write only JSON to standard output.")]

# An option takes one value, so the later files of `--data *.txt` arrive as extra arguments.
TAKES_FILES = {"allow_extra_args": True}


def folder(help: str) -> Any:
    """An option that names a folder to write to."""
    return typer.Option(metavar="FOLDER", help=help, parser=named_folder)


def named_folder(text: str) -> Path:
    """The folder that an argument names."""
    # An unset variable of the shell gives an empty text, which `Path` takes for the current folder.
    if not text:
        raise typer.BadParameter("it is empty. Name a folder.")
    locate(text)  # As a `Path`, an address that cannot be opened would pass for a folder's name.
    return Path(text)


def data_files(context: typer.Context, data: list[Path] | None) -> list[Path] | None:
    """All the files given with `--data`, for a command registered with `TAKES_FILES`."""
    if data:
        return [*data, *map(Path, context.args)]
    if context.args:
        raise Error(f"Unexpected argument {listing(context.args)}. Put --data before text files.")
    return None
