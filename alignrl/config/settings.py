"""The options at the top of a config."""

from typing import Literal

from pydantic import (
    NonNegativeInt,
    PositiveInt,
)

from alignrl.interfaces.options import Location, Options


class Settings(Options):
    """The options at the top of a config."""

    seed: NonNegativeInt = 0
    """Fixes every random choice. On a CPU the same seed gives the same run."""
    iterations: PositiveInt = 100
    """How many iterations to train for."""
    device: str = "auto"
    """A torch device such as `cpu` or `cuda:1`. `auto` takes CUDA where there is one, except for small networks."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """What language models compute in; trained weights stay fp32. `auto` takes bf16 where the hardware has it."""
    checkpoint_every: PositiveInt | None = None
    """Iterations between checkpoints. When unset, one is written every five minutes."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints to keep."""
    shard: bool = False
    """Split the model's weights and optimizer state across the processes, with FSDP2."""
    plugins: list[Location] = []
    """Plugin files to load."""
