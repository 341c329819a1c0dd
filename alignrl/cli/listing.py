"""Describing what the plugins provide, from the components' own fields."""

import inspect
import json
import textwrap
import types
import typing
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from alignrl.cli.recipe_values import RecipeValues
from alignrl.config.raw import writable
from alignrl.config.registry import FILES_AND_FUNCTIONS, Entry, Registry
from alignrl.interfaces.component import plural_of
from alignrl.interfaces.options import Options
from alignrl.system.errors import UserError, suggest

_MORE = "For what the options mean, and the values that a recipe gets: alignrl list KIND, or alignrl list NAME"
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def _type_name(annotation: Any, constraints: typing.Iterable[Any] = ()) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _type_name(arguments[0], arguments[1:])
    if origin is typing.Literal:
        return " or ".join(json.dumps(choice) for choice in arguments)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_type_name(argument) for argument in arguments)
    rules = [rule for item in constraints for rule in (item.metadata if isinstance(item, FieldInfo) else [item])]
    bounds = [f"{sign} {getattr(rule, key)}" for rule in rules for key, sign in _BOUNDS.items() if hasattr(rule, key)]
    name = getattr(origin or annotation, "__name__", str(annotation))
    return f"{({'NoneType': 'none', 'Any': 'str', 'dict': 'table'}).get(name, name)} {', '.join(bounds)}".strip()


def describe_options(cls: type[Options]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "type": _type_name(field.annotation, field.metadata),
            "required": field.is_required(),
            "default": None if field.is_required() else writable(field.get_default(call_default_factory=True)),
            "about": " ".join((field.description or "").split()),
        }
        for name, field in cls.model_fields.items()
    ]


def describe(entry: Entry, recipes: RecipeValues) -> dict[str, Any]:
    if entry.kind == "recipe":
        first = entry.item.read_text(encoding="utf-8").partition("\n")[0]
        about = first.lstrip("# ") if first.startswith("#") else ""
    else:
        about = inspect.cleandoc(entry.item.__doc__ or "")
    described = {"kind": entry.kind, "name": entry.name, "package": entry.plugin, "about": about}
    if entry.kind == "recipe":
        values = {"values": recipes.values.get(entry, []), "problem": recipes.problems.get(entry)}
        return described | {"path": str(entry.item)} | values
    if entry.kind in FILES_AND_FUNCTIONS:
        return described
    options = describe_options(entry.item)
    for option in options:
        replaced = recipes.replaced_defaults(entry.item, option["name"])
        option["replaced"] = [one for one in replaced if one["value"] != option["default"]]
    return described | {"needs": sorted(entry.item.needs), "options": options}


def listed(registry: Registry) -> dict[str, str]:
    """The kinds of thing that plugins provide, each with its plural."""
    components = {kind: plural_of(base) for kind, base in registry.kinds.items()}
    return {"recipe": "recipes", **components, "command": "commands"}


def select(registry: Registry, wanted: str | None) -> list[dict[str, Any]]:
    """Everything, everything of a kind, or everything with a name."""
    plurals = listed(registry)
    entries = [entry for kind in plurals for entry in registry.entries(kind)]
    found = [entry for entry in entries if wanted in (None, entry.kind, plurals[entry.kind], entry.name)]
    if wanted is not None and not found and wanted not in (*plurals, *plurals.values()):
        hint = suggest(wanted, {*plurals, *(entry.name for entry in entries)})
        raise UserError("\n".join([f"Nothing is called '{wanted}'. {hint}", *registry.problems]))
    recipes = RecipeValues(registry)
    return [describe(entry, recipes) | {"plural": plurals[entry.kind]} for entry in found]


def _details(item: dict[str, Any]) -> Iterator[str]:
    yield f"{item['kind']} {item['name']}, from {item['package']}"
    yield from (f"  {line}".rstrip() for line in item["about"].splitlines())
    if "path" in item:
        yield f"  File: {item['path']}"
    if item.get("problem"):
        yield f"  It cannot run as it is. {item['problem']}"
    if item.get("needs"):
        yield f"  Needs: {'; '.join(item['needs'])}"
    for one in item.get("values", []):
        value = "" if one["value"] is None else f" = {json.dumps(one['value'])}"
        yield f"    {one['name']}{value}  [{one['source']}]"
    for option in item.get("options", []):
        value = " (required)" if option["required"] else f" = {json.dumps(option['default'])}"
        yield f"    {option['name']}{value}  [{option['type']}]  {option['about']}"
        for one in option["replaced"]:
            yield f"      {json.dumps(one['value'])} from {one['source']}, in {', '.join(one['recipes'])}"


def as_text(items: list[dict[str, Any]], *, detailed: bool) -> str:
    lines: list[str] = []
    for index, item in enumerate(items):
        if detailed:
            lines += [*_details(item), ""]
            continue
        if index == 0 or items[index - 1]["kind"] != item["kind"]:
            lines += [item["plural"]]
        summary = item["about"].partition("\n")[0]
        lines += [f"  {item['name']:<22} {summary}  [{item['package']}]"]
        if names := " ".join(option["name"] for option in item.get("options", [])):
            lines += textwrap.wrap(f"options: {names}", 120, initial_indent=" " * 25, subsequent_indent=" " * 34)
    return "\n".join(lines if detailed else [*lines, "", _MORE]).rstrip()
