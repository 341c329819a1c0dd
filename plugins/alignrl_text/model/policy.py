"""The networks of a text run: the policy, its frozen start, and any other trunk that reads the same tokens."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from alignrl import Need, Setup, UserError, digest
from alignrl_text.model.budget import default_token_budget
from alignrl_text.model.fast.linear import narrow_frozen_weights, use_fast_matmuls
from alignrl_text.model.language_model import LanguageModel
from alignrl_text.model.loading import context_length, load_config, load_model, load_tokenizer, name_of, save_model
from alignrl_text.model.lora import add_lora, exportable, recompute_blocks, unlearned_tokens, unwrapped, without_lora
from alignrl_text.model.network import Network
from alignrl_text.model.options import ModelOptions
from alignrl_text.model.precision import exact_matmuls
from alignrl_text.model.sequences import Ids, Sequences
from alignrl_text.model.sharding import evened, shard
from alignrl_text.model.shortcuts import find_shortcuts, is_causal, use_kernels
from alignrl_text.model.starting_model import StartingModel


def vocabulary_size(tokenizer: Any) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1


def stop_ids(model: Any, tokenizer: Any) -> set[int]:
    """Every id that the tokenizer or the generation config calls the end; if the latter has none, the model's."""
    sources = (tokenizer, getattr(model, "generation_config", None), model.config.get_text_config())
    found = [getattr(source, "eos_token_id", None) for source in sources]
    found = found if found[1] is None else found[:2]  # a config's id may be only its class's default
    return {token for ids in found if ids is not None for token in ([ids] if isinstance(ids, int) else ids)}


def check_trainable(model: nn.Module) -> None:
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError(
            "Every weight of task.model is frozen, so there is nothing to train. Load a PeftModel with "
            "is_trainable=True, or set task.lora for a new adapter, or task.keep_frozen=false to train all the weights."
        )


class Models:
    """Loads the policy for prompts and completions of up to these many tokens. `taught` is text that it must learn."""

    def __init__(
        self,
        options: ModelOptions,
        run: Setup,
        tokenizer: Any,
        prompt_tokens: int,
        new_tokens: int,
        taught: Iterable[Ids] = (),
    ) -> None:
        self.options, self.run, self.tokenizer = options, run, tokenizer
        self.lengths = (prompt_tokens, new_tokens)
        # A line search and second derivatives would drown in bf16's rounding.
        self.dtype = torch.float32 if Need.TRUST_REGION in run.needs else run.dtype
        self.shortcuts_off: dict[str, str] = {}
        """Why each shortcut that is off is so."""
        model = self._load(options.model)
        check_trainable(model)
        self.start = StartingModel(model, options.model, partial(self._load, options.model))
        self.start_digest = self.start.digest
        self._base_weights = [] if run.sharded else list(model.parameters())  # for `unrounded`; shards stay in fp32
        self.policy = self._language_model(model)
        self._embedding_rows = len(model.get_input_embeddings().weight)
        self.unlearned = self._find_unlearned(taught)
        self._prepare_for_training(self.policy, options.model, "task.model", self.unlearned)
        self.stop_ids = stop_ids(self.policy.model, tokenizer)
        self.budget = options.micro_batch_tokens or default_token_budget(self.policy.model.config, options, run.device)
        if Need.REFERENCE in run.needs and not options.lora:
            _ = self.reference  # now, before the passes break the heap up

    def check_tokens(self, texts: Iterable[Ids]) -> None:
        """Refuse a token that the model has no embedding for. The texts are read only if the tokenizer has some."""
        rows = self._embedding_rows
        for ids in texts if vocabulary_size(self.tokenizer) > rows else ():
            if (token := max(ids)) >= rows:
                text, word = self.tokenizer.decode(list(ids)), self.tokenizer.decode([token])
                raise UserError(
                    f"The text {text!r:.80} has the token {word!r}, whose id is {token}, and task.model has only "
                    f"{rows} embeddings. Is the tokenizer its own?"
                )

    def _load(self, source: Any, auto_class: Any = AutoModelForCausalLM, key: str = "task.model", **more: Any) -> Any:
        return load_model(source, auto_class, key, **self.options.loading, **more)

    def _find_unlearned(self, taught: Iterable[Ids]) -> list[int]:
        """The tokens that LoRA alone could not learn to write."""
        if not (self.options.lora and self.options.lora_new_tokens):
            return []
        if tokens := unlearned_tokens(self.policy.model, self.tokenizer, taught):
            words = ", ".join(map(repr, self.tokenizer.convert_ids_to_tokens(tokens)))
            self.run.say(f"The model never learned {words:.200}, so LoRA trains the embeddings of these tokens too.")
        return tokens

    def _language_model(self, model: Any) -> LanguageModel:
        if model.get_output_embeddings() is None:
            name = name_of(self.options.model)
            raise UserError(f"task.model '{name}' is not a causal language model: it has no output layer.")
        vocabulary = vocabulary_size(self.tokenizer)
        return LanguageModel(unwrapped(model), self.run.device, torch.float32, vocabulary, self.options.temperature)

    def _prepare_for_training(self, network: Network, source: Any, key: str, tokens: Sequence[int] = ()) -> None:
        if not is_causal(network):
            raise UserError(f"{key} '{name_of(source)}' is not a causal language model: its tokens see later ones.")
        off = find_shortcuts(network, *self.lengths, dtype=self.dtype)
        if self.options.lora:
            add_lora(network.model, self.options, tokens)
            if network.shortcuts.linear_head and type(network.head) is not nn.Linear:
                network.shortcuts.linear_head, off["linear_head"] = False, "the adapter covers the output layer"
        for name, reason in off.items():
            self.run.say(f"The shortcut {name} is off for {key}: {reason}.")
            self.shortcuts_off[name if key == "task.model" else f"{name} of {key}"] = reason
        if self.options.gradient_checkpointing:
            recompute_blocks(network.model)
        self._place(network)

    def _place(self, network: Network, *, narrow: bool = True) -> None:
        network.dtype = self.dtype
        use_fast_matmuls(network.model, network.device)
        if self.run.sharded:
            shard(network, self.run.processes.count)
        elif narrow:
            narrow_frozen_weights(network.model, self.dtype, but=network.head)

    def _frozen(self, model: Any, *, narrow: bool) -> LanguageModel:
        """A model of the policy's architecture that computes exactly as the policy does."""
        frozen = self._language_model(model).requires_grad_(False)
        frozen.shortcuts = self.policy.shortcuts
        if frozen.shortcuts.kernels:
            use_kernels(frozen.model)
        self._place(frozen, narrow=narrow)
        return frozen

    @cached_property
    def reference(self) -> LanguageModel:
        """The starting policy, loaded when first asked for. With LoRA, use `reference_logprobs`."""
        return self._frozen(self.start.copy(), narrow=True)

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        """Score as plain torch would score the export. In bf16, small steps are lost in the rounding of the weights."""
        needs_reference = Need.REFERENCE in self.run.needs and not self.options.lora
        references = [self.reference] if needs_reference else []
        copies = [self._base_weights, *(list(reference.parameters()) for reference in references)]
        with ExitStack() as stack:
            stack.enter_context(exact_matmuls())
            stack.enter_context(self.start.unrounded(*copies))
            for network in (self.policy, *references):
                stack.enter_context(network.computing_in(torch.float32))
            yield

    @torch.no_grad()
    def reference_logprobs(self, sequences: Sequences) -> Tensor:
        shares_weights = bool(self.options.lora)
        with without_lora(self.policy) if shares_weights else nullcontext():
            return (self.policy if shares_weights else self.reference).score(sequences).logprobs

    @torch.no_grad()
    def kl_to_start(self, sequences: Sequences) -> list[float]:
        """log π/π_start of each completion. Every process must call this, even with no sequences."""
        kl = [0.0] * len(sequences)
        if self._is_at_start():
            return kl
        parts = self.policy.micro_batches(sequences, self.budget) if kl else []
        for rows in evened(parts, self.run):
            part = sequences.select(rows) if rows else Sequences([[0]], [[0]])
            sums = (self.policy.score(part).logprobs - self.reference_logprobs(part)).sum(1)
            for row, nats in zip(rows, sums.tolist(), strict=False):
                kl[row] = nats
        return kl

    def _is_at_start(self) -> bool:
        """Hashing the weights is far quicker than two passes, and spares loading the reference."""
        return not self.options.lora and digest(self.policy.parameters()) == self.start_digest

    def trunk(self, source: Any, key: str) -> tuple[Network, nn.Linear | None]:
        """A trainable causal model with no output layer, and its head if it is a reward model.

        Without a source, it is the starting policy's.
        """
        trust = self.options.trust_remote_code
        if source is None:
            model = self.start.copy()
        else:
            config = load_config(source, key, trust_remote_code=trust)
            context = context_length(config)
            if sum(self.lengths) > context:
                raise UserError(f"{key} reads {context} tokens, and this run needs {sum(self.lengths)}.")
            if isinstance(source, str):
                own = load_tokenizer(source, key, trust_remote_code=trust).get_vocab()
                if not self.tokenizer.get_vocab().items() <= own.items():
                    raise UserError(
                        f"{key} '{source}' has another tokenizer than task.model, whose tokens it must read."
                    )
            scores = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
            model = self._load(source, AutoModelForSequenceClassification if scores else AutoModel, key)
        model = unwrapped(model)
        network = Network(model.base_model, self.run.device, torch.float32)
        self._prepare_for_training(network, source, key)
        head = getattr(model, "score", None)
        return network, head if isinstance(head, nn.Linear) and head.out_features == 1 else None

    def export(self, folder: Path) -> None:
        """Write the policy as an ordinary Hugging Face folder, with any adapter merged in."""
        model, weights = exportable(self.policy.model, self.start.copy, self.options, self.run, self.unlearned)
        if self.run.processes.is_main:
            save_model(model, self.tokenizer, folder, weights)

    def adopt(self, folder: Path) -> None:
        """Make an exported model the policy, for evaluation."""
        self.options = self.options.model_copy(update={"lora": None})
        self.policy, self._base_weights = self._frozen(self._load(str(folder)), narrow=False), []
