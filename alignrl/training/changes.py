"""The options that a resume changes: refusing most, and recording those that steer learning."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from alignrl.config.raw import PYTHON_OBJECT, RawConfig, shown
from alignrl.config.resolve import Config
from alignrl.system.errors import UserError

CHANGEABLE_SETTINGS = (
    *("iterations", "device", "shard", "plugins", "eval_every", "patience"),
    *("checkpoint_every", "keep_checkpoints", "drop_checkpoints"),
)


class Change(NamedTuple):
    option: str
    old: Any
    new: Any


def check_changes(saved: RawConfig, config: Config) -> list[Change]:
    """Refuse what a resume cannot change. Returns the changes to how the policy learns, such as the learning rate."""
    adjustable = [f"{key}.{name}" for key, part in config.components().items() for name in sorted(part.adjustable)]
    if len(config.rewards) == 1:
        adjustable = [key.replace("reward.0.", "reward.") for key in adjustable]
    passive = [kind for kind, base in config.registry.kinds.items() if base.passive]
    changeable = [*CHANGEABLE_SETTINGS, *passive, *adjustable]
    changes = [*_differences(shown(saved), shown(config.tables()), changeable)]
    for option, old, new in changes:
        if option not in changeable:
            raise UserError(
                f"A resume cannot change {option} (from {old!r:.60} to {new!r:.60}). "
                f"It can change: {', '.join(changeable)}."
            )
    steering = [option for option in adjustable if not option.startswith(("task.", "reward."))]
    return [change for change in changes if change.option in steering]


def _differences(saved: Any, now: Any, whole: list[str], key: str = "") -> Iterator[Change]:
    """The options in `whole` are compared as one value, even if they hold a list or a table."""
    if saved == PYTHON_OBJECT:
        return
    if key not in whole and isinstance(saved, list) and isinstance(now, list | tuple) and len(saved) == len(now):
        saved, now = dict(enumerate(saved)), dict(enumerate(now))
    if key not in whole and isinstance(saved, dict) and isinstance(now, dict):
        for name, value in saved.items():
            yield from _differences(value, now.get(name), whole, f"{key}.{name}".lstrip("."))
    elif saved != now and repr(saved) != repr(now):  # NaN is unequal to itself
        yield Change(key, saved, now)


def described(line: dict[str, Any]) -> str:
    """A line of `changes.jsonl`, in words."""
    return f"After iteration {line['iteration']}, {line['option']} was changed from {line['old']} to {line['new']}."
