"""Explaining an option that does not exist."""

from collections.abc import Iterable

from alignrl.config.raw import RawConfig, name_of
from alignrl.config.registry import Registry
from alignrl.config.settings import Settings
from alignrl.interfaces.component import Component
from alignrl.system.errors import UserError, suggest


def refuse_unknown_keys(tables: RawConfig, registry: Registry) -> None:
    """At the top of a config."""
    known = [*registry.kinds, *Settings.model_fields]
    for key in tables:
        if key not in known:
            raise UserError(f"Unknown option {key}. {_hint(key, known, tables, registry)}")


def refuse_unknown_options(
    options: Iterable[str], cls: type[Component], label: str, tables: RawConfig, registry: Registry
) -> None:
    for name in options:
        if name not in cls.model_fields:
            raise UserError(f"Unknown option {label}.{name}. {_hint(name, cls.model_fields, tables, registry)}")


def refuse_foreign_options(kind: str, tables: RawConfig, registry: Registry) -> None:
    """In a table that the run leaves out, where the option would otherwise be lost without its translation."""
    for name in tables[kind]:
        is_ours = name == "name" or any(name in entry.item.model_fields for entry in registry.entries(kind))
        if not is_ours and (advice := _translation(name, registry)):
            raise UserError(f"Unknown option {kind}.{name}. {advice}")


def _hint(name: str, siblings: Iterable[str], tables: RawConfig, registry: Registry) -> str:
    if name in Settings.model_fields:
        return f"Did you mean '{name}', at the top level?"
    for kind in registry.kinds:
        table = tables.get(kind)
        for entry in registry.entries(kind) if isinstance(table, dict) else ():
            if entry.name == name_of(tables[kind]) and name in entry.item.model_fields:
                return f"Did you mean '{kind}.{name}'?"
    return _translation(name, registry) or suggest(name, siblings)


def _translation(name: str, registry: Registry) -> str | None:
    return next((advice for _, advice in registry.contributions("alignrl_option_hints", name=name)), None)
