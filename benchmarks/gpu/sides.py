"""One side of a `gpu` workload: `python -m gpu.sides SIDE WORKLOAD MODELS [--small]`. It prints a JSON line."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from gpu import plain
from gpu.workloads import DEVICE, GROUP_SIZE, KL_COEF, LEARNING_RATE, WORKLOADS, Laps, odd_share, prompts


class Timed(Exception):
    """Ends a run before its evaluation and export, which no peer does."""


def ours(workload, model, laps, out):
    import alignrl

    class Timer:
        def alignrl_run_started(self):
            laps.start()

        def alignrl_iteration_finished(self, metrics):
            laps.lap(metrics["length"])
            if metrics["iteration"] == workload.iterations:
                raise Timed

    task = {"model": str(model), "tokenizer": str(model / "words"), "data": prompts(workload), "lora": workload.lora}
    task |= {"max_new_tokens": workload.new_tokens, "eval_share": 0, "eval_samples": 1}
    algorithm = {"batch_size": workload.prompts * GROUP_SIZE, "group_size": GROUP_SIZE}
    algorithm |= {"kl_coef": KL_COEF, "learning_rate": LEARNING_RATE}
    alignrl.tune_process()  # as the command line does
    with suppress(Timed):
        alignrl.train(workload.algorithm, task=task, algorithm=algorithm, reward=odd_share, plugins=[Timer()], out=out)


def trl(workload, model, laps, out):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Timer(TrainerCallback):
        def on_train_begin(self, *_, **__):
            laps.start()

        def on_log(self, *_, logs, **__):
            if "train_runtime" not in logs:
                laps.lap(logs["completions/mean_length"])

    options = GRPOConfig(
        output_dir=out,
        max_steps=workload.iterations,
        per_device_train_batch_size=workload.peer_rows,
        gradient_accumulation_steps=workload.prompts * GROUP_SIZE // workload.peer_rows,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.new_tokens,
        beta=KL_COEF,
        learning_rate=LEARNING_RATE,
        model_init_kwargs={"dtype": "bfloat16" if workload.lora else "float32"},
        use_cpu=DEVICE.type == "cpu",
        bf16=True,
        gradient_checkpointing=False,
        logging_steps=1,
        report_to=[],
        save_strategy="no",
    )
    GRPOTrainer(
        str(model),
        odd_share,
        options,
        Dataset.from_dict({"prompt": prompts(workload)}),
        processing_class=AutoTokenizer.from_pretrained(model / "words", padding_side="left"),
        peft_config=workload.lora and LoraConfig(r=workload.lora, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Timer()],
    ).train()


SIDES = {"alignrl": ours, "generate": plain.train, "trl": trl}


def main(side, name, models, *small):
    workload, laps = WORKLOADS[name].sized(small), Laps()
    with tempfile.TemporaryDirectory() as out:
        SIDES[side](workload, Path(models, workload.shape), laps, out)
    laps.report(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
