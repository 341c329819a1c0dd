"""Installing a plugin into a folder of its own, so that the environment stays as it is."""

import os
import shutil
import subprocess
import sys


def with_path(*folders):
    """The environment, with these folders ahead of any that `PYTHONPATH` already has."""
    paths = filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def install(source, site):
    """Returns a function that runs `python -m ...` with the plugin installed."""
    copy = shutil.copytree(source, site.with_name("source"))  # building leaves files behind
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, copy], check=True)

    def run(*arguments):
        command = [sys.executable, "-m", *map(str, arguments)]
        result = subprocess.run(command, cwd=site.parent, env=with_path(site), capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
