"""The hook through which alignrl finds this plugin."""

from __future__ import annotations

import alignrl


@alignrl.hookimpl
def alignrl_optimizers() -> list[type[alignrl.TorchOptimizer]]:
    from alignrl_optimizers.optimizers import SGD, AdamW, AnyTorchOptimizer

    return [AdamW, SGD, AnyTorchOptimizer]
