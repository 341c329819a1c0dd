"""Finding which shortcuts are right for a model, by comparing each with the model's own forward pass."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from alignrl_text import attention
from alignrl_text.decoders import decoding
from alignrl_text.language_model import LanguageModel
from alignrl_text.network import Network, replaced_forward
from alignrl_text.sequences import Sequences

TOLERANCE = 1e-4
"""The largest relative error of a token's state. Rounding in fp32 gives about 1e-6."""


def agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all())


def use_kernels(model: Any) -> Callable[[], None]:
    """Switch to our attention function and to fused activations. Returns a function that switches back."""
    original = model.config._attn_implementation
    slow = [layer for layer in model.modules() if type(layer) in (NewGELUActivation, FastGELUActivation)]
    for layer in slow:
        layer.forward = nn.GELU("tanh").forward
    # Other models choose their attention code by this name, and would not know ours.
    swaps = original == "sdpa" and model.is_backend_compatible()
    if swaps:
        model.set_attn_implementation(attention.NAME)

    def undo() -> None:
        for layer in slow:
            del layer.forward
        if swaps:
            model.set_attn_implementation(original)

    return undo


def _passes(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception:  # a model that cannot take a shortcut may raise anything
        return False


@torch.no_grad()
def try_kernels(model: Any, compute: Callable[[], Tensor]) -> bool:
    """Keep `use_kernels` if it leaves what `compute` returns as it was."""
    expected, undo = compute(), use_kernels(model)
    if not (passed := _passes(lambda: agree(compute(), expected))):
        undo()
    return passed


class _Probe:
    """Random text as long as the run's longest, since a sliding window shows only in text that outgrows it."""

    def __init__(self, network: Network, prompt_tokens: int, new_tokens: int) -> None:
        self.network = network
        generator = torch.Generator().manual_seed(0)
        ids = getattr(network, "vocabulary", len(network.model.get_input_embeddings().weight))

        def tokens(count: int) -> list[int]:
            return torch.randint(ids, (max(count, 1),), generator=generator).tolist()

        long, short, steps = tokens(prompt_tokens), tokens(min(prompt_tokens - 1, 3)), min(new_tokens, 3)
        self.longest = Sequences([short, long, long], [tokens(steps), tokens(steps), tokens(new_tokens)])
        self.brief = Sequences([long[:6], short, long[:6]], [tokens(steps) for _ in range(3)])

    def alone(self, sequences: Sequences) -> Tensor:
        """`[N, T, width]` states from a pass over each sequence by itself, with nothing but its ids."""
        states = []
        for prompt, completion in zip(sequences.prompts, sequences.completions, strict=True):
            ids = torch.tensor([[*prompt, *completion[:-1]]], device=self.network.device)
            positions = torch.arange(len(prompt) - 1, ids.shape[1], device=ids.device)
            states.append(self.network.run({"input_ids": ids, "use_cache": False}, positions, logits=False)[0])
        return sequences.spread(torch.cat(states))

    def attempt(self, name: str, check: Callable[[], bool]) -> bool:
        """Switch a shortcut on if the check passes with it."""
        before = self.network.shortcuts
        self.network.shortcuts = replace(before, **{name: True})
        if not (passed := _passes(check)):
            self.network.shortcuts = before
        return passed


def is_causal(network: Network) -> bool:
    """Whether changing a token leaves the states before it alone."""
    ids = torch.tensor([[1, 2, 3], [1, 2, 0]], device=network.device) % len(network.model.get_input_embeddings().weight)
    with torch.no_grad():
        first, second = network.run({"input_ids": ids}, torch.tensor([1, 4], device=ids.device), logits=False)[0]
    return agree(first, second)


@torch.no_grad()
def find_shortcuts(network: Network, prompt_tokens: int, new_tokens: int, *, packing: bool = True) -> None:
    """Switch on every shortcut that is right for text up to these lengths. The network must still be in fp32.

    Without `packing`, those that are left hold at any length.
    """
    probe = _Probe(network, prompt_tokens, new_tokens)
    expected = probe.alone(probe.longest) if packing else None
    network.shortcuts.kernels = try_kernels(network.model, lambda: network.hidden_states(probe.brief))
    if expected is not None and network.model.config._attn_implementation == attention.NAME:
        probe.attempt("packing", lambda: agree(network.hidden_states(probe.longest), expected))
    if isinstance(network, LanguageModel):
        probe.attempt("linear_head", lambda: _head_is_linear(network))
        _find_sampling_shortcuts(network, probe)


def _head_is_linear(model: LanguageModel) -> bool:
    """Whether the model passes its output layer's result on untouched, even when that is huge, as a cap would not."""
    logits = torch.linspace(-1e4, 1e4, len(model.head.weight), device=model.device).view(1, 1, -1)
    with replaced_forward(model.head, lambda _: logits.clone()):
        output = model.model(input_ids=torch.ones(1, 1, dtype=torch.long, device=model.device), use_cache=False)
    return type(model.head) is nn.Linear and torch.equal(output.logits, logits)


def _find_sampling_shortcuts(model: LanguageModel, probe: _Probe) -> None:
    expected = probe.brief.spread(model.distributions(probe.brief))

    def decodes(rows: list[int]) -> bool:
        """Feed the completions through a decoder, dropping a row on the way as a finished one would be."""
        with decoding(model, len(rows)) as start:
            decoder = start([probe.brief.prompts[row] for row in rows])
            for step in range(expected.shape[1]):
                if step == 1:
                    decoder.keep(torch.arange(1, len(rows), device=model.device))
                    rows = rows[1:]
                if step:
                    tokens = [probe.brief.completions[row][step - 1] for row in rows]
                    decoder.advance(torch.tensor(tokens, device=model.device))
                found, wanted = decoder.logits.log_softmax(-1), expected[rows, step]
                # Against the log-probs' spread: a fresh model's all lie near -log(vocabulary).
                if not agree(found - wanted.mean(-1, keepdim=True), wanted - wanted.mean(-1, keepdim=True)):
                    return False
        return True

    alike, uneven = [0, 2], [0, 1, 2]
    shared = model.shortcuts.packing and probe.attempt("shared_cache", lambda: decodes(uneven))
    if not shared and probe.attempt("cache", lambda: decodes(alike)):
        probe.attempt("left_padding", lambda: decodes(uneven))
    probe.attempt("fixed_weights", lambda: decodes(uneven if shared or model.shortcuts.left_padding else alike))
