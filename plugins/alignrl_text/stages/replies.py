"""A completion as the tokens that a causal model should write, after the very prompt that it will be given."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from alignrl import UserError
from alignrl_text.codec import Codec, apply_template, plain_text, tokenize
from alignrl_text.data import Prompt, as_messages
from alignrl_text.stages.examples import Piece, Side

PROBE = "PROBE"


class ReplyEncoder:
    """Every assistant's turn in a completion is trained, up to and with the token that ends it."""

    def __init__(self, codec: Codec) -> None:
        self.codec, self.tokenizer = codec, codec.tokenizer
        self.plain = Codec(self.tokenizer, chat=False)
        self.markers = {*self.tokenizer.all_special_ids, *self.tokenizer.get_added_vocab().values()}
        self.turn_ends: set[int] = set()
        """The tokens that the chat template was seen to end a reply with."""

    def encode(self, prompts: Sequence[Prompt], completions: Sequence[Prompt]) -> list[Side]:
        turns = [self._turns(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        before, replies, templated = zip(*(turn for side in turns for turn in side), strict=True)
        starts = tokenize(self.tokenizer, before)
        joined = tokenize(self.tokenizer, [start + reply for start, reply in zip(before, replies, strict=True)])
        pieces = map(self._piece, starts, joined, replies, templated)
        return [_merged([next(pieces) for _ in side]) for side in turns]

    def prompt_tokens(self, prompt: Prompt) -> int:
        return len((self.codec if prompt else self.plain).encode([prompt])[0])

    def cut(self, prompt: Prompt, completion: Prompt, limit: int) -> Side:
        """A cut completion has no end token, so the model does not learn to stop in mid-sentence."""
        side = []
        for piece in self.encode([prompt], [completion])[0]:
            if (room := limit - len(piece.prompt)) > 0:
                untrained = tuple((start, min(stop, room)) for start, stop in piece.untrained if start < room)
                side.append(Piece(piece.prompt, piece.completion[:room], untrained))
        return side

    def _turns(self, prompt: Prompt, completion: Prompt) -> list[tuple[str, str, bool]]:
        """For each reply: the text before it, its own text, and whether the chat template wrote them."""
        if isinstance(prompt, str) and isinstance(completion, str) and not (self.codec.chat and prompt):
            return [(prompt, completion, False)]
        added = as_messages(completion, "assistant")
        history = as_messages(prompt) if prompt or added[0]["role"] == "assistant" else []
        turns = []
        for turn in added:
            if turn["role"] == "assistant":
                before = self.codec.render(history)
                turns.append((before, self._reply(history, before, turn), True))
            history = [*history, turn]
        if not turns:
            raise UserError(f"The completion {plain_text(completion)!r:.80} has no assistant's turn to train on.")
        return turns

    def _reply(self, history: list[dict[str, Any]], before: str, turn: dict[str, Any]) -> str:
        if history[-1]["role"] != "assistant":
            whole = apply_template(self.tokenizer, [*history, turn])
            if whole.startswith(before):
                return whole[len(before) :].rstrip()
        # The reply continues a turn, or the template opens a new reply otherwise than it shows an old one.
        return f"{turn['content']}{self._ending}".rstrip()

    @cached_property
    def _ending(self) -> str:
        probe = [*as_messages("."), *as_messages(PROBE, "assistant")]
        return apply_template(self.tokenizer, probe).rpartition(PROBE)[2]

    def _piece(self, start: list[int], joined: list[int], reply: str, templated: bool) -> Piece:
        # A token that spans the boundary could never be written after this prompt.
        aligned = len(joined) > len(start) and joined[: len(start)] == start
        ids = joined[len(start) :] if aligned else tokenize(self.tokenizer, [reply])[0]
        end = self._template_end if templated else None
        if end is not None:
            self.turn_ends.add(end)
        # A template may end some replies, such as tool calls, with a marker of their own.
        if not (end is not None and self.markers.intersection(ids[-1:])) and ids[-1:] != [self._end_of_text]:
            ids.append(self._end_of_text)
        return Piece(array("i", self.codec.opened(start)), array("i", ids))

    @cached_property
    def _template_end(self) -> int | None:
        """The marker that the template ends a reply with, if it has one."""
        ids = tokenize(self.tokenizer, [self._ending.rstrip()])[0]
        return ids[-1] if ids and ids[-1] in self.markers else None

    @cached_property
    def _end_of_text(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise UserError("task.model has no end-of-text token. It must be a causal language model that can stop.")
        return int(self.tokenizer.eos_token_id)


def _merged(replies: list[Piece]) -> Side:
    """Join a reply to the one before if its prompt begins with all of that one, so that both take one pass."""
    side = replies[:1]
    for reply in replies[1:]:
        last = side[-1]
        if list(reply.prompt[: len(last)]) != [*last.prompt, *last.completion]:
            side.append(reply)
            continue
        between = reply.prompt[len(last.prompt) :]
        untrained = (*last.untrained, (len(last.completion), len(between)))
        side[-1] = Piece(last.prompt, array("i", [*between, *reply.completion]), untrained)
    return side
