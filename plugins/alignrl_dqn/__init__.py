"""Deep Q-learning."""

lazy from .algorithm import DQN as DQN
lazy from .replay import Replay as Replay
