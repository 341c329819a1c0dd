"""Finding plugins, and what they provide."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import pluggy

from alignrl.interfaces import hooks
from alignrl.system.errors import UserError, describe, suggest
from alignrl.system.importing import load_file

if TYPE_CHECKING:
    from alignrl.interfaces.component import Component

DISTRIBUTION = "alignrl-trainer"
HOOKS = [name for name in vars(hooks) if name.startswith("alignrl_")]
FILES_AND_FUNCTIONS: dict[str, Callable[[Any], str]] = {
    "recipe": lambda path: Path(path).stem,
    "command": lambda function: function.__name__.replace("_", "-"),
}
"""What plugins provide besides components, and how each gets its name."""


@dataclass(frozen=True)
class Entry:
    """A component class, a recipe's path or a command, and where it comes from."""

    kind: str
    name: str
    item: Any
    plugin: str

    @property
    def is_built_in(self) -> bool:
        return self.plugin.startswith(f"{DISTRIBUTION} (")


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        if not inspect.isroutine(inspect.getattr_static(plugin, name, None)):
            return None
        marked = super().parse_hookimpl_opts(plugin, name)
        # A function named like a hook counts as one, so a forgotten decorator cannot hide it.
        return {} if marked is None and name.startswith("alignrl_") else marked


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
        self._discovered: dict[str, list[type[Component]]] = {}
        loaded = self._load(plugins, only_distribution)
        # Hooks are declared before any is implemented, so the order of loading does not matter.
        for step in (self._declare_hooks, self._manager.register):
            for title, plugin in list(loaded.items()):
                try:
                    step(plugin, title)
                except Exception as error:
                    del loaded[title]
                    self._drop(title, error)
        if self._requested:
            _ = self.kinds

    def _load(self, plugins: Iterable[Any], only_distribution: str | None) -> dict[str, object]:
        loaded = {}
        for point in entry_points(group="alignrl"):
            package = point.dist.name if point.dist else point.module
            if only_distribution in (None, package):
                with self._blaming(title := f"{package} ({point.name})"):
                    loaded[title] = point.load()
        for plugin in plugins:
            is_file = isinstance(plugin, str | Path)
            title = str(Path(plugin).resolve()) if is_file else getattr(plugin, "__name__", repr(plugin))
            if title not in self._requested:
                self._requested.add(title)
                given = load_file(Path(plugin)) if is_file else plugin
                loaded = {other: known for other, known in loaded.items() if known is not given} | {title: given}
        return loaded

    def _declare_hooks(self, plugin: object, title: str) -> None:
        for specifications in getattr(plugin, "alignrl_hookspecs", tuple)() or ():
            self._manager.add_hookspecs(specifications)

    @cached_property
    def kinds(self) -> dict[str, type[Component]]:
        """The base class of each kind of component, the plugins' kinds included.

        Finding them imports torch, so the checks that need them wait until more than a command is asked for.
        """
        from alignrl.interfaces.kinds import KINDS

        kinds = dict(KINDS)
        for title, base in self._call("alignrl_kinds"):
            with self._blaming(title):
                _check_kind(base, kinds, self._declared_hooks())
                kinds[base.kind] = base
        for title, plugin in self._manager.list_name_plugin():
            try:
                self._examine(plugin, title, kinds)
            except UserError as error:
                self._drop(title, error)
        return kinds

    def _declared_hooks(self) -> set[str]:
        return {name for name, caller in vars(self._manager.hook).items() if caller.has_spec()}

    def _examine(self, plugin: object, title: str, kinds: dict[str, type[Component]]) -> None:
        """Refuse a hook that nothing declares, and find the components of a module that lists none."""
        component_hooks = set(map(_hook_of, kinds.values()))
        known = self._declared_hooks() | component_hooks
        callers = self._manager.get_hookcallers(plugin) or []
        for caller in callers:
            is_optional = all(one.optionalhook for one in caller.get_hookimpls() if one.plugin is plugin)
            if caller.name not in known and not is_optional:
                raise UserError(f"There is no hook '{caller.name}'. {suggest(caller.name, known)}")
        if isinstance(plugin, ModuleType) and not any(caller.name in component_hooks for caller in callers):
            classes = _named_components(plugin, kinds)
            if not classes and not callers:
                raise UserError('It defines no hook, and no component with a line name = "...".')
            self._discovered[title] = classes

    @property
    def events(self) -> pluggy.HookRelay:
        """Every declared hook, to call as `events.alignrl_run_started(run=run)`."""
        _ = self.kinds  # drops the broken plugins
        return self._manager.hook

    @contextmanager
    def listening(self, component: Component, key: str) -> Iterator[None]:
        """A context in which a component's methods that are named like hooks are called as hooks."""
        methods = {name: getattr(component, name) for name in dir(type(component)) if name.startswith("alignrl_")}
        for name in sorted(methods.keys() - self._declared_hooks()):
            hint = suggest(name, self._declared_hooks())
            raise UserError(f"{type(component).__name__} has a method {name}, but there is no such hook. {hint}")
        title = f"{key} '{component.name}'"
        try:
            if methods:
                self._manager.register(SimpleNamespace(**methods), title)
            yield
        finally:
            if self._manager.has_plugin(title):
                self._manager.unregister(name=title)

    @contextmanager
    def _blaming(self, title: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._fail(title, error)

    def _drop(self, title: str, error: Exception) -> None:
        if self._manager.has_plugin(title):  # pluggy may keep the hooks that came before a bad one
            self._manager.unregister(name=title)
        is_mismatch = isinstance(error, pluggy.PluginValidationError)
        self._fail(title, UserError(" ".join(str(error).split())) if is_mismatch else error)

    def _fail(self, title: str, error: BaseException) -> None:
        reason = str(error) if isinstance(error, UserError) else describe(error)
        message = f"The plugin {title} is broken. {reason}"
        if title in self._requested:
            raise UserError(message) from error
        self.problems.append(message)

    def _call(self, hook: str, **arguments: Any) -> Iterator[tuple[str, Any]]:
        caller = getattr(self._manager.hook, hook, None)  # a plugin's kind has none until something implements it
        for implementation in caller.get_hookimpls() if caller else ():
            items = []
            with self._blaming(implementation.plugin_name):
                items = list(implementation.function(*(arguments[name] for name in implementation.argnames)) or ())
            yield from ((implementation.plugin_name, item) for item in items)

    def contributions(self, hook: str, **arguments: Any) -> Iterator[tuple[str, Any]]:
        """Each item that the plugins return from a hook, with its plugin. One failure does not stop the rest."""
        if hook != "alignrl_commands":
            _ = self.kinds  # drops the broken plugins
        return self._call(hook, **arguments)

    def entries(self, kind: str) -> list[Entry]:
        """Everything of a kind: one of the component kinds, `recipe` or `command`."""
        if kind not in self._entries:
            base = None if kind in FILES_AND_FUNCTIONS else self.kinds[kind]
            items = list(self.contributions(_hook_of(base) if base else f"alignrl_{kind}s"))
            items += [(title, cls) for title, own in self._discovered.items() for cls in own if cls.kind == kind]
            found = []
            for plugin, item in items:
                with self._blaming(plugin):
                    name = _component_name(item, base) if base else FILES_AND_FUNCTIONS[kind](item)
                    found.append(Entry(kind, name, item, plugin))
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
        built_in = [entry for entry in clashing if entry.is_built_in]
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


def _hook_of(base: type[Component]) -> str:
    from alignrl.interfaces.component import plural_of

    return f"alignrl_{plural_of(base)}"


def _check_kind(base: Any, kinds: dict[str, type[Component]], declared_hooks: set[str]) -> None:
    from alignrl.config.settings import Settings
    from alignrl.interfaces.component import Component

    if not (isinstance(base, type) and issubclass(base, Component)):
        raise UserError(f"alignrl_kinds returned {base!r}, which is not a subclass of alignrl.Component.")
    kind = getattr(base, "kind", None)
    if not (isinstance(kind, str) and kind.isidentifier()):
        raise UserError(f'{base.__name__} needs a line kind = "...", with only letters, digits and underscores.')
    if kinds.get(kind) is base:
        return
    if kind in {*kinds, *FILES_AND_FUNCTIONS, *Settings.model_fields, "out", "quiet"}:
        raise UserError(f"The kind of {base.__name__} cannot be '{kind}': that name is taken.")
    if _hook_of(base) in declared_hooks | set(map(_hook_of, kinds.values())):
        raise UserError(f"The hook {_hook_of(base)} is taken. Give {base.__name__} another `plural`.")


def _component_name(item: Any, base: type[Component]) -> str:
    from alignrl.interfaces.component import public_name, refuse_if_abstract

    if not (isinstance(item, type) and issubclass(item, base)):
        raise UserError(f"{_hook_of(base)} returned {item!r}, which is not a subclass of {public_name(base)}.")
    if not isinstance(vars(item).get("name"), str):
        raise UserError(f'{item.__name__} needs a name of its own: add the line name = "...".')
    refuse_if_abstract(item)
    return item.name


def _named_components(module: ModuleType, kinds: dict[str, type[Component]]) -> list[type[Component]]:
    """The components with a name that a module defines, or imports from its own package."""
    from alignrl.interfaces.component import Component

    package = module.__name__.partition(".")[0]
    classes = [
        item
        for item in dict.fromkeys(filter(inspect.isclass, vars(module).values()))
        if issubclass(item, Component) and item.__module__.partition(".")[0] == package and "name" in vars(item)
    ]
    for cls in classes:
        if getattr(cls, "kind", None) not in kinds:
            raise UserError(f"{cls.__name__} is of no known kind. Return its base class from the hook alignrl_kinds.")
    return classes
