"""The plain peer: GRPO and PPO as a short loop over transformers' `generate`, at its quickest ordinary settings.

It samples and scores the reference in pure bf16, trains fp32 weights under autocast with fused AdamW, and makes no
pass that it can do without. Its PPO has a value head on the policy, as alignrl's default has.
"""

import copy
from contextlib import nullcontext

import torch
from gpu.workloads import DEVICE, GROUP_SIZE, KL_COEF, LEARNING_RATE, odd_share, prompts
from transformers import AutoModelForCausalLM, AutoTokenizer

CLIP = 0.2


def load(workload, folder):
    """The policy, the model that samples, and the reference."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=DEVICE)
    if workload.lora:
        from peft import LoraConfig, get_peft_model

        policy = get_peft_model(model, LoraConfig(r=workload.lora, target_modules="all-linear"))
        return policy, policy, policy
    return copy.deepcopy(model).float(), copy.deepcopy(model), model


def train(workload, folder, laps, out):
    policy, sampler, reference = load(workload, folder)
    head = torch.nn.Linear(policy.config.hidden_size, 1, device=DEVICE)
    weights = [weight for weight in [*policy.parameters(), *head.parameters()] if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, fused=True)
    words = AutoTokenizer.from_pretrained(folder / "words", padding_side="left")
    inputs = words([text for text in prompts(workload) for _ in range(GROUP_SIZE)], padding=True, return_tensors="pt")
    prompt_ids, prompt_mask = inputs["input_ids"].to(DEVICE), inputs["attention_mask"].to(DEVICE)
    parts, is_ppo = torch.arange(len(prompt_ids), device=DEVICE).split(workload.peer_rows), workload.algorithm == "ppo"

    def score(model, rows):
        """Log-probs and values."""
        keep = tokens.shape[1] + 1
        with torch.autocast(DEVICE.type, torch.bfloat16):
            found = model(ids[rows], seen[rows], use_cache=False, logits_to_keep=keep, output_hidden_states=is_ppo)
        logprobs = found.logits.log_softmax(-1, dtype=torch.float32)[:, :-1].gather(2, tokens[rows, :, None])[..., 0]
        return logprobs, head(found.hidden_states[-1][:, -keep:-1].float())[..., 0] if is_ppo else logprobs

    def score_all(model):
        return [torch.cat(one) for one in zip(*(score(model, rows) for rows in parts), strict=True)]

    laps.start()
    for _ in range(workload.iterations):
        with torch.no_grad():
            if sampler is not policy:
                sampler.load_state_dict(policy.state_dict())
            sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": workload.new_tokens}
            ids = sampler.generate(input_ids=prompt_ids, attention_mask=prompt_mask, **sampling)
            tokens = ids[:, prompt_ids.shape[1] :]
            ends = (tokens == words.eos_token_id).long()
            mask = ends.cumsum(1) - ends == 0
            seen, lengths = torch.cat([prompt_mask, mask], 1), mask.sum(1).tolist()
            completions = [row[:length] for row, length in zip(tokens.tolist(), lengths, strict=True)]
            rewards = torch.tensor(odd_share(completions), device=DEVICE)
            with policy.disable_adapter() if workload.lora else nullcontext():
                ref_logprobs, _ = score_all(reference)
            if is_ppo:
                old_logprobs, old_values = score_all(policy)
                prices = KL_COEF * (old_logprobs - ref_logprobs) * mask
                returns = rewards[:, None] - prices.flip(1).cumsum(1).flip(1)
                advantages = returns - old_values
                advantages = (advantages - advantages[mask].mean()) / advantages[mask].std()
            else:
                groups = rewards.view(-1, GROUP_SIZE)
                advantages = ((groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        for rows in parts:
            logprobs, values = score(policy, rows)
            ratio = (logprobs - (old_logprobs[rows] if is_ppo else logprobs.detach())).exp()
            losses = -torch.minimum(ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows])
            gap = ref_logprobs[rows] - logprobs
            losses = losses + ((values - returns[rows]) ** 2 / 2 if is_ppo else KL_COEF * (gap.exp() - gap - 1))
            ((losses * mask[rows]).sum() / sum(lengths)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        laps.lap(sum(lengths) / len(lengths))
