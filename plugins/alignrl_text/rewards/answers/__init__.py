"""Whether a completion's one final answer is the right one."""

from alignrl_text.rewards.answers.finding import Search, find_answer
from alignrl_text.rewards.answers.matching import Expected

__all__ = ["Expected", "Search", "find_answer"]
