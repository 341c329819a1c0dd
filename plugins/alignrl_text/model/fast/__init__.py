"""The parts of the fast path. `shortcuts.py` checks each against the model's own forward pass."""
