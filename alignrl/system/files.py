"""A run's files: written so that a crash leaves the old version or the new, and named when they cannot be read."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from alignrl.system.errors import UserError


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _replacing_file(path: Path) -> Iterator[TextIO]:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        yield file
    flush_to_disk(partial)
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with _replacing_file(path) as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    with _replacing_file(path) as file:
        json.dump(value, file, indent=2)  # in pieces, since a large table's would take many times its size
        file.write("\n")


def partial_folder(path: Path) -> Path:
    return path.with_name(".partial")


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the path's place once the block has filled it."""
    partial, previous = partial_folder(path), path.with_name(".previous")
    for leftover in (partial, previous):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for file in partial.rglob("*"):
            if file.is_file():
                flush_to_disk(file)
        if path.exists():
            path.rename(previous)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(previous, ignore_errors=True)


def plain(value: Any) -> Any:
    """The value in strict JSON's terms: arrays become lists, and a number that is not finite becomes null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def _json_object(text: str | bytes) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("it should hold a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    """A file's object, which is empty if there is no such file."""
    with _reading(path):
        return _json_object(path.read_text(encoding="utf-8")) if path.exists() else {}


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A JSON Lines file, less any last line that is still being written."""
    with _reading(path):
        return [_json_object(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def count_lines(path: Path) -> int:
    with _reading(path):
        return path.read_bytes().count(b"\n") if path.exists() else 0
