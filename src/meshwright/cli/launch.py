"""`meshwright launch`."""

from pathlib import Path
from typing import Annotated

import typer

from meshwright.distributed import launcher
from meshwright.distributed.hosts import Hosts
from meshwright.errors import Error


def launch(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python file that calls mw.initialize().")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARGS", help="Passed to the script.")
    ] = None,
    *,
    processes: Annotated[
        int,
        typer.Option("-n", "--processes", min=1, metavar="N", help="Processes on each host."),
    ],
    module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT names a module, as with python -m.")
    ] = False,
    restarts: Annotated[
        int, typer.Option(min=0, metavar="N", help="How often to start again after a failure.")
    ] = 0,
    hosts: Annotated[
        int, typer.Option(min=1, metavar="N", help="Machines that each run this command.")
    ] = 1,
    rank: Annotated[
        int | None, typer.Option(min=0, metavar="I", help="This machine's number, from 0.")
    ] = None,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The address of rank 0, and a free port there."),
    ] = None,
) -> None:
    """Run a script in several processes that form one job."""
    if not module and not Path(script).is_file():
        raise Error(f"There is no file '{script}'. Give the path of a Python script.")
    program = [*(["-m"] if module else []), script, *(arguments or [])]
    raise typer.Exit(launcher.launch(program, processes, restarts, Hosts(hosts, rank, coordinator)))
