"""Telling files, dataset folders, hub ids and Python objects apart."""

import os
import re
from collections.abc import Mapping, Set, Sized
from pathlib import Path
from typing import Any

from alignrl import UserError, suggest
from alignrl_text.data.cells import without_arrays
from alignrl_text.data.columns import Columns
from alignrl_text.data.files import EXTENSIONS, extension, read_file, unwrapped
from alignrl_text.data.records import Records

_DATASET = re.compile(r"(?P<name>.+?)(?::(?P<config>[\w.-]*)(?::(?P<split>[\w.-]+))?)?", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/[\w.-]{1,96})?")


def read_source(source: Any, columns: Columns, key: str) -> Records:
    if not isinstance(source, str | os.PathLike):
        is_table = hasattr(source, "column_names") or hasattr(source, "iloc")
        return Records(key, enumerate(_python_items(source, columns, key), 1), padded=is_table)
    written = os.path.expanduser(source)  # noqa: PTH111  # these calls accept any string, however long
    if os.path.isfile(written):  # noqa: PTH113
        return read_file(Path(written), columns)
    parts = _DATASET.fullmatch(written)
    if parts and (os.path.isdir(parts["name"]) or (isinstance(source, str) and _could_be_hub_id(parts["name"]))):  # noqa: PTH112
        return _read_dataset(key, **parts.groupdict())
    raise UserError(f"{key}: there is no file {written:.300}.")


def _could_be_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and extension(Path(name)) not in EXTENSIONS


def _read_dataset(key: str, name: str, config: str | None, split: str | None) -> Records:
    # That library would read 007 as a number, NA as missing, and lines between two stray quotes as one.
    tables = sorted(Path(name).rglob("*.[ct]sv")) if Path(name).is_dir() else []
    if tables:
        raise UserError(f"{key}: {name} is a folder of tables. Name the file, as in {tables[0]}.")

    import datasets

    try:
        if any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, config or None)
    except Exception as error:  # the hub's client, Arrow and each format's reader raise their own kinds
        what = "a dataset's folder" if Path(name).is_dir() else "a file or a dataset that the hub gives"
        hint = f"\nChoose a config with {name}:CONFIG." if "config" in str(error).lower() else ""
        raise UserError(f"{key}: {name} is not {what}. {error.__cause__ or error}{hint}") from error
    if isinstance(loaded, Mapping):
        split = split or (next(iter(loaded)) if len(loaded) == 1 else "train")
        if split not in loaded:
            hint = f"{suggest(split, loaded)} Name it as in {name}:{config or ''}:SPLIT."
            raise UserError(f"{key}: {name} has no split '{split}'. {hint}")
        loaded = loaded[split]
    elif split:
        raise UserError(f"{key}: {name} has no splits, so it has no '{split}'.")
    return Records(f"{name} ({split})" if split else name, enumerate(loaded.to_list(), 1), padded=True)


def _python_items(source: Any, columns: Columns, key: str) -> list[Any]:
    if isinstance(source, Mapping):
        if any(hasattr(value, "column_names") for value in source.values()):
            raise UserError(f"{key} holds several splits. Pass one, as in data[{next(iter(source))!r}].")
        return unwrapped(source, columns)
    if hasattr(source, "to_pylist"):  # an Arrow table
        return list(source.to_pylist())
    if hasattr(source, "iloc") and hasattr(source, "columns"):  # a pandas frame
        records = source.to_dict("records")
        return list(records if columns.version == 1 else map(without_arrays, records))
    if hasattr(source, "column_names") and hasattr(source, "to_list") and hasattr(source, "format"):  # datasets.Dataset
        return list(source if source.format["type"] == "custom" else source.to_list())
    if isinstance(source, Set | bytes) or not isinstance(source, Sized) or not hasattr(source, "__getitem__"):
        raise UserError(
            f"{key} must be a file, a hub id, or a sequence of strings or dicts, not a {type(source).__name__}. "
            "A resumed run has to read the same rows in the same order: make a list of them."
        )
    items: Any = source
    return list(items) if hasattr(items, "__iter__") else [items[index] for index in range(len(items))]
