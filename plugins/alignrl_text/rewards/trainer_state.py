"""A run's progress as transformers describes it. The import is slow, so only a reward that takes it pays."""

import math
import os
from typing import TYPE_CHECKING

from transformers import TrainerState

if TYPE_CHECKING:
    from alignrl_text.rewards.arguments import Progress


class StateColumn(TrainerState, list[None]):
    """It is also an empty column, for the same reason as a `Callback`."""


def trainer_state(progress: Progress, size: int) -> StateColumn:
    state = StateColumn(
        global_step=progress.step,
        max_steps=progress.steps,
        epoch=progress.step * progress.epochs_per_step,
        num_train_epochs=math.ceil(round(progress.steps * progress.epochs_per_step, 9)),
        train_batch_size=progress.batch_size,
        logging_steps=1,
        is_world_process_zero=progress.rank == 0,
        is_local_process_zero=int(os.environ.get("LOCAL_RANK", progress.rank)) == 0,
    )
    state.extend([None] * size)
    return state
