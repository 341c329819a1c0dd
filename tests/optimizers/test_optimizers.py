import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import alignrl
from alignrl import TorchOptimizer, UserError
from alignrl.run.checkpoints import Checkpoints
from tests.bandit import Bandit, Constant
from tests.runs import assert_same_run


class RMSprop(TorchOptimizer):
    alpha: float = 0.99

    def torch_class(self):
        return torch.optim.RMSprop


class Muon(TorchOptimizer):
    """Muon for the matrices, and AdamW at a tenth of the rate for the rest."""

    def torch_class(self):
        return torch.optim.AdamW

    def create(self, parameters, learning_rate, options):
        matrices, rest = ([weight for weight in parameters if (weight.dim() == 2) == is_2d] for is_2d in (True, False))
        muon = [torch.optim.Muon(matrices, learning_rate, weight_decay=options.weight_decay)] if matrices else []
        return muon + (super().create(rest, learning_rate / 10, options) if rest else [])


class Unusual(torch.optim.Optimizer):
    """State in 8 bits, in its groups and under a name, as some published optimizers keep it."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "calls": 0})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["total"] = self.state.get("total", torch.zeros(())) + 1
        for group in self.param_groups:
            group["calls"] += 1
            for weight in group["params"]:
                signs = self.state[weight].setdefault("signs", torch.zeros_like(weight, dtype=torch.uint8))
                signs.bitwise_left_shift_(1).bitwise_or_(weight.grad > 0)
                weight -= group["lr"] * weight.grad * signs / (group["calls"] + self.state["total"])


def named(cls, **kwargs):
    return {"name": "torch", "class_name": cls, "kwargs": kwargs}


def make(optimizer, network, **algorithm):
    options = {"learning_rate": 0.01, "schedule": "linear", "max_grad_norm": 0.5} | algorithm
    run = alignrl.Setup(alignrl.configure(task=Bandit, algorithm=options, optimizer=optimizer, device="cpu"))
    return alignrl.Optimizer(run.algorithm, [(network.parameters(), None)], run)


def new_network():
    torch.manual_seed(0)
    network = nn.Linear(3, 4)
    network.weight.data = network.weight.data.T.contiguous().T  # a fused kernel needs its state laid out alike
    return network


def backward(network, step):
    inputs = torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
    (network(inputs).square().mean() * (0.01 if step % 2 else 10)).backward()  # every other one is clipped


def take_steps(optimizer, network, steps):
    for step in steps:
        optimizer.schedule(step, 6)
        backward(network, step)
        optimizer.step(0.0)


ADAM = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.1}
TORCH_ADAM = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}


@pytest.mark.parametrize(
    ("chosen", "algorithm", "cls", "arguments"),
    [
        (None, ADAM, torch.optim.AdamW, TORCH_ADAM),
        (None, {"adam_beta1": "none", "adam_epsilon": "none"}, torch.optim.Adam, {}),
        (
            {"name": "sgd", "momentum": 0.9},
            {"weight_decay": 0.1},
            torch.optim.SGD,
            {"momentum": 0.9, "weight_decay": 0.1},
        ),
        (RMSprop(alpha=0.5), {}, torch.optim.RMSprop, {"alpha": 0.5}),
        (named("nadam", momentum_decay=0.1), ADAM, torch.optim.NAdam, TORCH_ADAM | {"momentum_decay": 0.1}),
        (named("torch.optim.Adagrad", eps=0.1), {}, torch.optim.Adagrad, {"eps": 0.1}),
        (named("torch.optim:Adafactor"), {}, torch.optim.Adafactor, {}),
    ],
)
def test_steps_equal_torchs_with_its_own_clipping_and_schedule(chosen, algorithm, cls, arguments):
    ours, theirs = new_network(), new_network()
    take_steps(make(chosen, ours, **algorithm), ours, range(1, 7))
    optimizer = cls(theirs.parameters(), lr=0.01, **arguments)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 6)
    for step in range(1, 7):
        optimizer.zero_grad()
        backward(theirs, step)
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
        schedule.step()
    assert_close(ours.state_dict(), theirs.state_dict())


CLASSES = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", Unusual]


@pytest.mark.parametrize("chosen", ["adamw", {"name": "sgd", "momentum": 0.9}, Muon, *map(named, CLASSES)], ids=str)
@pytest.mark.parametrize("stop", [0, 3])
def test_any_optimizer_goes_on_exactly_from_a_checkpoint(chosen, stop, tmp_path):
    network = new_network()
    optimizer = make(chosen, network)
    take_steps(optimizer, network, range(1, stop + 1))
    Checkpoints(tmp_path).save(stop, optimizer.state(), keep=1)
    twin = copy.deepcopy(network)
    resumed = make(chosen, twin)
    resumed.load_state(Checkpoints(tmp_path).load(print).state)
    for pair in ((optimizer, network), (resumed, twin)):
        take_steps(*pair, range(stop + 1, 7))
    assert_close(twin.state_dict(), network.state_dict(), atol=0, rtol=0)
    assert not any(map(torch.equal, network.parameters(), new_network().parameters(), strict=True))


def test_saved_state_does_not_override_the_options():
    weight = nn.ParameterList([torch.zeros(1)])
    first = make({"name": "sgd", "momentum": 0.5}, weight, learning_rate=1.0, max_grad_norm=None)
    second = make({"name": "sgd", "momentum": 0.25}, weight, learning_rate=8.0, max_grad_norm=None)
    weight[0].grad = torch.ones(1)
    first.step(0.0)
    first.schedule(4, 6)
    second.load_state(first.state())
    weight[0].grad = torch.ones(1)
    second.step(0.0)
    assert weight[0].item() == -1 - 8 * (0.25 + 1)


def test_the_moments_of_format_1_are_adamws_state():
    weight = nn.ParameterList([torch.zeros(1)])
    optimizer = make(None, weight, adam_beta1=0.5, adam_beta2=0.5, learning_rate=1.0)
    moments = {"step": torch.tensor(1.0), "exp_avg": torch.tensor([3.0]), "exp_avg_sq": torch.tensor([6.0])}
    optimizer.load_state({"moments": [moments], "bad_steps": 0})
    weight[0].grad = torch.zeros(1)
    optimizer.step(0.0)
    assert weight[0].item() == pytest.approx(-(1.5 / 0.75) / (3 / 0.75) ** 0.5)


@pytest.mark.parametrize(("chosen", "algorithm"), [("sgd", {}), ("adamw", {"adam_epsilon": 1e6, "learning_rate": 1e6})])
def test_the_batch_weight_follows_clipping(chosen, algorithm):
    weight = nn.ParameterList([torch.zeros(2)])
    optimizer = make(chosen, weight, **{"learning_rate": 1.0} | algorithm)
    optimizer.batch_weight, weight[0].grad = 3.0, torch.tensor([3.0, 4.0])
    assert optimizer.step(0.0) == 5
    assert_close(weight[0].detach(), -3 * 0.5 * torch.tensor([0.6, 0.8]))


def test_a_run_with_sgd_resumes_exactly(tmp_path):
    objects = {"task": Bandit, "value": Constant, "quiet": True}
    options = objects | {"optimizer": {"name": "sgd", "momentum": 0.9}, "algorithm": {"schedule": "constant"}}
    unbroken = alignrl.train(out=tmp_path / "unbroken", iterations=4, **options)
    alignrl.train(out=tmp_path / "resumed", iterations=2, **options)
    assert_same_run(alignrl.resume(tmp_path / "resumed", iterations=4, **objects), unbroken)


def test_a_tasks_default_for_adam_gives_way_to_another_optimizer():
    assert alignrl.configure("cartpole-ppo").algorithm.adam_epsilon == 1e-5
    assert alignrl.configure("cartpole-ppo", optimizer=named("RAdam")).algorithm.adam_epsilon == 1e-5
    assert alignrl.configure("cartpole-ppo", optimizer="sgd").algorithm.adam_epsilon is None


@pytest.mark.parametrize(
    ("chosen", "algorithm", "message"),
    [
        ("sgd", {"adam_beta1": 0.9}, "algorithm.adam_beta1 would have no effect"),
        (named("RMSprop"), {"adam_epsilon": 1e-3}, "algorithm.adam_epsilon would have no effect"),
        (named("Rprop"), {"weight_decay": 0.1}, "algorithm.weight_decay would have no effect"),
        (named("Adam", lr=1), {}, "set by algorithm.learning_rate"),
        (named("Adam", betas=[0.5, 0.5]), {}, "set by algorithm.adam_beta1"),
        (named("Adam", momentum=0.9), {}, "unexpected keyword argument 'momentum'"),
        (named("RMSprob"), {}, "Did you mean 'RMSprop'"),
        (named("torch.nn:Linear"), {}, "must be a subclass of torch.optim.Optimizer"),
        (named("LBFGS"), {}, "computes the loss again"),
        (named("Muon"), {}, "2D"),
        ({"name": "sgd", "nesterov": True}, {}, "Nesterov momentum requires"),
    ],
)
def test_what_cannot_work_is_refused(chosen, algorithm, message):
    with pytest.raises(UserError, match=message):
        make(chosen, new_network(), **algorithm)
