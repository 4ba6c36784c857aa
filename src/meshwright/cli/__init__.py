"""The `meshwright` command. Commands import JAX only when they run, so that help is instant."""

import gc
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from meshwright import __version__
from meshwright.cli import analyze, export, launch, plan, train, verify
from meshwright.cli.options import TAKES_FILES
from meshwright.distributed import membership
from meshwright.distributed.failure import Failure
from meshwright.errors import Error

__all__: list[str] = []

_OBJECTS_BETWEEN_COLLECTIONS = 100_000

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(context_settings=TAKES_FILES)(train.train)
app.command(context_settings=TAKES_FILES)(plan.plan)
app.command()(export.export)
app.command()(analyze.analyze)
app.command(context_settings=TAKES_FILES)(verify.verify)
app.command(context_settings={"allow_interspersed_args": False})(launch.launch)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"meshwright {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train a JAX model written for one device on many, with the same result."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit with its status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    thresholds = gc.get_threshold()
    # Importing and tracing make millions of lasting objects, which the default would scan often.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app(arguments, prog_name="meshwright", obj=arguments)
    except Error as error:
        if membership.current() is not None:
            raise  # The launcher shows it once for all the processes.
        failure = Failure.of_error(error)
        print(failure.message, file=sys.stderr)
        sys.exit(failure.status)
    finally:
        gc.set_threshold(*thresholds)
