"""What a run's components call their metrics. The core knows only those that every run can have."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from alignrl.config.raw import by_index
from alignrl.config.registry import Registry

COMMON_HEADLINE = ("reward", "kl", "length", "loss")
COMMON_LABELS = {
    "win_rate": "a tie counts as half",
    "kl": "nats from the starting policy",
    "diversity": "share of word pairs that are distinct",
}


@dataclass(frozen=True)
class Vocabulary:
    """The `headline_metrics` and `metric_labels` of some components. A subclass adds to those of its bases."""

    headline: tuple[str, ...] = COMMON_HEADLINE
    labels: Mapping[str, str] = field(default_factory=lambda: COMMON_LABELS)
    declared: tuple[str, ...] = ()
    """The headlines that the components name themselves."""

    @classmethod
    def of(cls, components: Iterable[Any]) -> Vocabulary:
        """From components, or from their classes."""
        classes = [component if isinstance(component, type) else type(component) for component in components]
        bases = [base for found in classes for base in reversed(found.__mro__)]
        headline = [name for base in bases for name in getattr(base, "headline_metrics", ())]
        labels = {name: label for base in bases for name, label in getattr(base, "metric_labels", {}).items()}
        return cls(tuple(dict.fromkeys([*COMMON_HEADLINE, *headline])), COMMON_LABELS | labels, tuple(headline))

    def label(self, name: str) -> str:
        return self.labels.get(name, "")

    def in_order(self, names: Iterable[str]) -> list[str]:
        """The reward, the components' headlines, the labelled metrics, and then the rest as they came."""
        own = [name for name in self.headline if name not in COMMON_HEADLINE]
        leading = ["reward", "win_rate", *own, *self.declared, *COMMON_HEADLINE, *self.labels]

        def place(name: str) -> int:
            stem = name.partition("/")[0]
            return leading.index(stem) if stem in leading else len(leading)

        return sorted(names, key=place)


def stored_classes(tables: Mapping[str, Any], registry: Registry) -> list[type]:
    """The classes that a run's `config.toml` names. One that is not installed is left out."""
    named = {(kind, table.get("name")) for kind in registry.kinds for table in by_index(tables.get(kind, [])).values()}
    return [entry.item for kind in registry.kinds for entry in registry.entries(kind) if (kind, entry.name) in named]
