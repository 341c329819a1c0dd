"""Open Assistant's trees of messages, each as one conversation."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from alignrl_text.data.cells import folded, is_empty
from alignrl_text.data.conversations import is_message

NOTE = "each tree gives one conversation, which follows the best-ranked replies"


def is_tree(value: Any) -> bool:
    return type(value) is dict and "replies" in value and "role" in value


def best_thread(root: Mapping[str, Any]) -> list[dict[str, Any]]:
    def replies(node: Mapping[str, Any]) -> list[Any]:
        given = node["replies"] if isinstance(node.get("replies"), list) else []
        return [reply for reply in given if is_message(reply) and folded(reply.get("deleted")) != "true"]

    def order(node: Mapping[str, Any]) -> tuple[float, bool]:
        rank = str(node.get("rank")).removesuffix(".0")
        return float(rank) if rank.isdecimal() else math.inf, not replies(node)

    thread = [root]
    while choices := replies(thread[-1]):
        thread.append(min(choices, key=order))
    if len(thread) > 1 and len(thread) % 2:  # a last question that nobody answered
        thread.pop()
    return [{key: node[key] for key in ("role", "text", "content") if key in node} for node in thread]


def _is_node(record: Any) -> bool:
    return isinstance(record, dict) and {"message_id", "parent_id", "role", "text"} <= record.keys()


def with_trees_joined(items: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """A table with a row for each message as its trees, and any other numbered records as they are."""
    items = iter(items)
    first = list(islice(items, 1))
    if not first or not _is_node(first[0][1]):
        return chain(first, items)
    records = [*first, *items]
    nodes = {str(record["message_id"]): record | {"replies": []} for _, record in records if _is_node(record)}
    for node in nodes.values():
        if parent := nodes.get(str(node["parent_id"])):
            parent["replies"].append(node)
    return (
        (number, nodes[str(record["message_id"])] if _is_node(record) else record)
        for number, record in records
        if not _is_node(record) or is_empty(record["parent_id"])
    )
