"""Keeping the keys and passwords in a config out of files and off the screen."""

import re
from typing import Any

SECRET = "<secret>"
"""What is written and shown in a secret's place."""
MIN_HIDDEN_LENGTH = 6
"""A shorter secret would be found in text that has nothing to do with it."""

_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|pwd|secret|credential|authorization|auth|cookie)s?$|^token$"
    r"|(^|_)(api|access|auth|bearer|hf|hub|license|private|refresh|secret|session|subscription)_?(key|token)s?$"
)
# Most such names, like `eos_token` and `observation_key`, hold none. A long word with a digit in it is one.
_DOUBTFUL_NAME, _RANDOM_WORD = re.compile(r"(^|_)(key|token)$"), re.compile(r"(?=.*\d)[\w+/=.:-]{12,}")
_SECRET_IN_TEXT = re.compile(
    r"\w://[^/\s:@]*:([^/\s@]+)@"  # a password in a URL
    r"|[?&][\w-]*(?:key|token|secret|password|sig|signature)=([^&\s]+)"
    r"|\b(?:password|api_?key)\s*=\s*[\"']?([^\s;\"']+)"
    r"|^Bearer (\S+)$|^((?:sk-|hf_)[A-Za-z0-9][\w-]{19,})$"
)
_known: set[str] = set()


def _secret_in(name: str, value: Any) -> str | None:
    if isinstance(value, bool) or not isinstance(value, str | int) or value in ("", "none", SECRET):
        return None
    name, text = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower(), str(value)
    if _SECRET_NAME.search(name) or (_DOUBTFUL_NAME.search(name) and _RANDOM_WORD.fullmatch(text)):
        return text
    found = _SECRET_IN_TEXT.search(text)
    return found[found.lastindex or 0] if found else None


def redacted(value: Any, name: str = "") -> Any:
    """An option's value without its secrets. They are remembered, so that `hide_secrets` finds them in any text."""
    if isinstance(value, dict):
        return {key: redacted(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item, name) for item in value]
    if (secret := _secret_in(name, value)) is None:
        return value
    if len(secret) >= MIN_HIDDEN_LENGTH:
        _known.add(secret)
    return SECRET


def hide_secrets(text: str) -> str:
    """Other people's errors often quote their arguments."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, SECRET)
    return text
