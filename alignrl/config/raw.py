"""A config before validation: nested dicts from TOML files, the command line and Python."""

import json
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import tomli_w

from alignrl.config.registry import Registry
from alignrl.config.relocation import new_locations
from alignrl.interfaces.component import Component, public_name
from alignrl.interfaces.kinds import KINDS
from alignrl.interfaces.options import NONE, FromFile, Options, Rows, Shorthand
from alignrl.interfaces.state import digest
from alignrl.system.errors import UserError, suggest
from alignrl.system.redaction import redacted

RawConfig = dict[str, Any]

PYTHON_OBJECT = "<python object>"
"""What a config file holds in place of something that TOML cannot."""
MAX_WRITTEN_ITEMS = 1000
MAX_DEPTH = 64
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


def leaves(value: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The values within tables and lists, each with the key that an override would set it by."""
    if depth > MAX_DEPTH:  # so that all that reads a config later stays within Python's own limit
        raise UserError(f"The option {key:.40} {TOO_DEEP}.")
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}".lstrip("."), depth + 1)
    elif isinstance(value, list):
        yield from ((key, leaf) for item in value for _, leaf in leaves(item, key, depth + 1))
    else:
        yield key, value


def is_saved_run(path: Path) -> bool:
    return path.name == "config.toml" and path.with_name("metrics.jsonl").exists()


def read_file(path: Path, registry: Registry | None = None) -> RawConfig:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise UserError(f"Cannot read the config {path}: it {TOO_DEEP}.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from None
    folder, texts = path.resolve().parent, [leaf for _, leaf in leaves(tables) if isinstance(leaf, str)]
    moved = new_locations(folder, texts) if is_saved_run(path) else {}

    def remember_folder(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: item if _may_hold_rows(key, item, registry) else remember_folder(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [remember_folder(item) for item in value]
        if isinstance(value, str):
            value = FromFile(moved.get(value, value))
            value.folder = folder
        return value

    return normalise(remember_folder(tables))


def source_file(source: str | Path | Mapping[str, Any] | None) -> Path | None:
    """The file that a source names, unless it is a recipe's name or a mapping."""
    is_file = isinstance(source, Path) or (isinstance(source, str) and (source.endswith(".toml") or os.sep in source))
    return Path(str(source)) if is_file else None


def read_source(source: str | Path | Mapping[str, Any] | None, registry: Registry) -> RawConfig:
    """The tables of a recipe, a TOML file or a mapping."""
    if source is None or isinstance(source, Mapping):
        return normalise(source or {})
    return read_file(source_file(source) or registry.find("recipe", str(source)), registry)


def parse_overrides(overrides: Iterable[str]) -> RawConfig:
    """`key=value` arguments as tables. A value is read as TOML where it can be, and is otherwise text."""
    tables: RawConfig = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"'{override}' should have the form key=value, as in algorithm.learning_rate=1e-5.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except RecursionError:
            raise UserError(f"The option {key:.40} {TOO_DEEP}.") from None
        except ValueError:
            value = {"True": True, "False": False}.get(text, text)
        for part in reversed(key.split(".")):
            value = {part: value}
        list(leaves(value))  # checks the depth
        changes = normalise(value)
        for kind in tables.keys() & changes.keys():  # a plugin's kind, as in `kind=name kind.option=1`
            if {type(tables[kind]), type(changes[kind])} == {str, dict}:
                tables[kind], changes[kind] = (
                    {"name": given} if isinstance(given, str) else given for given in (tables[kind], changes[kind])
                )
        tables = _deep_merge(tables, changes)
    return tables


def normalise(given: Mapping[str, Any], registry: Registry | None = None) -> RawConfig:
    """Turn every way to give a component into a dict. An object's class goes under `name`.

    Without a registry, the plugins' kinds stay as they are, and a reward's function waits under `name`.
    """
    kinds = registry.kinds if registry else KINDS

    def table(kind: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            is_function = kind == "reward" and _is_function(value.get("name"))
            return _wrapped(value, registry) if is_function and registry else dict(value)
        if kind == "reward" and _is_function(value):
            return table(kind, {"name": value})
        if isinstance(value, str) or (isinstance(value, type) and issubclass(value, kinds[kind])):
            return {"name": value}
        if isinstance(value, kinds[kind]):
            fields = type(value).model_fields
            changed = {
                k: v for k, v in value.options().items() if k in value.model_fields_set or v != fields[k].default
            }
            return {"name": type(value)} | changed
        if kinds[kind].standalone and isinstance(value, list | tuple):
            return [table(kind, item) for item in value]
        raise UserError(
            f"{kind} must be a name, a table of options or an {public_name(kinds[kind])}, not {value!r:.80}."
        )

    tables = {
        key: table(key, value) if key in kinds else value
        for key, value in given.items()
        if not (key in kinds and value is None)
    }
    for kind in kinds:
        if kinds[kind].standalone and _is_by_index(tables.get(kind)):
            tables[kind] = {index: table(kind, value) for index, value in tables[kind].items()}
    return tables


def _is_function(value: Any) -> bool:
    is_component = issubclass(value if isinstance(value, type) else type(value), Component)
    return ":" in value if isinstance(value, str) else callable(value) and not is_component


def _wrapped(table: Mapping[str, Any], registry: Registry) -> RawConfig:
    """The table of the reward that takes a bare function. Subclasses inherit the marker, so the base is chosen."""
    for entry in sorted(registry.entries("reward"), key=lambda entry: (not entry.is_built_in, len(entry.item.mro()))):
        for option in entry.item.marked(Shorthand):
            return {**table, "name": entry.name, option: table["name"]}
    raise UserError("\n".join(["No installed reward takes a function.", *registry.problems]))


def _is_by_index(tables: Any) -> bool:
    """Whether it holds overrides such as `reward.0.weight`."""
    return isinstance(tables, dict) and bool(tables) and all(key.isdigit() for key in tables)


def by_index(tables: Any) -> dict[str, RawConfig]:
    """One table, a list of them, or overrides of some, by index."""
    if _is_by_index(tables):
        return dict(tables)
    return {str(index): table for index, table in enumerate(tables if isinstance(tables, list) else [tables])}


def name_of(table: Mapping[str, Any]) -> str | None:
    name = table.get("name")
    return getattr(name, "name", name.__name__) if isinstance(name, type) else name


def component_class(kind: str, table: Mapping[str, Any], registry: Registry) -> Any:
    name = table.get("name")
    if name is None:
        known = suggest("", {entry.name for entry in registry.entries(kind)})
        raise UserError(f"The config needs {kind}.name. {known}")
    if name == PYTHON_OBJECT:
        raise missing_object(kind)
    return name if isinstance(name, type) else registry.find(kind, str(name))


def missing_object(key: str) -> UserError:
    return UserError(
        f"{key} was a Python object, which a config file cannot hold. Pass it again from Python, "
        f"as the keyword argument `{key.partition('.')[0]}`."
    )


def _deep_merge(base: RawConfig, changes: RawConfig) -> RawConfig:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _deep_merge(base[key], value) if both_tables else value
    return merged


def renames(base: RawConfig, changes: RawConfig) -> bool:
    return "name" in changes and name_of(base) not in (None, PYTHON_OBJECT, name_of(changes))


def merge_table(base: RawConfig, changes: RawConfig) -> RawConfig:
    """One component's options with some changed. A new name drops the old component's."""
    return changes if renames(base, changes) else _deep_merge(base, changes)


def _merge_several(kind: str, base: Any, changes: Any) -> Any:
    if isinstance(changes, list):
        return changes
    tables = list(base) if isinstance(base, list) else [base]
    if _is_by_index(changes):
        for key in sorted(changes, key=int):
            index = int(key)
            if index > len(tables):
                raise UserError(f"There is no {kind}.{key}: the config has {len(tables)}, counted from 0.")
            current = tables[index] if index < len(tables) else {}
            tables[index : index + 1] = [merge_table(current, changes[key])]
        return tables
    if len(tables) == 1:
        return merge_table(tables[0], changes)
    if "name" in changes:
        return changes
    raise UserError(f"The config has several of {kind}. Say which, as in {kind}.0.{next(iter(changes), 'name')}.")


def override(base: RawConfig, changes: RawConfig, registry: Registry) -> RawConfig:
    """Apply overrides. A new algorithm also resets the parts it chooses, but keeps the options it shares."""
    merged = dict(base)
    if renames(base.get("algorithm", {}), changes.get("algorithm", {})):
        shared = component_class("algorithm", changes["algorithm"], registry).model_fields
        merged["algorithm"] = {key: value for key, value in base["algorithm"].items() if key in shared}
        # A kind with a default of its own, such as the optimizer, is not the algorithm's to choose.
        its_own = {kind for kind, base in registry.kinds.items() if not base.default and not base.standalone}
        its_own -= {"task", "algorithm"}
        merged = {key: value for key, value in merged.items() if key not in its_own}
    for key, value in changes.items():
        if key in registry.kinds and registry.kinds[key].standalone:
            merged[key] = _merge_several(key, merged.get(key, {}), value)
        else:
            merged[key] = merge_table(merged.get(key, {}), value) if key in registry.kinds else value
    return merged


def _is_plain(value: Any, depth: int = 2) -> bool:
    """Whether a file would give it back as it is. An option starts two tables deep."""
    if depth >= MAX_DEPTH:
        return False
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item, depth + 1) for key, item in value.items())
    if isinstance(value, list):  # a tuple in a row would come back as a list, which a reward can tell apart
        return len(value) <= MAX_WRITTEN_ITEMS and all(_is_plain(item, depth + 1) for item in value)
    return isinstance(value, str | int | float)


def _is_tabular(value: Any) -> bool:
    """Rows, or columns by name."""
    return all(isinstance(column, list | tuple) for column in (value.values() if isinstance(value, dict) else [value]))


def holds_rows(cls: type[Options], name: str, value: Any) -> bool:
    """Whether an option holds the data itself, in place of a file's name."""
    return _is_tabular(value) and name in cls.marked(Rows)


def _may_hold_rows(name: str, value: Any, registry: Registry | None = None) -> bool:
    """`holds_rows` for a config that is only read, and whose task may be unknown: any plugin's task may say so."""
    if not _is_tabular(value):
        return False
    return any(holds_rows(entry.item, name, value) for entry in (registry or _installed()).entries("task"))


@cache
def _installed() -> Registry:
    return Registry()


def writable(value: Any, name: str = "", *, rows: bool = False) -> Any:
    """An option's value as a config file holds it."""
    if value is None:
        return NONE
    if isinstance(value, Options):
        options = value.options().items()
        return {name: writable(item, name, rows=holds_rows(type(value), name, item)) for name, item in options}
    if isinstance(value, Path):
        return str(value)
    if _is_plain(list(value) if isinstance(value, tuple) else value):
        return value if rows else redacted(value, name)  # a column may be called `secret`
    if isinstance(value, dict) and not rows:
        redacted(value)  # messages must hide its secrets all the same
    return PYTHON_OBJECT


def shown(value: Any, name: str = "", registry: Registry | None = None) -> Any:
    """Written tables as a screen or a report may show them: with no secrets, and rows only counted."""
    if _may_hold_rows(name, value, registry):
        size = f"{len(value):,} {'columns' if isinstance(value, dict) else 'rows'}"
        return f"<{size}, digest {digest([json.dumps(value, default=str, sort_keys=True)]):.8}>"
    if isinstance(value, dict):
        return {key: shown(item, key, registry) for key, item in value.items()}
    return [shown(item, name, registry) for item in value] if isinstance(value, list) else redacted(value, name)


def to_toml(tables: RawConfig) -> str:
    return tomli_w.dumps(tables)
