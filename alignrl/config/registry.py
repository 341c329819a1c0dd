"""Finding plugins, and what they provide."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import pluggy

from alignrl.interfaces import hooks
from alignrl.system.errors import UserError, describe, suggest
from alignrl.system.importing import load_file

DISTRIBUTION = "alignrl-trainer"
HOOKS = [name for name in vars(hooks) if name.startswith("alignrl_")]


@dataclass(frozen=True)
class Entry:
    """A component class, a recipe's path or a command, and where it comes from."""

    kind: str
    name: str
    item: Any
    plugin: str


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # A function named like a hook counts as one, so a forgotten decorator cannot hide it.
        if not name.startswith("alignrl_") or not inspect.isroutine(getattr(plugin, name)):
            return None
        return super().parse_hookimpl_opts(plugin, name) or {}


class Registry:
    """The installed plugins, plus some given as files or objects.

    A broken installed plugin is recorded in `problems` and stops only the runs that use it. One that was
    asked for by name raises at once.
    """

    def __init__(self, plugins: Iterable[Any] = (), *, only_distribution: str | None = None) -> None:
        self.problems: list[str] = []
        self._manager = _Manager("alignrl")
        self._manager.add_hookspecs(hooks)
        self._entries: dict[str, list[Entry]] = {}
        self._requested: set[str] = set()
        for point in entry_points(group="alignrl"):
            package = point.dist.name if point.dist else point.module
            if only_distribution not in (None, package):
                continue
            title = f"{package} ({point.name})"
            try:
                self._register(point.load(), title)
            except (Exception, SystemExit) as error:
                self._fail(title, error)
        for plugin in plugins:
            is_file = isinstance(plugin, str | Path)
            title = str(Path(plugin).resolve()) if is_file else getattr(plugin, "__name__", repr(plugin))
            if title not in self._requested:
                self._requested.add(title)
                loaded = load_file(Path(plugin)) if is_file else plugin
                try:
                    self._register(loaded, title)
                except UserError as error:
                    self._fail(title, error)

    @property
    def events(self) -> pluggy.HookRelay:
        return self._manager.hook

    def _register(self, plugin: object, title: str) -> None:
        members = {name: inspect.getattr_static(plugin, name, None) for name in dir(plugin)}
        routines = [name for name, member in members.items() if inspect.isroutine(member)]
        names = [name for name in routines if name.startswith("alignrl_") or hasattr(members[name], "alignrl_impl")]
        for name in names:
            if name not in HOOKS:
                raise UserError(f"There is no hook '{name}'. {suggest(name, HOOKS)}")
        if isinstance(plugin, ModuleType):
            plugin = _with_hooks_for_classes(plugin, names)
        try:
            self._manager.register(plugin, title)
        except pluggy.PluginValidationError as error:
            self._manager.unregister(name=title)  # pluggy may keep the hooks that came before the bad one
            raise UserError(" ".join(str(error).split())) from error

    def _fail(self, title: str, error: BaseException) -> None:
        reason = str(error) if isinstance(error, UserError) else describe(error)
        message = f"The plugin {title} is broken. {reason}"
        if title in self._requested:
            raise UserError(message) from error
        self.problems.append(message)

    def contributions(self, hook: str, **arguments: Any) -> Iterator[tuple[str, Any]]:
        """Each item that the plugins return from a hook, with its plugin. One failure does not stop the rest."""
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            try:
                items = list(implementation.function(*(arguments[name] for name in implementation.argnames)) or ())
            except Exception as error:
                self._fail(implementation.plugin_name, error)
            else:
                yield from ((implementation.plugin_name, item) for item in items)

    def entries(self, kind: str) -> list[Entry]:
        """Everything of a kind: one of the component kinds, `recipe` or `command`."""
        if kind not in self._entries:
            found = []
            for plugin, item in self.contributions(f"alignrl_{kind}s"):
                try:
                    found.append(Entry(kind, _name_of(item, kind), item, plugin))
                except UserError as error:
                    self._fail(plugin, error)
            self._entries[kind] = sorted(found, key=lambda entry: entry.name)
        return self._entries[kind]

    def find(self, kind: str, name: str) -> Any:
        entries = self.entries(kind)
        matches = [entry for entry in entries if entry.name == name]
        if not matches:
            hint = suggest(name, {entry.name for entry in entries})
            raise UserError("\n".join([f"There is no {kind} '{name}'. {hint}", *self.problems]))
        if len(matches) == 1:
            return matches[0].item
        if (built_in := self._built_in(matches)) is None:
            raise UserError(self._clash(matches))
        if (problem := self._clash(matches)) not in self.problems:
            self.problems.append(problem)
        return built_in.item

    def _built_in(self, clashing: list[Entry]) -> Entry | None:
        """Installing a package must neither replace a built-in nor stop the runs that use it."""
        built_in = [entry for entry in clashing if entry.plugin.startswith(f"{DISTRIBUTION} (")]
        requested = any(entry.plugin in self._requested for entry in clashing)
        return built_in[0] if len(built_in) == 1 and not requested else None

    def _clash(self, entries: list[Entry]) -> str:
        plugins = " and ".join(entry.plugin for entry in entries)
        advice = "The built-in one is used. Rename the other." if self._built_in(entries) else "Rename or remove one."
        return f"The {entries[0].kind} '{entries[0].name}' comes from both {plugins}. {advice}"

    def clashes(self, kind: str) -> list[str]:
        by_name: dict[str, list[Entry]] = {}
        for entry in self.entries(kind):
            by_name.setdefault(entry.name, []).append(entry)
        return [self._clash(entries) for entries in by_name.values() if len(entries) > 1]


def _name_of(item: Any, kind: str) -> str:
    if kind == "recipe":
        return Path(item).stem
    if kind == "command":
        return str(item.__name__).replace("_", "-")
    from alignrl.interfaces.component import refuse_if_abstract
    from alignrl.interfaces.kinds import KINDS

    if not (isinstance(item, type) and issubclass(item, KINDS[kind])):
        raise UserError(
            f"alignrl_{kind}s returned {item!r}, which is not a subclass of alignrl.{KINDS[kind].__name__}."
        )
    if not isinstance(vars(item).get("name"), str):
        raise UserError(f'{item.__name__} needs a name of its own: add the line name = "...".')
    refuse_if_abstract(item)
    return item.name


def _with_hooks_for_classes(module: ModuleType, defined: list[str]) -> object:
    """A module that returns no components from hooks provides the named ones that it, or its package, defines."""
    if defined and "alignrl.interfaces.component" not in sys.modules:
        return module  # it holds no component, and looking further would import torch
    from alignrl.interfaces.component import Component
    from alignrl.interfaces.kinds import KINDS

    if any(f"alignrl_{kind}s" in defined for kind in KINDS):
        return module
    package = module.__name__.partition(".")[0]
    classes = [
        item
        for item in dict.fromkeys(filter(inspect.isclass, vars(module).values()))
        if issubclass(item, Component) and item.__module__.partition(".")[0] == package and "name" in vars(item)
    ]
    if not classes and not defined:
        raise UserError('It defines no hook, and no component with a line name = "...".')

    def hook_for(kind: str) -> Any:
        return lambda: [item for item in classes if item.kind == kind]

    hooks_defined = {name: getattr(module, name) for name in defined}
    return SimpleNamespace(**hooks_defined, **{f"alignrl_{kind}s": hook_for(kind) for kind in KINDS})
