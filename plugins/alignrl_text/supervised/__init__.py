"""The stages that learn from a fixed file: SFT, the reward model and DPO."""
