"""Cutting the steps of several copies into the rows of a batch."""

from collections.abc import Sequence

import numpy as np
import torch

from alignrl import Batch
from alignrl_gym.envs import Steps
from alignrl_gym.spaces import Array


def to_batch(stretches: Sequence[Steps], gamma: float, device: torch.device, groups: Array | None = None) -> Batch:
    """A row for each episode or fragment of one: stretch by stretch, copy by copy, and in order of time."""
    if not stretches:
        nothing = torch.zeros(0, 1, device=device)
        return Batch(mask=nothing.bool(), scores=nothing, gamma=gamma)
    pieces = []
    for steps in stretches:
        ended = steps.ended.copy()
        ended[-1] = True
        pieces.append([field.swapaxes(0, 1)[steps.real.T] for field in steps._replace(ended=ended)])
    flat = Steps(*map(np.concatenate, zip(*pieces, strict=True)))
    last = np.flatnonzero(flat.ended)
    lengths = np.diff(last, prepend=-1)
    mask = np.arange(lengths.max(initial=1)) < lengths[:, None]

    def padded(field: Array) -> Array:
        rows = np.zeros(mask.shape + field.shape[1:], field.dtype)
        rows[mask] = field
        return rows

    fields = {
        "mask": mask,
        "observations": padded(flat.observations),
        "actions": padded(flat.actions),
        "scores": padded(flat.rewards.astype(np.float32)),
        "terminated": flat.terminated[last],
        "final_observations": flat.next_observations[last],
        "group": np.arange(len(last)) if groups is None else groups,
    }
    return Batch(gamma=gamma, **{name: torch.from_numpy(field).to(device) for name, field in fields.items()})
