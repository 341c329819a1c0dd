"""The order in which an option that the user left unset gets its value."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from alignrl.config.raw import RawConfig, normalise
from alignrl.config.registry import Registry
from alignrl.interfaces.component import Component

USER, RECIPE, SAVED_RUN, DEFAULT = "user", "recipe", "saved run", "default"
"""The sources of a value, besides a component such as `task text`."""

Sourced = dict[str, tuple[Any, str]]
"""By option: its value, and the value's source."""


class Rank(IntEnum):
    """Whose defaults win. The user and the recipe are above all of these, and the field's own default is below."""

    TASK = 1
    CHOSEN_PART = 2
    ALGORITHM = 3
    NAMED_PART = 4


@dataclass(frozen=True)
class Layer:
    """The defaults of one component."""

    rank: Rank
    source: str
    tables: RawConfig

    @classmethod
    def of(cls, component: Component, rank: Rank, chosen: Mapping[str, Component], registry: Registry) -> Layer:
        tables = normalise(component.defaults(chosen), registry)
        if not component.standalone:
            own = tables.get(component.kind, {})
            tables[component.kind] = own | dict(_redefined_fields(component, own, chosen))
        return cls(rank, f"{component.kind} {component.name}", tables)


def _redefined_fields(
    component: Component, declared: RawConfig, chosen: Mapping[str, Component]
) -> Iterator[tuple[str, Any]]:
    """The fields to which a subclass gave a new default. These count among its `defaults`."""
    classes = type(component).__mro__
    for name, field in type(component).model_fields.items():
        subclass, *bases = [cls for cls in classes if name in inspect.get_annotations(cls)]
        if not bases or field.is_required():
            continue
        if name in declared:
            # `defaults` wins, unless it only repeats what the named component that the subclass extends would say.
            above = classes[classes.index(subclass) + 1 :]
            parent = next((cls for cls in above if issubclass(cls, Component) and "name" in vars(cls)), None)
            inherited = parent.defaults(component, chosen).get(component.kind) if parent else None
            if not isinstance(inherited, Mapping) or name not in inherited or inherited[name] != declared[name]:
                continue
        yield name, field.get_default(call_default_factory=True)


class Defaults:
    """The layers of the components that have been asked so far."""

    def __init__(self) -> None:
        self.layers: dict[str, Layer] = {}

    def _rising(self) -> list[Layer]:
        """Within one rank, the component that was asked later wins."""
        return sorted(self.layers.values(), key=lambda layer: layer.rank)

    def top_level(self) -> Sourced:
        """The winning value of each setting, and the winning table of each kind."""
        return {key: (value, layer.source) for layer in self._rising() for key, value in layer.tables.items()}

    def name(self, kind: str) -> Sourced:
        """The winning `name` for a kind's table, if there is one."""
        names = [(table["name"], source) for table, source in self._tables(kind) if "name" in table]
        return {"name": names[-1]} if names else {}

    def options(self, cls: type[Component]) -> Sourced:
        """The winning options for a class.

        A table is meant for the component that it names, or else for the one that the defaults choose. It also holds
        for that component's subclasses, and for no other: an option of the same name may mean something else there.
        """
        usual, _ = self.name(cls.kind).get("name", (cls, DEFAULT))
        own_source, lineage = (
            f"{cls.kind} {cls.name}",
            [*cls.__mro__, *(vars(base).get("name") for base in cls.__mro__)],
        )
        return {
            option: (value, source)
            for table, source in self._tables(cls.kind)
            if table.get("name", cls if source == own_source else usual) in lineage
            for option, value in table.items()
            if option in cls.model_fields
        }

    def _tables(self, kind: str) -> list[tuple[RawConfig, str]]:
        return [(layer.tables[kind], layer.source) for layer in self._rising() if kind in layer.tables]
