"""Asking math-verify whether two expressions are equal.

It runs in a process of its own. Its own time limit is an alarm signal, which works only on the main thread of a
POSIX system, and nothing else can stop a calculation such as 9^(9^9).
"""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from alignrl import RunError
from alignrl_text.rewards.answers.notation import FUNCTIONS, plain_number

SECONDS = 5.0
"""An answer that takes longer to check is wrong."""
LONGEST_EXPRESSION = 1000
_SYMBOLS = str.maketrans(
    {"π": r"\pi ", "×": r"\times ", "·": r"\cdot ", "÷": "/", "±": r"\pm ", "∞": r"\infty ", "∪": r"\cup "}
    | {"≤": r"\le ", "≥": r"\ge ", "°": r"^\circ", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}"}
)
_POWERS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")


class Checker:
    """The worker is started when it is first needed, and again after it has run out of time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.worker: subprocess.Popen[str] | None = None
        atexit.register(self.stop)

    def ask(self, right: str, given: str) -> bool:
        with self.lock:
            reply = ""
            try:
                if self.worker is None or self.worker.poll() is not None:
                    self._start()
                reply = self._exchange(json.dumps([right, given, SECONDS]) + "\n")
            finally:
                if not reply:  # after an interruption, its next reply would be to this question
                    self.stop()
            return reply == "True"

    def _start(self) -> None:
        self.stop()
        command = [sys.executable, "-P", str(Path(__file__).with_name("algebra_worker.py"))]
        # In a session of its own, Ctrl-C does not reach it and turn a right answer into a wrong one.
        self.worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        if self._exchange("") != "ready":
            raise RunError("math-verify, which compares mathematical answers, did not start.")

    def _exchange(self, line: str) -> str:
        assert self.worker and self.worker.stdin and self.worker.stdout
        self.worker.stdin.write(line)
        self.worker.stdin.flush()
        return str(self.worker.stdout.readline()).strip()

    def stop(self) -> None:
        if worker := self.worker:
            self.worker = None
            worker.kill()
            with suppress(OSError):
                worker.communicate()


@cache
def _checker(process: int) -> Checker:
    """One for each process, since a forked one must not share its parent's pipes."""
    return Checker()


def _repeating(decimal: re.Match[str]) -> str:
    whole, fixed, repeated = decimal.groups()
    nines = "9" * len(repeated) + "0" * len(fixed)
    return rf"\frac{{{int(whole + fixed + repeated) - int('0' + whole + fixed)}}}{{{nines}}}"


def _latex(expression: str) -> str:
    """Keyboard and Unicode notation as LaTeX, which is what the library reads."""
    if not expression.endswith("%") and "/" not in expression and "\\" not in expression:
        value = plain_number(expression)
        if value is not None:
            return f"{value:f}" if value else "0"
    text = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", expression)
    text = re.sub(r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", _repeating, text)
    text = re.sub(r"[⁰¹²³⁴-⁹]+", lambda power: f"^{{{power[0].translate(_POWERS)}}}", text)
    text = re.sub(r"√(\d+|[a-z])", r"√(\1)", text).replace("√", "sqrt").replace("**", "^").translate(_SYMBOLS)
    return re.sub(rf"(?<![\\a-z])(?!sqrt\()({FUNCTIONS})(?![a-z])", r"\\\1", text)


@lru_cache(maxsize=4096)
def are_equivalent(right: str, given: str) -> bool:
    return len(given) <= LONGEST_EXPRESSION and _checker(os.getpid()).ask(_latex(right), _latex(given))
