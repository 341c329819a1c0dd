"""What the package imports, what it declares and what is pinned agree."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def by_name(lines):
    return {canonicalize_name(one.name): one for one in map(Requirement, lines)}


def imported(*folders):
    for file in (file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_library_that_is_imported_is_declared():
    declared = by_name([*PROJECT["dependencies"], *(line for name in EXTRAS.keys() - {"dev"} for line in EXTRAS[name])])
    providers = packages_distributions()
    libraries = {name for name in imported("alignrl", "plugins") if not name.startswith("alignrl")}
    libraries -= sys.stdlib_module_names
    assert "torch" in libraries
    assert not {name for name in libraries if not declared.keys() & map(canonicalize_name, providers.get(name, [name]))}


def test_every_declared_library_is_pinned_within_its_range():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pinned = by_name(line for line in lines if not line.startswith("#"))
    for name, wanted in by_name(
        [*PROJECT["dependencies"], *(line for extra in EXTRAS.values() for line in extra)]
    ).items():
        [pin] = pinned[name].specifier
        assert pin.version in wanted.specifier, name
