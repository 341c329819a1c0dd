"""The core's kinds of component. `Registry.kinds` also has those that plugins add."""

from alignrl.interfaces.advantage import Advantage
from alignrl.interfaces.algorithm import Algorithm
from alignrl.interfaces.component import Component
from alignrl.interfaces.objective import Objective
from alignrl.interfaces.optimizer import TorchOptimizer
from alignrl.interfaces.reward import Reward
from alignrl.interfaces.task import Task
from alignrl.interfaces.value import Value

KINDS: dict[str, type[Component]] = {
    base.kind: base
    for base in list[type[Component]]([Task, Reward, Algorithm, Advantage, Objective, Value, TorchOptimizer])
}
