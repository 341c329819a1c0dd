"""A completion as the sequences on which a causal model is scored."""

from array import array
from collections.abc import Sequence

from alignrl_text.chat import Renderer, Reply
from alignrl_text.data import Row
from alignrl_text.supervised.examples import Piece, Side


class ReplyEncoder:
    """Every assistant's turn in a completion is trained, up to and with the token that ends it."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer, self.plain = renderer, Renderer(renderer.template, chat=False)

    def encode(self, rows: Sequence[Row], part: str) -> list[Side]:
        return [_merged(replies) for replies in self.renderer.replies(rows, part)]

    def prompt_tokens(self, row: Row) -> int:
        return len(self.renderer.encode([row])[0] if row["prompt"] else self.plain.encode([{"prompt": ""}])[0])

    def cut(self, row: Row, part: str, limit: int) -> Side:
        """A cut completion has no end token, so the model does not learn to stop in mid-sentence."""
        side = []
        for piece in self.encode([row], part)[0]:
            if (room := limit - len(piece.prompt)) > 0:
                untrained = tuple((start, min(stop, room)) for start, stop in piece.untrained if start < room)
                side.append(Piece(piece.prompt, piece.completion[:room], untrained))
        return side


def _merged(replies: list[Reply]) -> Side:
    """Join a reply to the one before if its prompt begins with all of that one, so that both take one pass."""
    side: Side = []
    for prompt, ids in replies:
        last = side[-1] if side else None
        if last is None or prompt[: len(last)] != [*last.prompt, *last.completion]:
            side.append(Piece(array("i", prompt), array("i", ids)))
            continue
        between = prompt[len(last.prompt) :]
        untrained = (*last.untrained, (len(last.completion), len(between)))
        side[-1] = Piece(last.prompt, array("i", [*between, *ids]), untrained)
    return side
