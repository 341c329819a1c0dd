"""The pass before the update: what the sampling policy, the reference and the critic say of a batch."""

from collections.abc import Set

import torch
from torch import Tensor

from alignrl import Batch, Need, Scores, Setup
from alignrl_policy_gradient.minibatches import MicroBatch
from alignrl_policy_gradient.values.critic import Critic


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
    vars(batch).update(fields)
    if Need.REFERENCE in needs:
        batch.kl = batch.logprobs - batch.ref_logprobs
    if critic is not None:
        batch.bootstrap = batch.scores.new_zeros(len(batch))
        if not batch.terminated.all():
            batch.bootstrap = torch.where(batch.terminated, 0, critic.predict(batch.final_states(), None)[:, 0])
    return kept
