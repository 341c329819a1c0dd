"""Write options.md from the built-in components' own fields."""

import json
from pathlib import Path

from alignrl import Registry, Settings
from alignrl.cli.listing import describe, describe_options
from alignrl.cli.recipe_values import RecipeValues
from alignrl.config.registry import DISTRIBUTION

PAGE = Path(__file__).with_name("options.md")
INTRODUCTION = """# Options

`make docs` writes this page from the code; `alignrl list NAME` shows the same for any installed component or recipe.
The task, the algorithm or another component may replace an option's own default, in
[one order](plugins.md#the-order-of-defaults). So look under [Recipes](#recipes) for the values that each recipe really
gets. A run also prints what it resolved.
"""


def code(value, name=None):
    text = "none" if value == "none" else json.dumps(value)
    return f"`{name}={text}`" if name else f"`{text}`"


def table(options):
    def cells(option):
        default = "required" if option["required"] else code(option["default"])
        return [f"`{option['name']}`", default, option["type"], option["about"].replace("|", "\\|")]

    rows = [["option", "own default", "type", "meaning"], ["---"] * 4, *map(cells, options)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def section(item, earlier):
    """A component's options. If it has nearly all of an earlier one's, only the differences are spelled out."""
    parts, own = [f"### `{item['name']}`\n", item["about"].partition("\n")[0] + "\n"], item["options"]
    names = {option["name"] for option in own}

    def shared(other):
        return sum(option in own for option in other["options"])

    like = max(earlier, key=shared, default=None)
    if like and shared(like) > 3:
        lacking = [f"`{option['name']}`" for option in like["options"] if option["name"] not in names]
        if len(lacking) < shared(like):
            own = [option for option in own if option not in like["options"]]
            less = f", without {', '.join(lacking)}" if lacking else ""
            parts.append(f"It has the options of `{like['name']}`{less}{', and these:' if own else '.'}\n")
    return parts + ([table(own)] if own else [])


def recipe_section(recipe):
    """Each value that is not its option's own default, by what set it."""
    by_source = {"required": [], "recipe": []}
    for one in recipe["values"]:
        if one["source"] != "default":
            text = f"`{one['name']}`" if one["value"] is None else code(one["value"], one["name"])
            by_source.setdefault(one["source"], []).append(text)
    rows = "".join(f"| {source} | {', '.join(texts)} |\n" for source, texts in by_source.items() if texts)
    return [f"### Recipe `{recipe['name']}`\n", f"{recipe['about']}\n", f"| source | values |\n| --- | --- |\n{rows}"]


def render():
    registry = Registry(only_distribution=DISTRIBUTION)
    values = RecipeValues(registry)
    assert not values.problems, values.problems
    parts = [INTRODUCTION, "## Settings\n", table(describe_options(Settings))]
    for kind in registry.kinds:
        # The best known of a family goes first, to be the one that the rest refer to.
        items = [describe(one, values) | {"options": describe_options(one.item)} for one in registry.entries(kind)]
        items.sort(key=lambda item: item["name"] not in ("ppo", "text", "sft"))
        parts.append(f"## [{kind}]\n")
        for index, item in enumerate(items):
            parts += section(item, items[:index])
    parts += ["## Recipes\n", "An option that a recipe's table leaves out has its own default.\n"]
    for entry in registry.entries("recipe"):
        parts += recipe_section(describe(entry, values))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
