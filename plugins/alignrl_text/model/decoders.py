"""Three ways to get next-token logits for growing texts, from the quickest to the one that any model can take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from alignrl_text.episode import Ids
from alignrl_text.model.fast.cache import SharedCache
from alignrl_text.model.fast.layout import one_row, packed_layout, padded_layout
from alignrl_text.model.fast.linear import fixed_weights
from alignrl_text.model.language_model import LanguageModel
from alignrl_text.model.sequences import Sequences, padded

Predictor = Callable[..., tuple[Tensor, Any]]


class PackedDecoder:
    """Through our own cache, with no padding outside attention. A start that prompts share runs once."""

    def __init__(self, model: LanguageModel, predict: Predictor, prompts: Sequence[Ids]) -> None:
        layout = packed_layout(Sequences(prompts, [[0]] * len(prompts)), model.device)
        self.predict, self.cache = predict, SharedCache(layout.inputs["alignrl_packing"].paths, model.device)
        self.starts = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
        self.logits, _ = predict(layout.inputs | {"alignrl_cache": self.cache}, layout.predicting)

    def keep(self, rows: Tensor) -> None:
        self.cache.keep(rows)
        self.starts = self.starts[rows]

    @torch.inference_mode()
    def advance(self, tokens: Tensor) -> None:
        inputs = one_row(tokens, self.starts + self.cache.length) | {"alignrl_cache": self.cache}
        self.cache.begin_step()
        self.logits, _ = self.predict(inputs, torch.arange(len(tokens), device=tokens.device))


class CachedDecoder:
    """Through the model's cache. Each distinct prompt runs once."""

    def __init__(self, model: LanguageModel, predict: Predictor, prompts: Sequence[Ids]) -> None:
        self.predict, self.pads, self.cache_name = predict, model.shortcuts.left_padding, model.cache_name
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        ids = padded(list(distinct), -1, left=True).to(model.device)
        self.mask = (ids >= 0).long()
        self.logits, self.cache = predict(self._inputs(ids.clamp(min=0)))
        if len(distinct) < len(prompts):
            rows = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=model.device)
            self.keep(rows)
            self.logits = self.logits[rows]

    def _inputs(self, ids: Tensor) -> dict[str, Any]:
        inputs = {"input_ids": ids, "attention_mask": self.mask, "use_cache": True}
        if self.pads:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return inputs

    def keep(self, rows: Tensor) -> None:
        if isinstance(self.cache, tuple | list):  # the older form: each layer's keys and values
            self.cache = tuple(tuple(states[rows] for states in layer) for layer in self.cache)
        else:
            self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def advance(self, tokens: Tensor) -> None:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        self.logits, self.cache = self.predict(self._inputs(tokens[:, None]) | {self.cache_name: self.cache})


class PlainDecoder:
    """From a pass over the whole text, for models whose cache cannot be used."""

    def __init__(self, model: LanguageModel, predict: Predictor, prompts: Sequence[Ids]) -> None:
        self.predict, self.device, self.texts = predict, model.device, [list(prompt) for prompt in prompts]
        self._predict()

    def _predict(self) -> None:
        layout = padded_layout(Sequences(self.texts, [[0]] * len(self.texts)), self.device)
        self.logits, _ = self.predict(layout.inputs, layout.predicting)

    def keep(self, rows: Tensor) -> None:
        self.texts = [self.texts[row] for row in rows.tolist()]

    def advance(self, tokens: Tensor) -> None:
        self.texts = [[*text, token] for text, token in zip(self.texts, tokens.tolist(), strict=True)]
        self._predict()


Decoder = PackedDecoder | CachedDecoder | PlainDecoder


@contextmanager
def decoding(model: LanguageModel, rows: int) -> Iterator[Callable[[Sequence[Ids]], Decoder]]:
    """Prepare the weights for about this many rows at a time, and yield a function from prompts to a decoder."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if model.shortcuts.fixed_weights:
            stack.enter_context(fixed_weights(model.model, model.dtype, rows, but=model.head))
        predict = model.next_token_logits(rows)
        kind = (
            PackedDecoder if model.shortcuts.shared_cache else CachedDecoder if model.shortcuts.cache else PlainDecoder
        )
        yield lambda prompts: kind(model, predict, prompts)
