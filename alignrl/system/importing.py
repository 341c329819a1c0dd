"""Importing the user's own Python files."""

import builtins
import importlib.util
import inspect
import pkgutil
import sys
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from alignrl.system.errors import UserError, describe, suggest


class Neighbours:
    """Lets the files of one folder import each other, even where another folder has files of the same names.

    Python keeps one module for each name, so these files get an `__import__` of their own. A neighbour keeps its
    plain name if that is free, and so is the very module that the user's own script imports.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.package = f"_alignrl_{xxhash.xxh32_hexdigest(bytes(folder))}"
        """Holds the neighbours whose names are taken."""
        self.names: dict[str, str] = {}
        """The name that each neighbour has in `sys.modules`."""
        self.builtins = vars(builtins) | {"__import__": self._import}
        sys.meta_path.insert(0, self)
        # A process that a reward spawns, and `pickle`, look a neighbour up by its plain name.
        if str(folder) not in sys.path:
            sys.path.append(str(folder))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if level or self._name_of(top) == top:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]

    def _name_of(self, top: str) -> str:
        if top not in self.names and (own := PathFinder.find_spec(top, [str(self.folder)])):
            usual = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
            home = _home(usual or own)
            if home == self.folder:
                self.names[top] = top
            # A folder with no __init__.py, such as one of data, gives way to a package of its name.
            elif usual and (own.origin or not usual.origin) and home in {*_FOLDERS, Path.cwd(), Path(sys.path[0])}:
                self.names[top] = f"{self.package}.{top}"
        return self.names.get(top, top)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """The import system's hook, which gives the neighbours themselves the same `__import__`."""
        top = name.partition(".")[0]
        if name == self.package:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(self.folder)]
            return spec
        if top not in (self.package, self.names.get(top)):
            return None
        found = PathFinder.find_spec(name, path or [str(self.folder)])
        if found and type(found.loader) is SourceFileLoader:
            found.loader = _Loader(name, found.loader.path, self.builtins)
        return found


_FOLDERS: dict[Path, Neighbours] = {}


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self.own_builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.own_builtins
        super().exec_module(module)


def _home(spec: ModuleSpec) -> Path | None:
    """The folder that a module or a package is in."""
    place = next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
    return None if place is None else Path(place).parent.resolve()


def load_file(path: Path) -> ModuleType:
    """Run a Python file as a module. It may import the files beside it, unless a library has the name."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    path = path.resolve()
    name = f"_alignrl_{path.stem}_{xxhash.xxh32_hexdigest(bytes(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise UserError(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if path.parent not in _FOLDERS:
        _FOLDERS[path.parent] = Neighbours(path.parent)
    vars(module)["__builtins__"] = _FOLDERS[path.parent].builtins
    try:
        # From the source, since cached bytecode can miss an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UserError(f"{path} failed to load. {describe(error)}") from error
    return module


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """The parameters of someone else's function or class, whose annotations may name what was never imported."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def load_object(reference: str) -> Any:
    """The object that `file.py:name` or `package.module:name` refers to."""
    source, _, name = reference.rpartition(":")
    if not source:
        raise UserError(f"'{reference}' should have the form file.py:name or package.module:name.")
    if source.endswith(".py"):
        found = vars(load_file(Path(source)))
        if name not in found:
            callables = [key for key, value in found.items() if callable(value)]
            raise UserError(f"{source} defines no '{name}'. {suggest(name, callables)}")
        return found[name]
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        raise UserError(f"'{reference}' failed to load. {describe(error)}") from error
