"""`alignrl chat`: talking to a result. Torch loads only when the command runs."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import alignrl
from alignrl import UserError, printable

if TYPE_CHECKING:
    from alignrl_text.sampling.dialogue import Dialogue
    from alignrl_text.sampling.exported import TextPolicy

NEW_TOKENS = 256
"""For a model that has no run to say how long its replies are."""
RESET, QUIT = "/reset", "/quit"


def chat(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, a checkpoint or a model's folder.")],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt; else the run's.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="T", help="0 takes the likeliest token; else the run's.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most tokens in a reply; else the run's.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63, metavar="N", help="Repeat the same replies.")] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="A torch device; auto takes CUDA if it can.")] = "auto",
    plugin: Annotated[list[Path] | None, typer.Option(metavar="FILE.py", help="Load a plugin file.")] = None,
) -> None:
    """Talk to a trained model. Each line is a message; /reset forgets the conversation and /quit ends it."""
    import torch

    from alignrl_text.sampling.dialogue import Dialogue

    policy, task = _load(folder.expanduser().absolute(), plugin or [])
    policy.model.to(alignrl.pick_device(device))
    dialogue = Dialogue(
        policy,
        max_new_tokens or task.get("max_new_tokens", NEW_TOKENS),
        task.get("temperature", 1.0) if temperature is None else temperature,
        system,
    )
    with torch.random.fork_rng(devices=[]):
        if seed is None:
            torch.default_generator.seed()
        else:
            torch.default_generator.manual_seed(seed)
        _converse(dialogue, is_typed=sys.stdin.isatty())


def _load(folder: Path, plugins: list[Path]) -> tuple[TextPolicy, dict[str, Any]]:
    """The policy, and the task's options if the folder is a run's or lies in one."""
    from alignrl_text.sampling.exported import TextPolicy
    from alignrl_text.task import TextTask

    is_model = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    if is_model and not (folder.parent / "config.toml").is_file():
        return TextPolicy(folder), {}
    run = alignrl.Run(folder.parent if is_model else folder, plugins=plugins)
    # The run's own policy says whether its algorithm makes a model that writes.
    policy = TextTask.load_policy(folder) if is_model and folder.name != "model" else run.policy
    if not isinstance(policy, TextPolicy):
        raise UserError(f"The result in {run.path} does not write text, so there is nothing to talk to.")
    return policy, run.config["task"]


def _converse(dialogue: Dialogue, *, is_typed: bool) -> None:
    """Only the replies go to the standard output."""
    is_chat = dialogue.policy.renderer.chat
    if not is_chat:
        _note("This model has no chat template in use, so it continues your text.")
    if is_typed:
        _note(f"{RESET} forgets the conversation. {QUIT} or Ctrl-D ends it.")
    for message in _typed_lines() if is_typed else _piped_lines():
        if message.strip() == QUIT:
            return
        if message.strip() == RESET:
            dialogue.exchanges.clear()
        elif message.strip():
            try:
                answer = dialogue.answer(message)
            except UserError as error:
                if not is_typed:
                    raise
                _note(str(error))
                continue
            print(printable(answer.text), flush=True)
            if answer.forgotten:
                _note(f"The model's context is full, so it forgot the oldest {answer.forgotten} of the exchanges.")
            if not answer.finished and is_chat:
                _note("The reply was cut off. --max-new-tokens sets how long it may be.")


def _note(text: str) -> None:
    print(f"[{printable(text)}]", file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # importing it gives `input` line editing; Windows has none
        import readline  # noqa: F401
    with suppress(EOFError):
        while True:
            yield input("> ")


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):  # a tokenizer refuses the surrogates that bad bytes would become
        sys.stdin.reconfigure(errors="replace")
    return (line.rstrip("\r\n") for line in sys.stdin)
