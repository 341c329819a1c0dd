"""A trained policy on its own: saved as safetensors and JSON, and loaded without the environment."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from alignrl import Setup, State, UserError, configure, load_module_state, module_state
from alignrl_gym.distributions import Distribution, distribution_for
from alignrl_gym.mlp import MLP
from alignrl_gym.normalizer import Normalizer
from alignrl_gym.spaces import MISFIT, Actions, Encoder, StateIds, Vectors, space_from_json, space_to_json

DESCRIPTION, WEIGHTS = "policy.json", "policy.safetensors"


def weights_like(expected: State, file: Path) -> State:
    """The tensors in a file of a run's model, which must have the names and the shapes of those expected."""
    saved = load_file(file)
    if saved.keys() != expected.keys() or any(saved[name].shape != expected[name].shape for name in saved):
        raise UserError(f"The policy in {file.parent} was trained for other spaces, or with another network.")
    return saved


class Policy(nn.Module):
    """`act(observation)` gives the action to pass to the environment's `step`."""

    def __init__(
        self,
        encode: Encoder,
        decode: Actions,
        network: nn.Module,
        distribution: Distribution,
        normalizer: Normalizer | None = None,
        predict: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`predict` is called in place of the network, where the outputs take more than its `forward`."""
        super().__init__()
        self.encode, self.decode, self.predict = encode, decode, predict
        self.network, self.distribution, self.normalizer = network, distribution, normalizer

    def forward(self, observations: Tensor) -> Tensor:
        """Logits, means or action values, for encoded observations."""
        features = observations if self.normalizer is None else self.normalizer(observations)
        outputs: Tensor = (self.predict or self.network)(features)
        return outputs

    @torch.inference_mode()
    def act(self, observation: Any, rng: np.random.Generator | None = None) -> Any:
        """The likeliest action for one observation, or with `rng` a sampled one."""
        try:
            encoded = torch.as_tensor(np.array([self.encode(observation)]))
        except MISFIT as error:
            raise UserError(f"act takes one observation of {self.encode.space}, not {observation!r:.80}.") from error
        outputs = self(encoded.to(next(self.parameters()).device)).cpu().numpy()
        if rng is not None:
            outputs = outputs + self.distribution.noise(rng, (1,))
        return self.decode(self.distribution.mode(outputs))[0]

    def save(self, folder: Path) -> None:
        description = {
            "observation_space": space_to_json(self.encode.space),
            "action_space": space_to_json(self.decode.space),
            "numbered": isinstance(self.encode, StateIds),
            "normalized": self.normalizer is not None,
        }
        is_built_in = self.predict is None and type(self.distribution) is type(distribution_for(self.decode))
        if is_built_in and type(self.network) is MLP:
            description["mlp"] = {"sizes": self.network.sizes, "activation": self.network.activation}
        (folder / DESCRIPTION).write_text(json.dumps(description), encoding="utf-8")
        save_file({name: tensor.cpu().contiguous() for name, tensor in module_state(self).items()}, folder / WEIGHTS)

    @classmethod
    def load(cls, folder: Path, network: nn.Module | None = None) -> Policy:
        """`network` is needed only if the saved one was neither an `MLP` nor a table of numbered states."""
        saved = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
        encode = (StateIds if saved["numbered"] else Vectors)(space_from_json(saved["observation_space"]))
        decode = Actions(space_from_json(saved["action_space"]))
        distribution = distribution_for(decode)
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
            if network is None:
                network = MLP(**saved["mlp"]) if "mlp" in saved else nn.Embedding(encode.size, distribution.size)
        policy = cls(encode, decode, network, distribution, Normalizer(encode.size) if saved["normalized"] else None)
        policy.adopt(folder)
        return policy

    @classmethod
    def load_or_rebuild(cls, folder: Path, policy_of: Callable[[Setup], Policy], **classes: Any) -> Policy:
        """The policy in a run's `model/`. Only a plugin can build its own network, so for that the run is set up.

        `classes` are the run's component classes by kind, which may not be registered under their names.
        """
        saved = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
        if saved["numbered"] or "mlp" in saved:
            return cls.load(folder)
        with Setup(configure(folder.parent / "config.toml", device="cpu", **classes)).started() as run:
            policy = policy_of(run)
        policy.adopt(folder)
        return policy

    def adopt(self, folder: Path) -> None:
        """Take the weights that `save` wrote."""
        load_module_state(self, weights_like(module_state(self), folder / WEIGHTS))
