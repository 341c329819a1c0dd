"""What TRL and Stable-Baselines3 call the loop's options, for the message about an unknown one."""

OURS = {
    "TRL": {
        "beta": "algorithm.kl_coef",
        "cliprange": "objective.clip",
        "cliprange_value": "value.clip",
        "lam": "advantage.lam",
        "lr_scheduler_type": "algorithm.schedule",
        "missing_eos_penalty": "algorithm.unfinished_penalty",
        "num_generations": "algorithm.group_size",
        "num_mini_batches": "algorithm.minibatches",
        "num_ppo_epochs": "algorithm.epochs",
        "vf_coef": "algorithm.value_coef",
    },
    "Stable-Baselines3": {
        "clip_range": "objective.clip",
        "clip_range_vf": "value.clip",
        "ent_coef": "algorithm.entropy_coef",
        "gae_lambda": "advantage.lam",
        "n_epochs": "algorithm.epochs",
        "normalize_advantage": "algorithm.whiten",
    },
}


def hints(name: str) -> list[str]:
    return [f"For {library}'s {name}, use {ours[name]}." for library, ours in OURS.items() if name in ours]
