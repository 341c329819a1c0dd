"""The pass before the update: what the sampling policy, the reference and the critic say of a batch."""

from collections.abc import Set
from itertools import chain

import torch
from torch import Tensor

from alignrl import Batch, Need, Objective, Scores, Setup
from alignrl_policy_gradient.minibatches import MicroBatch, micro_batches_of, minibatches_of
from alignrl_policy_gradient.options import LoopOptions
from alignrl_policy_gradient.values.critic import Critic

NEEDED_BEFORE_UPDATE = {Need.CRITIC, Need.REFERENCE, Need.ENTROPY, Need.OLD_LOGPROBS, Need.TRUST_REGION}


def score_batch(batch: Batch, run: Setup, options: LoopOptions, critic: Critic | None, iteration: int) -> Scores | None:
    """`annotate` the batch, unless its only update can do that. Returns scores that the first update can reuse."""
    assert run.advantage is not None and run.objective is not None
    needs = {need for need in run.needs if need != Need.ENTROPY or need in run.advantage.needed()}
    if run.task.independent_steps:
        return annotate(batch, micro_batches_of(batch, run), run, critic, needs)
    declared = {*run.algorithm.needs, *run.advantage.needed(), *run.objective.needed()}
    can_wait = {Need.REFERENCE} - declared if options.kl_in == "loss" else set()
    if not (needs - can_wait) & NEEDED_BEFORE_UPDATE and options.epochs * options.minibatches == 1:
        return None
    # In the first epoch's layout, where rounding is the same and the first ratio is exactly 1.
    minibatches = list(minibatches_of(batch, options.minibatches, run, iteration, 0))
    # A kept graph is of use only to the ordinary step, and FSDP expects each pass's backward to follow it.
    keeps = type(run.objective).step is Objective.step and minibatches[0] and not run.sharded
    return annotate(batch, list(chain(*minibatches)), run, critic, needs, run.needs if keeps else None)


def copy_logprobs(batch: Batch, parts: list[MicroBatch], run: Setup) -> None:
    """Fill in `logprobs` and the reference's from the only update, which scored the batch itself."""
    for name in ["logprobs", *(["ref_logprobs"] if Need.REFERENCE in run.needs else [])]:
        setattr(batch, name, torch.zeros_like(batch.scores))
        for part in parts:
            if part.counts:
                getattr(batch, name)[part.rows] = getattr(part.batch, name)
    if Need.REFERENCE in run.needs:
        batch.kl = batch.logprobs - batch.ref_logprobs


@torch.no_grad()
def annotate(
    batch: Batch,
    parts: list[MicroBatch],
    run: Setup,
    critic: Critic | None,
    needs: Set[str],
    first_needs: Set[str] | None = None,
) -> Scores | None:
    """Fill in `logprobs`, and whichever of the entropy, the reference and the values are needed.

    With `first_needs`, the first part is scored for those too, with gradients, and its scores are returned:
    the update can start from them in place of a second pass.
    """
    optional = {"entropy": Need.ENTROPY, "ref_logprobs": Need.REFERENCE, "values": Need.CRITIC}
    names = ["logprobs", *(name for name, need in optional.items() if need in needs)]
    fields = {name: torch.zeros_like(batch.scores) for name in names}
    kept = None
    for part in reversed(parts):  # the first goes last, so that no other pass runs while its activations are held
        found: dict[str, Tensor | None] = {}
        if Need.REFERENCE in needs:
            found["ref_logprobs"] = run.task.reference_logprobs(part.batch)
        if first_needs is not None and part is parts[0]:
            with torch.enable_grad():
                scores = kept = run.task.score(part.batch, first_needs)
        else:
            scores = run.task.score(part.batch, needs)
        found |= {"logprobs": scores.logprobs, "entropy": scores.entropy}
        if critic is not None:
            found["values"] = critic.assess(part, scores)
        for name in names if part.counts else ():
            result = found[name]
            assert result is not None, f"the task '{run.task.name}' returned no {name}"
            fields[name][part.rows] = part.batch.masked(result).to(batch.scores.dtype)
    for name, values in fields.items():
        setattr(batch, name, values)
    if Need.REFERENCE in needs:
        batch.kl = batch.logprobs - batch.ref_logprobs
    if critic is not None:
        batch.bootstrap = batch.scores.new_zeros(len(batch))
        if not batch.terminated.all():
            batch.bootstrap = torch.where(batch.terminated, 0, critic.predict(batch.final_states(), None)[:, 0])
    return kept
