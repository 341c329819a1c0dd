"""The hooks through which alignrl finds this plugin. A tracker's client is imported only when a run opens it."""

import alignrl


@alignrl.hookimpl
def alignrl_kinds() -> list[type[alignrl.Component]]:
    from alignrl_trackers.tracker import Tracker

    return [Tracker]


@alignrl.hookimpl
def alignrl_trackers() -> list[type[alignrl.Component]]:
    from alignrl_trackers.mlflow import MLflow
    from alignrl_trackers.wandb import WeightsAndBiases

    return [WeightsAndBiases, MLflow]
