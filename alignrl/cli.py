"""The command line. Torch loads only once a command needs it, so `--help` is quick."""

import atexit
import functools
import gc
import io
import json
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from alignrl.allocator import tune_process
from alignrl.errors import RunError, UserError
from alignrl.redaction import hide_secrets
from alignrl.registry import DISTRIBUTION, Registry
from alignrl.terminal import LastingStream, console, printable

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Options to change, as in seed=1.", show_default=False),
]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", metavar="FILE.py", help="Load a plugin file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]


def keywords(overrides: list[str] | None, plugins: list[Path] | None) -> dict[str, Any]:
    """A command's overrides and plugin files as keyword arguments for the Python API."""
    from alignrl.tables import parse_overrides

    tables = parse_overrides(overrides or [])
    listed = tables.get("plugins", [])
    return tables | {"plugins": [*(listed if isinstance(listed, list) else [listed]), *(plugins or [])]}


def train(
    source: Annotated[str, typer.Argument(metavar="RECIPE|FILE.toml", help="See `alignrl list recipes`.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder; else a new one in runs/.")] = None,
    plugin: Plugins = None,
) -> None:
    """Train from a recipe or a config file."""
    from alignrl import api

    options = keywords(overrides, plugin)
    api.train(source, out=str(options.pop("out")) if "out" in options else out, **options)


def resume(folder: RunFolder, overrides: Overrides = None, plugin: Plugins = None) -> None:
    """Continue a run from its newest checkpoint. iterations=N is the new total."""
    from alignrl import api

    api.resume(folder, **keywords(overrides, plugin))


def eval_(
    folder: RunFolder,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    plugin: Plugins = None,
) -> None:
    """Compare a run's model with its starting policy. reward.name=... judges both by a second reward."""
    from alignrl.evaluation import evaluate

    options = keywords(overrides, plugin)
    result = evaluate(folder, quiet=options.pop("quiet", as_json), **options)
    if as_json and os.environ.get("RANK", "0") == "0":
        print(json.dumps(result, indent=2))


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="The runs' folders.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Where to write the page.")] = None,
    plugin: Plugins = None,
) -> None:
    """Write a run's report.html again, or overlay several runs in ./report.html."""
    from alignrl.report import write_report

    print(printable(f"Wrote {write_report(*folders, out=out, plugins=plugin or [])}"))


def list_(
    what: Annotated[str | None, typer.Argument(metavar="KIND|NAME", show_default=False)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    plugin: Plugins = None,
) -> None:
    """Show the recipes and components, with their options and the packages they come from."""
    from alignrl import listing

    registry = Registry(plugin or [])
    items = listing.select(registry, what)
    print(json.dumps(items, indent=2) if as_json else printable(listing.as_text(items, detailed=what is not None)))
    for problem in [*registry.problems, *(clash for kind in listing.LISTED for clash in registry.clashes(kind))]:
        console(stderr=True).print(printable(problem))


def new(
    kind: Annotated[
        str, typer.Argument(metavar="KIND", help="objective, advantage, value, reward, algorithm or task.")
    ],
    name: Annotated[str, typer.Argument(metavar="NAME", help="The component's name, and the new folder's.")],
) -> None:
    """Write an installable plugin into ./NAME, with a working component and its test."""
    from alignrl.scaffold import write_plugin

    print(write_plugin(kind, name, Path(name)))


def check(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A value, advantage, objective or algorithm.")],
    options: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Its options.")] = None,
    kind: Annotated[str | None, typer.Option("--kind", metavar="KIND", help="Which, if several have the name.")] = None,
    plugin: Plugins = None,
) -> None:
    """Examine a component: its laws, its bias against exact answers, and whether it learns."""
    from alignrl.checking import print_examination, subjects
    from alignrl.tables import parse_overrides

    if not print_examination(subjects(name, plugin or [], parse_overrides(options or []), kind)):
        raise typer.Exit(1)


def sanity(
    only: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Run only the checks with this in their name.")
    ] = None,
) -> None:
    """Check the installed methods against known answers."""
    from alignrl.known_answers import sanity

    outcomes = []
    for row in sanity(only):
        outcomes.append(row.passed)
        verdict = "pass" if row.passed else "FAIL"
        print(
            printable(f"{verdict}  {row.title}\n      expected {row.expected}\n      obtained {row.obtained}"),
            flush=True,
        )
    print(f"{outcomes.count(True)} passed, {outcomes.count(False)} failed")
    if not all(outcomes):
        raise typer.Exit(1)


COMMANDS: dict[str, Any] = {
    "train": train,
    "resume": resume,
    "eval": eval_,
    "report": report,
    "list": list_,
    "new": new,
    "check": check,
    "sanity": sanity,
}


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


def _fork_by_default() -> None:
    """A fork server's workers cannot import the user's file, and die of the Ctrl-C that asks the run to save."""
    if sys.platform == "linux":
        # Not `set_start_method`, since the user's own call of it would then fail.
        multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]


def _take_over_process(command: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    if "RANK" not in os.environ:  # a process group has threads to stop
        atexit.register(gc.freeze)  # else Python spends a second on collecting torch's objects as it exits
    if command in COMMANDS:
        tune_process()
        _fork_by_default()
    if command in ("train", "resume"):  # the user's own code prints too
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
