"""The example plugin: PPO on a text policy small enough to solve exactly."""

lazy from .reward import ToyReward as ToyReward
lazy from .task import ToyTask as ToyTask
