"""Writes tiny runs into the current folder. A released commit's code runs it, so it uses only that release's API.

Each run is there three times: `unbroken` has all its iterations, `finished` half, and `interrupted` was stopped there.
"""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import alignrl
from tests.text import tiny

ITERATIONS = 4


class Interrupt:
    @staticmethod
    def alignrl_iteration_finished(metrics):
        if metrics["iteration"] == ITERATIONS // 2:
            os.kill(os.getpid(), signal.SIGINT)


def configs():
    model = tiny.save("start", tiny.model())
    chat = tiny.save("chat", tiny.model("llama"), tiny.tokenizer(template=tiny.TEMPLATE))
    judge = tiny.save("judge", tiny.classifier(labels=["score"], seed=1))
    prompts = [f"w{a} w{b}" for a in range(5, 25) for b in range(5, 15)]  # enough for some to be held out
    rows = {
        "prompts": [{"prompt": prompt} for prompt in prompts],
        "replies": [{"prompt": prompt, "completion": f"w{5 + at % 7} w9"} for at, prompt in enumerate(prompts)],
        "pairs": [{"prompt": prompt, "chosen": " w5 w7", "rejected": " w6"} for prompt in prompts],
    }
    for name, lines in rows.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    Path("rewards.py").write_text(
        "def odd(completion_ids):\n    return [sum(t % 2 for t in ids) for ids in completion_ids]\n"
    )

    def text(algorithm, network=model, data="prompts", task=(), options=(), **others):
        task = {"name": "text", "model": network, "data": f"{data}.jsonl", "max_new_tokens": 6} | dict(task)
        algorithm = {"name": algorithm, "batch_size": 8, "learning_rate": 1e-3} | dict(options)
        reward = {"reward": "rewards.py:odd"} if data == "prompts" else {}
        return None, {"task": task | {"eval_samples": 8}, "algorithm": algorithm, "precision": "fp32"} | reward | others

    return {
        "ppo-head": text("ppo", options={"kl_target": 1}),
        "ppo-critic": text("ppo", value={"name": "critic", "model": judge}, options={"epochs": 2}),
        "ppo-lora": text("ppo", chat, task={"lora": 2}),
        "grpo": text("grpo", options={"group_size": 4}),
        "rloo": text("rloo", reward={"name": "model", "model": judge}),
        "sft": text("sft", chat, "replies"),
        "dpo": text("dpo", data="pairs"),
        "reward-model": text("reward-model", data="pairs"),
        "gym-ppo": ("pendulum-ppo", {"algorithm": {"batch_size": 64, "epochs": 2}, "task": {"eval_episodes": 2}}),
        "dqn": ("cartpole-dqn", {"algorithm": {"gradient_steps": 4}, "task": {"eval_episodes": 2}}),
        "tabular": ("cliff-walking", {}),
    }


if __name__ == "__main__":
    assert Path(alignrl.__file__).is_relative_to(os.environ["PYTHONPATH"].partition(os.pathsep)[0])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, (source, tables) in configs().items():
        tables |= {"device": "cpu", "quiet": True}
        alignrl.train(source, out=f"{name}/unbroken", iterations=ITERATIONS, **tables)
        alignrl.train(source, out=f"{name}/finished", iterations=ITERATIONS // 2, **tables)
        with suppress(KeyboardInterrupt):
            alignrl.train(source, out=f"{name}/interrupted", iterations=ITERATIONS, plugins=[Interrupt], **tables)
