"""Resolving tables into validated components that fit together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignrl.config.raw import (
    PYTHON_OBJECT,
    RawConfig,
    component_class,
    is_rows,
    is_saved_run,
    leaves,
    merge_table,
    missing_object,
    name_of,
    normalise,
    override,
    read_source,
    renames,
    writable,
)
from alignrl.config.registry import Registry
from alignrl.config.settings import Settings
from alignrl.interfaces.advantage import Advantage
from alignrl.interfaces.algorithm import Algorithm
from alignrl.interfaces.component import Component, refuse_if_abstract
from alignrl.interfaces.needs import Need
from alignrl.interfaces.objective import Objective
from alignrl.interfaces.reward import Reward
from alignrl.interfaces.task import Task
from alignrl.interfaces.value import Value
from alignrl.system.errors import UserError, suggest
from alignrl.system.redaction import SECRET


@dataclass
class Config:
    """Every option of a run. Its components are fresh: nothing has been loaded."""

    settings: Settings
    registry: Registry
    task: Task
    algorithm: Algorithm
    rewards: list[Reward]
    advantage: Advantage | None = None
    objective: Objective | None = None
    value: Value | None = None
    others: dict[str, Component] = field(default_factory=dict)
    """The components of all other kinds, by kind."""
    unused: Sequence[str] = ()
    """The kinds that were given a table that nothing reads."""

    def components(self) -> dict[str, Component]:
        """By kind; rewards as `reward.0`, `reward.1` and so on."""
        rewards = {f"reward.{index}": reward for index, reward in enumerate(self.rewards)}
        others = [self.algorithm, self.advantage, self.objective, self.value, *self.others.values()]
        return {"task": self.task, **rewards, **{part.kind: part for part in others if part is not None}}

    @property
    def needs(self) -> set[str]:
        return {need for component in self.components().values() for need in component.needed()}

    def tables(self) -> RawConfig:
        """What `config.toml` holds."""

        def table(component: Component) -> RawConfig:
            registered = any(entry.item is type(component) for entry in self.registry.entries(component.kind))
            return {"name": component.name if registered else PYTHON_OBJECT, **writable(component)}

        tables: RawConfig = writable(self.settings)
        for component in self.components().values():
            several = component.kind == "reward" and len(self.rewards) > 1
            tables[component.kind] = [table(reward) for reward in self.rewards] if several else table(component)
        return tables


def configure(
    source: str | Path | Mapping[str, Any] | None = None, /, *, plugins: Sequence[Any] = (), **overrides: Any
) -> Config:
    """Resolve a recipe, a TOML file or a mapping, with overrides. `plugins` holds files or plugin objects."""
    plugins = [plugins] if isinstance(plugins, str | Path) else list(plugins)
    registry = Registry(plugins)
    tables = read_source(source, registry)
    files = Settings.from_table({"plugins": tables.get("plugins", [])}).plugins
    if files:
        registry = Registry([*files, *plugins])
    files += [str(Path(plugin).resolve()) for plugin in plugins if isinstance(plugin, str | Path)]
    saved = tables if isinstance(source, str | Path) and is_saved_run(Path(source)) else {}
    tables, changes = (normalise(given, registry.kinds) for given in (tables, overrides))
    tables = _with_earlier_values(override(tables, changes, registry), saved, registry)
    return _resolve(tables | {"plugins": list(dict.fromkeys(files))}, saved, registry)


def _with_earlier_values(tables: RawConfig, saved: RawConfig, registry: Registry) -> RawConfig:
    """A run's config names every option, so any that it lacks is newer than the run."""

    def filled(kind: str, table: RawConfig, was: RawConfig) -> RawConfig:
        if not was or renames(was, table):
            return table
        earlier: RawConfig = component_class(kind, table, registry).earlier_values()
        return {name: value for name, value in earlier.items() if name not in was} | table

    result = dict(tables)
    for kind in [kind for kind in registry.kinds if kind in tables and kind in saved]:
        now, before = (given if isinstance(given, list) else [given] for given in (tables[kind], saved[kind]))
        updated = [filled(kind, table, before[at] if at < len(before) else {}) for at, table in enumerate(now)]
        result[kind] = updated if isinstance(tables[kind], list) else updated[0]
    return result


def _make(kind: str, table: RawConfig, defaults: RawConfig, registry: Registry, key: str | None = None) -> Any:
    key = key or kind
    suggested = {} if renames(defaults, table) else defaults
    cls = component_class(kind, suggested | table, registry)
    refuse_if_abstract(cls)
    if not hasattr(cls, "name"):
        cls.name = cls.__name__
    options = {name: value for name, value in suggested.items() if name in cls.model_fields}
    options |= {name: value for name, value in table.items() if name != "name"}
    for name, value in options.items():
        if isinstance(value, str) and value == PYTHON_OBJECT:
            raise missing_object(f"{key}.{name}")
        for place, leaf in () if is_rows(name, value) else leaves(value, f"{key}.{name}"):
            if isinstance(leaf, str) and leaf == SECRET:
                raise UserError(f"{place} is a secret, which a run does not save. Give it again, as in {place}=VALUE.")
    return cls.from_table(options, f"{key}.")


def _resolve(tables: RawConfig, saved: RawConfig, registry: Registry) -> Config:
    for key in tables:
        if key not in registry.kinds and key not in Settings.model_fields:
            raise UserError(f"Unknown option {key}. {_where_it_belongs(key, tables, registry)}")
    chosen: dict[str, Any] = {}
    defaults: RawConfig = {}

    def choose(kind: str) -> None:
        table, suggested = tables.get(kind, {}), defaults.get(kind, {})
        if "name" not in suggested | table and registry.kinds[kind].default:
            suggested = suggested | {"name": registry.kinds[kind].default}
        if saved and kind not in saved:
            table = component_class(kind, suggested | table, registry).earlier_values() | table
        chosen[kind] = _make(kind, table, suggested, registry)

    def ask(kind: str) -> None:
        for key, value in normalise(chosen[kind].defaults(chosen), registry.kinds).items():
            defaults[key] = merge_table(defaults.get(key, {}), value) if key in registry.kinds else value

    choose("task")
    tables = tables | {"algorithm": {"name": chosen["task"].algorithm} | tables.get("algorithm", {})}
    choose("algorithm")
    ask("task")
    ask("algorithm")
    while wanted := {kind for component in chosen.values() for kind in component.used()} - {"reward", *chosen}:
        for kind in wanted - registry.kinds.keys():
            raise UserError(f"There is no kind '{kind}'. {suggest(kind, registry.kinds)}")
        kind = next(kind for kind in registry.kinds if kind in wanted)
        choose(kind)
        ask(kind)
    for kind in list(chosen):  # again, now that every default is known
        choose(kind)
    if any(Need.CRITIC in component.needed() for component in chosen.values()):
        choose("value")

    given: Any = tables.get("reward", defaults.get("reward", []))
    keyed = {f"reward.{i}": table for i, table in enumerate(given)} if isinstance(given, list) else {"reward": given}
    config = Config(
        Settings.from_table({key: value for key, value in (defaults | tables).items() if key not in registry.kinds}),
        registry,
        rewards=[_make("reward", table, {}, registry, key) for key, table in keyed.items()],
        unused=[kind for kind in registry.kinds if kind in tables and kind not in ("reward", *chosen)],
        **{
            kind: chosen.pop(kind)
            for kind in ("task", "algorithm", "advantage", "objective", "value")
            if kind in chosen
        },
        others=chosen,
    )
    for component in config.components().values():
        writable(component)  # finds its secrets, before any message can quote one
    _check_fit(config)
    return config


def _where_it_belongs(key: str, tables: RawConfig, registry: Registry) -> str:
    for kind in registry.kinds:
        table = tables.get(kind)
        for entry in registry.entries(kind):
            if isinstance(table, dict) and entry.name == name_of(table) and key in entry.item.model_fields:
                return f"Did you mean '{kind}.{key}'?"
    return suggest(key, [*registry.kinds, *Settings.model_fields])


def _check_fit(config: Config) -> None:
    components = config.components()
    provided = {offer for component in components.values() for offer in component.provided()}
    for component in components.values():
        for need in sorted(set(component.needed()) - provided):
            raise UserError(
                f"The {component.kind} '{component.name}' needs {need}, which the task '{config.task.name}' "
                f"with the algorithm '{config.algorithm.name}' does not give."
            )
    for component in components.values():
        component.verify(components)
