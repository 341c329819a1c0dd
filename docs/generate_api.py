"""Write api.md from each package's `__init__.py`, with the first paragraph of each name's docstring."""

import ast
import importlib.util
from itertools import pairwise
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
ROOT = PAGE.parents[1]
INTRODUCTION = """# Public names

These are the names that a script or a plugin may import, as in `from alignrl import Batch`. Everything else is private
and may move. The built-in plugins use only these names of each other and of the core. Each name links to its source,
where the docstrings give the details, and [Writing plugins](plugins.md) shows how they fit together. `make docs` writes
this page.
"""


def statements(file):
    return ast.parse(file.read_bytes()).body


def definition(module, name):
    """The file that defines a module's name, and its docstring. An alias with none is shown as it is defined."""
    file = Path(importlib.util.find_spec(module).origin)
    for node, following in pairwise([*statements(file), None]):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return file, ast.get_docstring(node) or ""
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            is_documented = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            return file, following.value.value if is_documented else f"`{ast.unparse(node.value)}`"
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return definition(node.module, name)
    raise LookupError(f"{module} does not define {name}")


def section(init):
    package = init.parent.name
    rows = []
    for node in statements(init)[1:]:  # after the docstring
        for alias in node.names:
            file, about = definition(f"{package}.{node.module}", alias.name)
            summary = " ".join(about.partition("\n\n")[0].split()).replace("|", "\\|")
            rows.append(f"| [`{alias.name}`](../{file.relative_to(ROOT).as_posix()}) | {summary} |\n")
    return [f"## `{package}`\n", f"| name | what it is |\n| --- | --- |\n{''.join(rows)}"] if rows else []


def render():
    inits = [ROOT / "alignrl/__init__.py", *sorted(ROOT.glob("plugins/*/__init__.py"))]
    return "\n".join([INTRODUCTION, *(part for init in inits for part in section(init))])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
