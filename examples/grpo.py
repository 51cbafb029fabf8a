"""GRPO (Shao et al., 2024) on distilgpt2, which learns to repeat the words that it is given.

A prompt is "Say: river music. Say:", and a function checks that the completion is " river music".
The prompts that judge the model are made of words that training never sees.

Three stages meet in one buffer. The generator writes groups of rollouts, the scorer adds each one's
reward and reference log-probabilities, and the trainer takes the groups that are whole and scored.
They take turns, or with --processes each runs in a process of its own.
"""

import json
import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import torch
import tyro
from tensordict import TensorDict
from torch import Tensor, nn
from tqdm.auto import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlstore
from rlstore import Ragged
from rlstore.errors import RangeError, StateError
from rlstore.losses import GRPOLoss
from rlstore.ragged import lengths
from rlstore.tokens import group_advantage, pack, split_by_budget, token_log_probs


@dataclass
class Flags:
    processes: bool = False  # generate, score and train side by side
    model: str = "distilbert/distilgpt2"
    seed: int = 0
    out: Path | None = None  # by default runs/grpo-SEED
    steps: int = 12
    groups: int = 6  # in a batch
    group_size: int = 8  # rollouts of a prompt
    max_new_tokens: int = 4
    max_tokens: int = 256  # in a micro-batch
    max_lag: int = 2  # groups from weights more than so many steps old are dropped
    kl_coeff: float = 0.01
    learning_rate: float = 4e-5
    final_prompts: int = 128
    threads: int = 1  # of each process


def prompts(tokenizer: Any, seed: int, held_out: bool = False) -> Iterator[str]:
    """Endless prompts of one to three common words. Every tenth word is held out."""
    common = tokenizer.batch_decode([[token] for token in range(1000, 6000)])
    words = [word for word in common if re.fullmatch(r" [a-z]{4,}", word)]
    words = [word for i, word in enumerate(words) if (i % 10 == 0) == held_out]
    rng = random.Random(seed)
    while True:
        yield f"Say:{''.join(rng.sample(words, rng.randint(1, 3)))}. Say:"


def reward(prompt: str, completion: str) -> float:
    """1 for exactly the prompt's words, and less for each word that is missing or extra."""
    asked, said = prompt.partition(".")[0].split()[1:], re.findall(r"\w+", completion.lower())
    return SequenceMatcher(None, asked, said).ratio()


def log_probs(model: nn.Module, tokens: Tensor) -> Tensor:
    return token_log_probs(model(**pack(tokens)).logits, tokens)


class Generator:
    """Samples completions. Hugging Face's `generate` needs padding, which is removed at once."""

    def __init__(self, flags: Flags) -> None:
        self.flags = flags
        self.tokenizer = AutoTokenizer.from_pretrained(flags.model, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.prompts = prompts(self.tokenizer, flags.seed)
        self.stops = self.tokenizer.encode(".\n" + self.tokenizer.eos_token)

    def complete(self, model: Any, texts: list[str]) -> dict[str, Any]:
        given = self.tokenizer(texts, padding=True, return_tensors="pt")
        result = model.generate(
            **given,
            do_sample=True,
            top_k=0,  # draw from the very distribution that the loss differentiates
            max_new_tokens=self.flags.max_new_tokens,
            eos_token_id=self.stops,
            pad_token_id=self.tokenizer.pad_token_id,
            return_dict_in_generate=True,
            output_logits=True,
        )
        new = result.sequences[:, given.input_ids.shape[1] :]
        is_stop = torch.isin(new, torch.tensor(self.stops)).long()
        is_new = is_stop.cumsum(1) == is_stop  # up to the first stop, and with it
        log_prob = torch.stack(result.logits, 1).log_softmax(2).gather(2, new[..., None])[..., 0]
        prompt_zeros = torch.zeros(given.input_ids.shape)
        real = torch.cat([given.attention_mask.bool(), is_new], 1)
        return {
            "prompt": texts,
            "completion": self.tokenizer.batch_decode(new, skip_special_tokens=True),
            "tokens": Ragged.from_padded(result.sequences, mask=real),
            "log_prob": Ragged.from_padded(torch.cat([prompt_zeros, log_prob], 1), mask=real),
            "mask": Ragged.from_padded(torch.cat([prompt_zeros.bool(), is_new], 1), mask=real),
        }

    def write(self, buffer: rlstore.ReplayBuffer, model: Any, version: int) -> None:
        """Write a batch of groups. `version` counts the steps that `model` has been trained."""
        chosen = [next(self.prompts) for _ in range(self.flags.groups)]
        texts = [text for text in chosen for _ in range(self.flags.group_size)]
        buffer.extend(self.complete(model, texts) | {"version": [version] * len(texts)})

    def evaluate(self, model: Any) -> float:
        """The mean reward of one sampled completion for each held-out prompt."""
        held_out = prompts(self.tokenizer, seed=0, held_out=True)
        texts = [next(held_out) for _ in range(self.flags.final_prompts)]
        return sum(map(reward, texts, self.complete(model, texts)["completion"])) / len(texts)


@torch.no_grad()
def score(buffer: rlstore.ReplayBuffer, reference: nn.Module, flags: Flags) -> int:
    """Add the late keys to the rollouts that lack them, and return how many those were."""
    slots = buffer.slots(lacks=["reward"])
    if not len(slots):
        return 0
    try:
        work = buffer.get(["prompt", "completion", "tokens"], slots)
    except RangeError:  # the trainer has just dropped some of them as stale
        return 0
    (micro_batches,) = split_by_budget(lengths(work["tokens"]), flags.max_tokens)
    for part in (work[rows] for rows in micro_batches):
        late = {
            "reward": list(map(reward, part["prompt"], part["completion"])),
            "ref_log_prob": log_probs(reference, part["tokens"]),
        }
        buffer.update(part["index"], late, part["index_generation"])
    return len(slots)


def backward(policy: nn.Module, loss: GRPOLoss, groups: TensorDict, flags: Flags) -> None:
    """Add up the gradient of a batch of groups, one packed micro-batch at a time."""
    groups["advantage"] = group_advantage(groups["reward"])
    batch = groups.reshape(-1)
    total = loss.count(batch)
    (micro_batches,) = split_by_budget(lengths(batch["tokens"]), flags.max_tokens)
    for part in (batch[rows] for rows in micro_batches):
        terms = loss(log_probs(policy, part["tokens"]), part, total=total)
        (terms["loss_objective"] + terms.get("loss_kl", 0)).backward()


def drop_stale(buffer: rlstore.ReplayBuffer, oldest: int) -> int:
    """Remove the rollouts of versions before `oldest`, and return how many they were."""
    if not len(buffer):
        return 0
    found = buffer.get(["version"])
    stale = found[found["version"] < oldest]
    return int(buffer.remove(stale["index"], stale["index_generation"]).sum())


def load(flags: Flags) -> Any:
    torch.set_num_threads(flags.threads)
    return AutoModelForCausalLM.from_pretrained(flags.model).eval()  # so there is no dropout


def keep_generating(buffer: rlstore.ReplayBuffer, policy: Any, version: Any, flags: Flags) -> None:
    """A process that writes groups from its own copy of the trainer's latest weights."""
    generator, model = Generator(flags), load(flags)
    torch.manual_seed(flags.seed)
    with suppress(StateError):  # the trainer has closed the buffer
        while True:
            with version.get_lock():
                model.load_state_dict(policy.state_dict())
                copied = version.value
            generator.write(buffer, model, copied)  # which waits while the buffer is full


def keep_scoring(buffer: rlstore.ReplayBuffer, flags: Flags) -> None:
    """A process that scores whatever has come."""
    reference = load(flags)
    with suppress(StateError):
        while True:
            if not score(buffer, reference, flags):
                time.sleep(0.05)


def main(flags: Flags) -> dict[str, Any]:
    torch.manual_seed(flags.seed)
    policy, generator = load(flags), Generator(flags)
    policy.get_input_embeddings().requires_grad_(False)  # half of the weights, and of the time
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, flags.learning_rate, fused=True)
    loss = GRPOLoss(clip_low=0.2, clip_high=0.28, kl_coeff=flags.kl_coeff)
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(
            2 * flags.groups * flags.group_size,
            ragged=["tokens", "log_prob", "mask", "ref_log_prob"],
            late=["reward", "ref_log_prob"],
        ),
        sampler=rlstore.GroupSampler("prompt", size=flags.group_size),
        batch_size=flags.groups,
        max_uses=1,
        eviction="wait",
        shared=flags.processes,
    )
    result = {"reward_before": generator.evaluate(policy), "curve": [], "dropped_groups": 0}

    context = torch.multiprocessing.get_context("spawn")
    version, workers = context.Value("q", 0), []
    if flags.processes:
        shared = (buffer, policy.share_memory(), version, flags)
        workers = [
            context.Process(target=keep_generating, args=shared, daemon=True),
            context.Process(target=keep_scoring, args=(buffer, flags), daemon=True),
        ]
        for worker in workers:
            worker.start()
    else:
        reference = load(flags)

    for step in (bar := trange(flags.steps, desc="grpo")):
        if not flags.processes:
            generator.write(buffer, policy, step)
            score(buffer, reference, flags)
        while True:
            result["dropped_groups"] += drop_stale(buffer, step - flags.max_lag) // flags.group_size
            if buffer.can_sample():
                break
            if not all(worker.is_alive() for worker in workers):
                raise SystemExit("The generator or the scorer has died.")
            time.sleep(0.05)
        groups = buffer.sample()
        optimizer.zero_grad()
        backward(policy, loss, groups, flags)
        nn.utils.clip_grad_norm_(trained, 1.0)
        with version.get_lock():  # so that the generator never copies half of a step
            optimizer.step()
            version.value += 1
        result["curve"].append(groups["reward"].mean().item())
        bar.set_postfix(reward=f"{result['curve'][-1]:.2f}")

    buffer.close()
    for worker in workers:
        worker.join()
    result["reward"] = generator.evaluate(policy)
    result |= {"cpu_seconds": sum(os.times()[:4]), "flags": asdict(flags)}
    out = Path(flags.out or f"runs/grpo-{flags.seed}")
    out.mkdir(parents=True, exist_ok=True)
    torch.save(policy.state_dict(), out / "policy.pt")
    (out / "result.json").write_text(json.dumps(result, indent=2, default=str))
    print(f"Held-out reward: {result['reward_before']:.2f} before, {result['reward']:.2f} after.")
    print(f"Stale groups dropped: {result['dropped_groups']}. See {out}")
    return result


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))
