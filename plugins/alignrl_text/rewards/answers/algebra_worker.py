"""Run as a script: reads a line of `[right, given, seconds]`, and prints whether math-verify finds the two equal."""

import faulthandler
import json
import logging
import os
import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

_USUAL = LatexExtractionConfig()
# Units are already gone, and the library would take the m of 2m for one.
LATEX = replace(_USUAL, normalization_config=replace(_USUAL.normalization_config, units=False))


def read(expression: str) -> Any:
    # With any other mode, a fraction inside an expression that cannot be read would count as the whole.
    return parse(f"\\boxed{{{expression}}}", [LATEX], extraction_mode="first_match", parsing_timeout=None)


def equal(right: str, given: str) -> bool:
    # At the library's six places, all tiny numbers would be equal.
    places = max([6, *map(len, re.findall(r"\.(\d{1,12})", f"{right} {given}"))])
    return bool(verify(read(right), read(given), float_rounding=places, timeout_seconds=None))


def serve() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    equal("x + 1", "1 + x")  # the parser's first use is slow, and must not count against an answer
    print("ready", flush=True)
    with Path(os.devnull).open("w") as nowhere:
        for line in sys.stdin:
            right, given, seconds = json.loads(line)
            # This watchdog needs neither a signal nor the interpreter's lock.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            result = equal(right, given)
            faulthandler.cancel_dump_traceback_later()
            print(result, flush=True)


if __name__ == "__main__":
    serve()
