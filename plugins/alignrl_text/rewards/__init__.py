"""Rewards for text, and asking them about episodes."""
