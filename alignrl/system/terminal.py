"""Printing text that came from users and models."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from alignrl.system.redaction import hide_secrets

# Control codes and bidirectional overrides could redraw or reorder the screen; surrogates cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with anything that a terminal would obey spelled out, and without the config's secrets."""
    return _UNSAFE.sub(lambda match: ascii(match.group())[1:-1], hide_secrets(text))


def one_line(text: str) -> str:
    """`printable`, with its line breaks spelled out too."""
    return printable(text).replace("\n", "\\n")


class LastingStream:
    """Output that outlives its reader. The Ctrl-C that asks a run to save also ends a `tee` after it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._unless_reader_is_gone():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_reader_is_gone():
            self._stream.flush()

    @contextmanager
    def _unless_reader_is_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.EINVAL):  # the last is how Windows says it
                raise
            # Else what is left in the buffer fails again, at the latest when Python exits.
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def console(*, quiet: bool = False, stderr: bool = False) -> Console:
    """A console that reads no markup, and leaves line wrapping to the terminal."""
    stream = sys.stderr if stderr else sys.stdout
    file: Any = stream and LastingStream(stream)
    return Console(file=file, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
