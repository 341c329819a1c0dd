"""How the user's code starts its own workers, in a process that is ours."""

import multiprocessing
import sys


def fork_by_default() -> None:
    """A fork server's workers cannot import the user's file, and die of the Ctrl-C that asks the run to save."""
    if sys.platform == "linux":
        # Not `set_start_method`, since the user's own call of it would then fail.
        multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]
