"""A language model on a server as the reward."""

from alignrl_text.rewards.judge.reward import Judge

__all__ = ["Judge"]
