"""A trained text policy, ready to use."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from alignrl import UserError
from alignrl_text.chat import ChatTemplate, Renderer
from alignrl_text.data import Prompt
from alignrl_text.model.language_model import LanguageModel
from alignrl_text.model.loading import context_length, load_model, load_tokenizer
from alignrl_text.model.policy import stop_ids, vocabulary_size
from alignrl_text.model.shortcuts import find_shortcuts
from alignrl_text.sampling.sampler import sample

CACHE_TOKENS = 16384
PROBE_TOKENS = 8
GREEDY_TEMPERATURE = 1e-6


class TextPolicy:
    """`model` and `tokenizer` are the plain transformers objects, on the CPU until you move the model."""

    def __init__(
        self,
        folder: Path,
        *,
        chat: str | bool = "auto",
        chat_template_kwargs: Mapping[str, Any] = {},
        keep_markers: bool = True,
        trust_remote_code: bool = False,
    ) -> None:
        self.model = load_model(str(folder), AutoModelForCausalLM, "task.model", trust_remote_code=trust_remote_code)
        self.tokenizer = load_tokenizer(str(folder), "task.model", trust_remote_code=trust_remote_code)
        template = ChatTemplate(self.tokenizer, chat_template_kwargs)
        self._renderer = Renderer(template, chat=chat is not False and template.exists)
        self._keep_markers = keep_markers
        self._sampler = LanguageModel(
            self.model, self.model.device, torch.float32, vocabulary_size(self.tokenizer), 1.0
        )
        tokens = min(PROBE_TOKENS, context_length(self.model.config) // 2)
        find_shortcuts(self._sampler, tokens, tokens, packing=False)

    def generate(self, prompts: Sequence[Prompt], max_new_tokens: int = 64, temperature: float = 1.0) -> list[str]:
        """A completion for each prompt, from the plain softmax. At temperature 0 each token is the likeliest."""
        if isinstance(prompts, str):
            raise TypeError("generate takes a list of prompts; for one prompt, use act")
        self._sampler.device, self._sampler.temperature = self.model.device, max(temperature, GREEDY_TEMPERATURE)
        renderer, rows = self._renderer, [{"prompt": prompt} for prompt in prompts]
        stops, encoded = stop_ids(self.model, self.tokenizer) | renderer.stop_ids(rows), renderer.encode(rows)
        longest, context = max(map(len, encoded), default=0), context_length(self.model.config)
        if longest >= context:
            raise UserError(f"A prompt has {longest} tokens, and the model reads {context}.")
        uniforms = torch.rand(len(prompts), min(max_new_tokens, context - longest))
        sampled = sample(self._sampler, encoded, uniforms, stops, CACHE_TOKENS)
        return [
            renderer.decode(prompt, prompt_ids, ids[:-1] if ids[-1] in stops else ids, keep_markers=self._keep_markers)
            for prompt, prompt_ids, ids in zip(prompts, encoded, sampled, strict=True)
        ]

    def act(self, prompt: Prompt, max_new_tokens: int = 64, temperature: float = 1.0) -> str:
        if not isinstance(prompt, str) and any(isinstance(turn, str | list) for turn in prompt):
            raise TypeError("act takes one prompt; for a list of prompts, use generate")
        return self.generate([prompt], max_new_tokens, temperature)[0]
