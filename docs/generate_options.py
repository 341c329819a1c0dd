"""Write options.md from the built-in components' own fields."""

import json
from pathlib import Path

from alignrl import Registry, Settings
from alignrl.cli.listing import describe, describe_options
from alignrl.config.registry import DISTRIBUTION

PAGE = Path(__file__).with_name("options.md")
INTRODUCTION = """# Options

`make docs` writes this page from the code; `alignrl list NAME` shows the same for any installed component. A recipe,
the task or another component may replace a default below, and a run prints what it resolved.
"""


def table(options):
    def cells(option):
        default = "required" if option["required"] else f"`{json.dumps(option['default'])}`".replace('"none"', "none")
        return [f"`{option['name']}`", default, option["type"], option["about"].replace("|", "\\|")]

    rows = [["option", "default", "type", "meaning"], ["---"] * 4, *map(cells, options)]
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


def render():
    registry = Registry(only_distribution=DISTRIBUTION)
    parts = [INTRODUCTION, "## Settings\n", table(describe_options(Settings))]
    for kind in registry.kinds:
        # The best known of a family goes first, to be the one that the rest refer to.
        items = sorted(
            map(describe, registry.entries(kind)), key=lambda item: item["name"] not in ("ppo", "text", "sft")
        )
        parts.append(f"## [{kind}]\n")
        for index, item in enumerate(items):
            parts += section(item, items[:index])
    recipes = [describe(entry) for entry in registry.entries("recipe")]
    rows = "".join(f"| `{recipe['name']}` | {recipe['about']} |\n" for recipe in recipes)
    return "\n".join([*parts, "## Recipes\n", f"| recipe | what it does |\n| --- | --- |\n{rows}"])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
