"""A user's file imports its own neighbours."""

import importlib
import pickle
import sys

import pytest

from alignrl import load_object


@pytest.fixture(autouse=True)
def imports_restored(monkeypatch, tmp_path):
    for name in ("path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__spec__")):
            del sys.modules[name]


def project(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("OWNER", repr(folder.name)))
    return load_object(f"{folder}/rewards.py:f")


@pytest.mark.parametrize(
    "files",
    [
        {"rewards.py": "import helpers\ndef f(): return helpers.X", "helpers.py": "X = OWNER"},
        {"rewards.py": "def f():\n from helpers import X\n return X", "helpers.py": "X = OWNER"},
        {
            "rewards.py": "from helpers import f",
            "helpers.py": "def f():\n import deep\n return deep.X",
            "deep.py": "X = OWNER",
        },
        {
            "rewards.py": "import kit.one\nf = lambda: kit.one.X",
            "kit/one.py": "from kit.two import X",
            "kit/two.py": "X = OWNER",
        },
        {"rewards.py": "from kit import f", "kit/__init__.py": "from .one import f", "kit/one.py": "f = lambda: OWNER"},
    ],
    ids=["plain", "inside a function", "through a neighbour", "a folder", "a package"],
)
def test_two_projects_each_get_their_own_neighbours(tmp_path, files):
    first, second = (project(tmp_path / name, files) for name in "ab")
    assert (second(), first()) == ("b", "a")


def test_a_neighbour_is_the_module_that_the_users_script_imports(tmp_path):
    function = project(tmp_path, {"rewards.py": "from helpers import f", "helpers.py": "def f(): pass"})
    assert importlib.import_module("helpers").f is function is pickle.loads(pickle.dumps(function))


def test_a_neighbour_does_not_hide_a_library(tmp_path):
    files = {"json.py": "", "xxhash.py": "", "alignrl/notes.txt": ""}
    function = project(
        tmp_path, files | {"rewards.py": "import alignrl, json, xxhash\nf = lambda: [alignrl, json, xxhash]"}
    )
    assert function() == [sys.modules[name] for name in ("alignrl", "json", "xxhash")]
