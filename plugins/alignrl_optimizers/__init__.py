"""The optimizers of `torch.optim`, as components."""
