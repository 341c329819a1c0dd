"""The command line. Torch loads only once a command needs it, so `--help` is quick."""

import atexit
import functools
import io
import os
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import typer

from alignrl.cli.commands import COMMANDS
from alignrl.config.registry import DISTRIBUTION, Registry
from alignrl.system.allocator import skip_last_collection, tune_process
from alignrl.system.errors import RunError, UserError
from alignrl.system.forking import fork_by_default
from alignrl.system.redaction import hide_secrets
from alignrl.system.terminal import LastingStream, console, printable


def _application(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        help="A plugin-based RLHF trainer whose maths is checked against exact answers.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    commands = dict(COMMANDS)
    if not arguments or arguments[0] not in commands:
        # Another package's plugin may import torch, so it loads only for a command that we do not have.
        added = {entry.name: entry.item for entry in Registry(only_distribution=DISTRIBUTION).entries("command")}
        if arguments and not arguments[0].startswith("-") and arguments[0] not in added:
            added = {entry.name: entry.item for entry in Registry().entries("command")}
        commands |= {name: command for name, command in added.items() if name not in commands}
    for name, command in commands.items():
        app.command(name)(_explaining_interrupts(command))
    return app


def _explain(message: str) -> None:
    if _is_first_to_say(message):
        console(stderr=True).print(printable(message))


def _is_first_to_say(message: str) -> bool:
    """Under torchrun, one process may fail alone, or all of them alike. They count in the launcher's store."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return True
    from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

    try:
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=2))
        return store.add(f"alignrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{printable(message):.1000}", 1) == 1
    except DistError:
        return True


def _explaining_interrupts(command: Callable[..., None]) -> Callable[..., None]:
    """Typer would swallow the message that says how to resume."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except KeyboardInterrupt as interrupt:
            _explain(str(interrupt) or "Interrupted.")
            raise typer.Exit(1) from None

    return run


def _take_over_process(command: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    if "RANK" not in os.environ:  # a process group has threads to stop
        atexit.register(skip_last_collection)
    if command in COMMANDS:
        tune_process()
        fork_by_default()
    if command in ("train", "resume", "sweep"):  # the user's own code prints too
        sys.stdout, sys.stderr = (stream and LastingStream(stream) for stream in (sys.stdout, sys.stderr))
    sys.excepthook = lambda *error: sys.stderr.write(hide_secrets("".join(traceback.format_exception(*error))))


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 when done, 2 when the user's input is wrong, and 1 for anything else.

    A program that passes `arguments` keeps its process as it is.
    """
    if arguments is None:
        arguments = sys.argv[1:]
        _take_over_process(arguments[0] if arguments else "")
    try:
        _application(arguments)(arguments, prog_name="alignrl")
    except (UserError, RunError) as error:
        if os.environ.get("ALIGNRL_TRACEBACK"):
            raise
        _explain(f"Error: {error}")
        sys.exit(2 if isinstance(error, UserError) else 1)
