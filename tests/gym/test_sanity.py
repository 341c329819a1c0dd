import pytest

import alignrl
from alignrl_dqn import algorithm as dqn
from alignrl_policy_gradient import PPOClip
from alignrl_policy_gradient.objectives import trpo

pytestmark = pytest.mark.slow

BREAKS = {
    "ppo-wrong-sign": ("ppo", PPOClip, "loss", lambda self, batch, policy: policy.ratio * batch.advantages),
    "trpo-uphill": ("trpo", trpo, "conjugate_gradient", lambda product, target, steps: -target),
    "dqn-ignores-termination": (
        "dqn",
        dqn,
        "double_q_target",
        lambda reward, next_q, chooser, terminated, gamma: reward + gamma * next_q.amax(-1),
    ),
    "dqn-never-syncs": ("dqn", dqn, "load_module_state", lambda module, state: None),
}


@pytest.mark.parametrize("method", ["ppo", "trpo", "dqn"])
def test_each_deep_method_passes(method):
    assert [row.passed for row in alignrl.sanity(f"cartpole-{method}")] == [True]


@pytest.mark.parametrize("fault", BREAKS)
def test_a_broken_method_fails_by_its_return(fault, monkeypatch):
    method, *patch = BREAKS[fault]
    monkeypatch.setattr(*patch)
    [row] = alignrl.sanity(f"cartpole-{method}")
    assert not row.passed and row.title.startswith("CartPole"), row
