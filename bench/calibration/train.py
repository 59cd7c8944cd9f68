"""Train the calibration runs and record their checkpoints: python bench/calibration/train.py

Writes checkpoints.csv, which score.py turns into the figures in docs/training-health.md.
"""

import copy
import csv
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import peft
import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

RUNS, VOCAB, LENGTH, LAYERS = 96, 32, 16, 4
IGNORED = -100
Task = Callable[[int], tuple[Tensor, Tensor]]  # rows -> input ids, labels

PROSE = torch.tensor([ord(c) - 96 if "a" <= c <= "z" else 0 for c in " ".join(" ".join(topics.values()).lower().split())])
CHAIN = (3 * torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))).softmax(1)


def prose(rows: int) -> tuple[Tensor, Tensor]:
    """Python's reference manual, letter by letter. The base model is pretrained on it."""
    ids = PROSE[torch.randint(len(PROSE) - LENGTH, (rows, 1)) + torch.arange(LENGTH)]
    return ids, ids


def backwards(rows: int) -> tuple[Tensor, Tensor]:
    ids = prose(rows)[0].flip(1)
    return ids, ids


def markov(rows: int) -> tuple[Tensor, Tensor]:
    columns = [torch.randint(VOCAB, (rows, 1))]
    while len(columns) < LENGTH:
        columns.append(torch.multinomial(CHAIN[columns[-1][:, 0]], 1))
    return torch.cat(columns, 1), torch.cat(columns, 1)


def counting(rows: int) -> tuple[Tensor, Tensor]:
    ids = (torch.randint(VOCAB, (rows, 1)) + 3 * torch.arange(LENGTH)) % VOCAB
    return ids, ids


def repeating(rows: int) -> tuple[Tensor, Tensor]:
    ids = torch.randint(VOCAB, (rows, 4)).repeat(1, LENGTH // 4)
    return ids, ids.masked_fill(torch.arange(LENGTH) < 4, IGNORED)


TASKS: dict[str, Task] = {task.__name__: task for task in (backwards, markov, counting, repeating)}
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda _: 1.0,
    "linear": lambda done: 1 - done,
    "warm-cosine": lambda done: min(0.1 + 9 * done, (1 + math.cos(math.pi * done)) / 2),
}


@dataclass(frozen=True)
class Run:
    run: int
    task: str
    method: str
    lr: float
    schedule: str
    batch: int
    beta2: float
    steps: int


def draw(number: int) -> Run:
    """Each task gets a quarter of the runs; the other settings are drawn at random."""
    pick = random.Random(number).choice
    method = pick(["lora-qv", "lora-all", "full"])
    return Run(
        number, list(TASKS)[number % len(TASKS)], method, pick([1e-3, 3e-3, 1e-2, 3e-2]) / (3 if method == "full" else 1),
        pick(list(SCHEDULES)), pick([2, 8, 32]), pick([0.95, 0.99, 0.999]), pick([120, 200, 320]),
    )


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: tuple[Tensor, Tensor], lr: float) -> None:
    optimizer.param_groups[0]["lr"] = lr
    model(input_ids=batch[0], labels=batch[1]).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def pretrain() -> nn.Module:
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=64, num_hidden_layers=LAYERS,
        num_attention_heads=2, max_position_embeddings=LENGTH, initializer_range=0.1, use_cache=False,
    ))
    optimizer = torch.optim.AdamW(model.parameters())
    for done in range(400):
        step(model, optimizer, prose(16), 5e-3 * (1 - done / 400))
    return model


def drift(optimizer: torch.optim.Optimizer, t: int) -> float:
    beta1, beta2 = optimizer.param_groups[0]["betas"]
    first = sum(s["exp_avg"].double().square().sum().item() for s in optimizer.state.values()) / (1 - beta1**t) ** 2
    second = sum(s["exp_avg_sq"].double().sum().item() for s in optimizer.state.values()) / (1 - beta2**t)
    return first / second / ((1 - beta1) / (1 + beta1) * (1 + beta1**t) / (1 - beta1**t))


def sway(model: nn.Module, optimizer: torch.optim.Optimizer, t: int) -> str:
    """The gradient_ghost verdict at its default thresholds, with each parameter in its true layer."""
    means = [
        fmean(optimizer.state[p]["exp_avg_sq"].mean().item() for name, p in model.named_parameters() if p.requires_grad and f".layers.{i}." in name)
        for i in range(LAYERS)
    ]
    flagged = sum(mean > 2 * min(means) for mean in means)
    return "FAIL" if t < 50 or flagged / LAYERS > 0.3 else "WARN" if flagged else "PASS"


def checkpoints(base: nn.Module, run: Run) -> Iterator[dict[str, object]]:
    """Train to the end of the schedule, then 150 steps more to learn what was still to be gained."""
    torch.manual_seed(run.run)
    model, task = copy.deepcopy(base), TASKS[run.task]
    if run.method != "full":
        targets = ["q_proj", "v_proj"] if run.method == "lora-qv" else "all-linear"
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], betas=(0.9, run.beta2), fused=True)
    ids, labels = task(256)
    rates = [SCHEDULES[run.schedule](t / run.steps) for t in range(run.steps)] + [1 - t / 150 for t in range(150)]
    records, losses = [], []
    for t, rate in enumerate(rates, 1):
        step(model, optimizer, task(run.batch), run.lr * rate)
        saved = t <= run.steps and t % (run.steps // 8) == 0
        if saved or t in (run.steps + 75, len(rates)):
            with torch.no_grad():
                losses.append(model(input_ids=ids, labels=labels).loss.item())
        if saved:
            records.append({"step": t, "drift": round(drift(optimizer, t), 4), "sway": sway(model, optimizer, t)})
    for i, record in enumerate(records):
        yield asdict(run) | {"lr": f"{run.lr:.2g}"} | record | {"loss": round(losses[i], 4), "best_later_loss": round(min(losses[i + 1:]), 4)}


def main() -> None:
    torch.set_num_threads(1)
    base = pretrain()
    rows: list[dict[str, object]] = []
    for number in range(RUNS):
        print(draw(number), flush=True)
        rows += checkpoints(base, draw(number))
    with Path(__file__).with_name("checkpoints.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
