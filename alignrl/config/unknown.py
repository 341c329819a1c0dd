"""Explaining an option that does not exist."""

from collections.abc import Iterable
from contextlib import suppress

from alignrl.config.raw import RawConfig, component_class
from alignrl.config.registry import Registry
from alignrl.config.settings import Settings
from alignrl.interfaces.component import Component
from alignrl.system.errors import UserError, suggest


def refuse_unknown_keys(tables: RawConfig, registry: Registry) -> None:
    """At the top of a config. An unknown table may be another library's, so the names within it are looked up too."""
    known, problems = [*registry.kinds, *Settings.model_fields], {}
    for key in [key for key in tables if key not in known]:
        problems[key] = _hint(key, tables, registry) or suggest(key, known)
        for name in tables[key] if isinstance(tables[key], dict) else ():
            problems[f"{key}.{name}"] = _hint(str(name), tables, registry) or ""
    _refuse(problems)


def refuse_unknown_options(
    options: Iterable[str], cls: type[Component], label: str, tables: RawConfig, registry: Registry
) -> None:
    unknown = [name for name in options if name not in cls.model_fields]
    _refuse({f"{label}.{name}": _hint(name, tables, registry) or suggest(name, cls.model_fields) for name in unknown})


def refuse_foreign_options(options: Iterable[str], kind: str, tables: RawConfig, registry: Registry) -> None:
    """In a table that the run leaves out or that names no component, where the option would get no translation."""
    ours = {"name", *(name for entry in registry.entries(kind) for name in entry.item.model_fields)}
    _refuse({f"{kind}.{name}": _hint(name, tables, registry) or "" for name in options if name not in ours})


def _refuse(problems: dict[str, str]) -> None:
    """All at once, since a config from another library has many. An option with no advice is passed over."""
    if lines := [f"Unknown option {key}. {advice}" for key, advice in problems.items() if advice]:
        raise UserError("\n".join(lines))


def _hint(name: str, tables: RawConfig, registry: Registry) -> str | None:
    """Where an option of this name belongs, or what a plugin says to use in its place."""
    if name in Settings.model_fields:
        return f"Did you mean '{name}', at the top level?"
    named = _named(tables, registry)
    for kind, cls in named.items():
        if name in cls.model_fields:
            return f"Did you mean '{kind}.{name}'?"
    return next((advice for _, advice in registry.contributions("alignrl_option_hints", name=name, named=named)), None)


def _named(tables: RawConfig, registry: Registry) -> dict[str, type[Component]]:
    """The classes that the config names, by kind, with the task's own algorithm if it names no other."""
    named: dict[str, type[Component]] = {}
    for kind in registry.kinds:
        implied = {"name": getattr(named.get("task"), "algorithm", None)} if kind == "algorithm" else {}
        if isinstance(table := tables.get(kind, {}), dict):
            with suppress(UserError):  # a missing or wrong name gets its own error later
                named[kind] = component_class(kind, implied | table, registry)
    return named
