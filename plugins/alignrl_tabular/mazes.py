"""A maze drawn as text, as an MDP."""

import textwrap
from collections import deque
from collections.abc import Iterable, Iterator, Set
from typing import Literal

from alignrl import UserError
from alignrl_tabular.grids import MOVES, Cell
from alignrl_tabular.mdp import MDP, Grid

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
    lines = _lines(text)
    floor = _read(lines)
    starts, exits = ([cell for cell in floor if floor[cell] == letter] for letter in "SG")
    distance = _distances(exits, floor.keys())
    for row, column in set(starts) - distance.keys():
        raise UserError(f"No path leads from the maze's S in line {row + 1}, column {column + 1} to a G.")
    state = {cell: number for number, cell in enumerate(sorted(distance))}

    def reward(cell: Cell, reached: Cell) -> float:
        before, after, leaves = 1 / (1 + distance[cell]), 1 / (1 + distance[reached]), not distance[reached]
        shaped = {"none": 0.0, "potential": gamma * after * (not leaves) - before, "bonus": after}
        return step_reward + exit_reward * leaves + shaped[shaping]

    outcomes = []
    for cell in (cell for cell in state if distance[cell]):
        for direction, aim in enumerate(_neighbours(cell)):
            reached = aim if aim in state else cell
            for action in range(len(MOVES)):
                chance = slip / len(MOVES) + (1 - slip) * (action == direction)
                outcomes.append((state[cell], action, chance, state[reached], reward(cell, reached), False))
    rows = [[state.get((row, column)) for column in range(max(map(len, lines)))] for row in range(len(lines))]
    return MDP.from_outcomes(
        outcomes,
        states=len(state),
        gamma=gamma,
        start=[(floor[cell] == "S") / len(starts) for cell in state],
        grid=Grid(rows, list(MOVES), {state[cell]: floor[cell] for cell in starts + exits}),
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


def _read(lines: list[str]) -> dict[Cell, str]:
    cells = {(row, column): letter for row, line in enumerate(lines) for column, letter in enumerate(line)}
    for (row, column), letter in cells.items():
        if letter not in "#. SG":
            raise UserError(f"The maze has {letter!r} in line {row + 1}, column {column + 1}. Use # . S G or a space.")
    for letter, meaning in {"S": "a start", "G": "an exit"}.items():
        if letter not in cells.values():
            raise UserError(f"The maze needs {meaning}, marked {letter}.")
    return {cell: letter for cell, letter in cells.items() if letter != "#"}


def _neighbours(cell: Cell) -> Iterator[Cell]:
    return ((cell[0] + down, cell[1] + right) for down, right in MOVES.values())


def _distances(sources: Iterable[Cell], floor: Set[Cell]) -> dict[Cell, int]:
    """Steps to the nearest source, for each cell that can reach one."""
    distance = dict.fromkeys(sources, 0)
    queue = deque(distance)
    while queue:
        cell = queue.popleft()
        for neighbour in _neighbours(cell):
            if neighbour in floor and neighbour not in distance:
                distance[neighbour] = distance[cell] + 1
                queue.append(neighbour)
    return distance
