"""A maze drawn as text, as an MDP."""

import re
import textwrap
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from alignrl import UserError
from alignrl_tabular.arrays import Flags, Floats
from alignrl_tabular.grids import MOVES
from alignrl_tabular.mdp import MDP, Grid, Outcomes

DEFAULT_MAP = """
    S..#....
    .#.#.##.
    .#...#..
    .###.#.#
    .....#.G
"""
Shaping = Literal["none", "potential", "bonus"]


def maze(
    text: str = DEFAULT_MAP,
    gamma: float = 0.95,
    shaping: Shaping = "none",
    exit_reward: float = 1.0,
    step_reward: float = 0.0,
    slip: float = 0.0,
) -> MDP:
    """`#` is a wall, `.` or an inner space is floor, episodes start at an `S` and end at a `G`. The edges are walls.

    With Φ = 1 / (1 + the steps to the nearest exit), the shaping `potential` adds γ Φ(s') - Φ(s), where Φ is 0 once
    the episode has ended. That leaves the best policy as it was. `bonus` adds Φ(s') outright, which pays for
    loitering beside the exit. With probability `slip`, a move goes in a random direction.
    """
    if shaping not in ("none", "potential", "bonus"):
        raise UserError(f"A maze's shaping is none, potential or bonus, not '{shaping}'.")
    if not 0 <= slip <= 1:
        raise UserError(f"A maze's slip is a probability, not {slip}.")
    letters = _letters(_lines(text))
    distance = _distances(letters)
    for row, column in np.argwhere((letters == "S") & np.isinf(distance))[:1]:
        raise UserError(f"No path leads from the maze's S in line {row + 1}, column {column + 1} to a G.")
    is_state = np.isfinite(distance)
    state, neighbours = _numbered(is_state)
    letters, potential = letters[is_state], 1 / (1 + distance[is_state])

    inside = np.flatnonzero(letters != "G").astype(np.int32)
    reached = neighbours[inside]
    before, after, leaves = potential[inside, None], potential[reached], (letters == "G")[reached]
    shaped = 0.0 if shaping == "none" else after if shaping == "bonus" else gamma * after * ~leaves - before
    reward = step_reward + exit_reward * leaves + shaped

    chances = slip / len(MOVES) + (1 - slip) * np.eye(len(MOVES))
    action, direction = np.array(np.nonzero(chances), np.int8)
    chance = chances[action, direction]
    columns = np.broadcast_arrays(inside[:, None], action, chance, reached[:, direction], reward[:, direction], False)
    marks = {int(number): mark for mark in "SG" for number in np.flatnonzero(letters == mark)}
    return MDP(
        Outcomes._make(column.ravel() for column in columns),
        len(letters),
        len(MOVES),
        gamma=gamma,
        start=(letters == "S") / np.sum(letters == "S"),
        grid=Grid(np.ma.masked_less(state, 0).tolist(), list(MOVES), marks),
    )


def _lines(text: str) -> list[str]:
    """The maze without the space around it. Editors add and trim spaces at a line's ends, so none may be a cell."""
    lines = textwrap.dedent("\n".join(text.splitlines())).strip("\n").splitlines()
    width = max((len(line.rstrip()) for line in lines), default=0)
    lines = [line[:width] for line in lines]
    for row, line in enumerate(lines):
        if not line or line != line.strip():
            raise UserError(
                f"Line {row + 1} of the maze is blank, or starts or ends with a space, which could be floor or wall. "
                "Write . or # there."
            )
    return lines


def _letters(lines: list[str]) -> NDArray[np.str_]:
    """`[rows, columns]`, with walls after the end of a short line."""
    for row, line in enumerate(lines):
        if wrong := re.search("[^#. SG]", line):
            place = f"line {row + 1}, column {wrong.start() + 1}"
            raise UserError(f"The maze has {wrong[0]!r} in {place}. Use # . S G or a space.")
    for letter, meaning in {"S": "a start", "G": "an exit"}.items():
        if not any(letter in line for line in lines):
            raise UserError(f"The maze needs {meaning}, marked {letter}.")
    width = max(map(len, lines))
    return np.array([list(line.ljust(width, "#")) for line in lines])


def _numbered(floor: Flags) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each cell's number, or -1 for a wall; and `[numbers, moves]`, the number that each move leads to."""
    rows, columns = np.nonzero(floor)
    own = np.arange(len(rows), dtype=np.int32)
    walled = np.full(np.add(floor.shape, 2), -1, np.int32)
    walled[rows + 1, columns + 1] = own
    aims = np.stack([walled[rows + 1 + down, columns + 1 + right] for down, right in MOVES.values()], 1)
    return walled[1:-1, 1:-1], np.where(aims < 0, own[:, None], aims)


def _distances(letters: NDArray[np.str_]) -> Floats:
    """Each cell's steps to the nearest exit. It is infinite for a wall, and for floor that is cut off."""
    from scipy import sparse
    from scipy.sparse.csgraph import dijkstra

    floor = letters != "#"
    number, neighbours = _numbered(floor)
    offsets = np.arange(0, neighbours.size + 1, len(MOVES), dtype=np.int32)
    graph: Any = sparse.csr_array((np.ones(neighbours.size), neighbours.ravel(), offsets), shape=(len(neighbours),) * 2)
    distance = np.full(letters.shape, np.inf)
    distance[floor] = dijkstra(graph, indices=number[letters == "G"], min_only=True)
    return distance
