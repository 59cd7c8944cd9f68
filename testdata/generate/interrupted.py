"""More interrupted runs: damaged parts, several ranks and epochs, full weights and single files.

`parts` gives the status of each part that is not present, and `figures` what the run really did.
`findings`, where given, lists the code of every finding.
"""

import json
import math
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import lightning_runs
from common import Case, Family, adamw, llama, lm_loss, save_adapter, tokens, train, with_lora, write_json
from gpt2 import GPTConfig, LinearGPT, next_token_loss
from resume import plans, twinkle
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainerCallback, TrainingArguments


def amend(case: Case, **fields: Any) -> None:
    write_json(case.path("expected.json"), json.loads(case.path("expected.json").read_text()) | fields)


def damaged(case: Case, about: str, name: str, part: str, content: Any) -> None:
    """The plans are those of a folder that lacks the file, but that a full resume stops at it."""
    twinkle(case, about, without=(name,))
    content(case.path(f"checkpoint/{name}"))
    others = json.loads(case.path("expected.json").read_text())["resume"]
    amend(case, parts={part: "unreadable", "scaler": "missing"}, resume=others | {"full": {"ok": False, "missing": [part]}})


def cut_short(path: Path) -> None:
    torch.save(train(with_lora(llama()), 1).state_dict(), path)
    path.write_bytes(path.read_bytes()[:2000])


def flipped(path: Path) -> None:
    state = train(with_lora(llama()), 6).state_dict()
    torch.save(state, path)
    moment = state["state"][3]["exp_avg"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(moment, bytes([moment[0] ^ 1]) + moment[1:]))


def twinkle_folders(new: Family) -> None:
    damaged(new("optimizer-cut-short"), "optimizer.pt was not written to its end.", "optimizer.pt", "optimizer", cut_short)
    damaged(new("optimizer-flipped-bit"), "One bit of a moment changed on disk.", "optimizer.pt", "optimizer", flipped)
    damaged(new("optimizer-is-weights"), "optimizer.pt holds weights.", "optimizer.pt", "optimizer", lambda p: torch.save({"w": torch.ones(2)}, p))
    damaged(new("scheduler-is-a-list"), "scheduler.pt holds a list.", "scheduler.pt", "scheduler", lambda p: torch.save([1, 2], p))
    damaged(new("rng-empty"), "rng_state.pt is empty.", "rng_state.pt", "rng", Path.touch)
    damaged(new("progress-cut-short"), "trainer_state.json is no JSON.", "trainer_state.json", "progress", lambda p: p.write_text('{"cur_step": 1'))
    damaged(new("weights-lfs-pointer"), "The adapter is a Git LFS pointer.", "adapter_model.safetensors", "weights",
            lambda p: p.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1024\n"))

    case = new("stale-optimizer")
    twinkle(case, "optimizer.pt comes from an earlier checkpoint.")
    case.save(train(with_lora(llama()), 2).state_dict(), "checkpoint/optimizer.pt")
    amend(case, agree=False, figures={"trainer_step": 12, "optimizer_step": 2, "scheduler_step": 6})

    case = new("full-weights-sharded")
    twinkle(case, "Full weights in shards.", without=("adapter_model.safetensors", "adapter_config.json"))
    model = llama()
    optimizer = adamw(model)
    train(model, 6, lm_loss, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50))
    case.save(optimizer.state_dict(), "checkpoint/optimizer.pt")
    model.save_pretrained(case.path("checkpoint"), max_shard_size="3KB")
    whole = {"step": 12, "skip_samples": 48, "gradient_accumulation_steps": 2}
    amend(case, agree=True, resume={"full": {"ok": True, "restores": ["weights", "progress", "optimizer", "scheduler", "rng"], **whole}})


def trainer_process(rank: int, ranks: int, folder: str, size: int, settings: dict[str, Any]) -> None:
    """One rank of a Trainer run, which notes how many samples it had seen at each step."""
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
    torch.manual_seed(0)
    model, seen = with_lora(llama()), []
    model.register_forward_pre_hook(lambda _m, _a, kwargs: seen.append(len(kwargs["input_ids"])), with_kwargs=True)
    arguments = TrainingArguments(
        folder, save_steps=settings["max_steps"], logging_steps=2, learning_rate=0.02, lr_scheduler_type="constant", use_cpu=True,
        report_to=[], disable_tqdm=True, remove_unused_columns=False, ddp_backend="gloo" if ranks > 1 else None, **settings,
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens(size)]).train()
    Path(folder, f"seen-{rank}").write_text(str(sum(seen)))


def trainer(case: Case, about: str, size: int, steps: int, batch: int, accumulate: int, ranks: int = 1) -> None:
    settings = {"max_steps": steps, "per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulate}
    if ranks == 1:
        trainer_process(0, 1, case.folder.name, size, settings)
    else:
        os.environ["MASTER_PORT"] = str(free_port())
        torch.multiprocessing.spawn(trainer_process, (ranks, case.folder.name, size, settings), ranks)
    samples = sum(int(path.read_text()) for path in Path(case.folder.name).glob("seen-*"))
    folder = Path(shutil.move(Path(case.folder.name, f"checkpoint-{steps}"), case.path("checkpoint")))
    (folder / "README.md").unlink(missing_ok=True)
    plan = plans(folder, steps, samples, accumulate)
    plan["full"]["restores"] = ["weights", "progress", "optimizer", "scheduler", "rng"]
    case.expect(about, "resume", ["checkpoint"], options={"dataset_size": size}, resume=plan, agree=True,
                figures={"epoch": samples // size, "offset": samples % size, "next_lr": 0.02})


class Stream(torch.utils.data.IterableDataset[dict[str, torch.Tensor]]):
    def __init__(self, rows: list[dict[str, torch.Tensor]]) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        return iter(self.rows)


class Rates(TrainerCallback):
    """Notes the learning rate of each update."""

    def __init__(self) -> None:
        self.used: list[float] = []

    def on_pre_optimizer_step(self, *_: Any, optimizer: torch.optim.Optimizer, **__: Any) -> None:
        self.used.append(optimizer.param_groups[0]["lr"])


def resumed_trainer(case: Case, about: str, build: Callable[[], torch.nn.Module], findings: list[str], stream: bool = False, **settings: Any) -> None:
    """Save at step 7 of 9, and see with which learning rate Trainer goes on."""
    rows = [{"input_ids": row, "labels": row} for row in tokens(22)]
    arguments = TrainingArguments(case.folder.name, max_steps=9, save_steps=7, per_device_train_batch_size=4, learning_rate=0.02, use_cpu=True,
                                  report_to=[], disable_tqdm=True, remove_unused_columns=False, label_names=["labels"], **settings)
    saved = Path(case.folder.name, "checkpoint-7")
    for start in (None, str(saved)):
        rates = Rates()
        Trainer(build(), arguments, train_dataset=Stream(rows) if stream else rows, eval_dataset=rows[:2], callbacks=[rates]).train(start)
    (Path(shutil.move(saved, case.path("checkpoint"))) / "README.md").unlink(missing_ok=True)
    case.expect(about, "resume", ["checkpoint"], options={"dataset_size": len(rows)}, resume={"full": {"ok": True, "step": 7}},
                agree=True, findings=findings, figures={"next_lr": rates.used[0]})


def trainer_runs(new: Family) -> None:
    def adapter() -> torch.nn.Module:
        return with_lora(llama(1))

    resumed_trainer(new("trainer-plateau"), "The scheduler counts evaluations. It waits for the loss to rise, so it lowers the rate.", adapter,
                    ["scheduler-not-compared"], lr_scheduler_type="reduce_lr_on_plateau", lr_scheduler_kwargs={"patience": 0, "mode": "max"},
                    eval_strategy="steps", eval_steps=2, metric_for_best_model="loss")
    resumed_trainer(new("trainer-stream"), "The data has no length, and the optimizer is Adafactor.", adapter, [], stream=True, optim="adafactor")
    experts = MixtralConfig(vocab_size=24, hidden_size=8, intermediate_size=4, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, num_local_experts=5)
    resumed_trainer(new("trainer-experts"), "The experts are trained as one tensor and saved as several.", lambda: MixtralForCausalLM(experts), [],
                    lr_scheduler_type="cosine", warmup_steps=3)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def single(case: Case, about: str, name: str, content: dict[str, Any], restores: list[str], position: dict[str, Any], **figures: Any) -> None:
    case.save(content, name)
    case.expect(about, "resume", [name], resume={"full": {"ok": True, "restores": restores, **position}}, agree=True, figures=figures)


def single_files(new: Family) -> None:
    core, size = ["weights", "progress", "optimizer"], GPTConfig(block_size=8, vocab_size=24, n_layer=1, n_head=1, n_embd=4)
    case, model = new("nano-gpt"), LinearGPT(size)
    run = {"step": 0, "total_batch_size": 64, "micro_batch_size": 4, "sequence_length": 8, "max_lr": 0.02, "min_lr_ratio": 0.1, "warmup_steps": 2, "max_steps": 20}
    single(case, "nano-gpt works out its learning rate from the step.", "checkpoint_000005.pt", {
        "model_state_dict": model.state_dict(), "config": vars(size), "step": 5, "train_config": run,
        "optimizer_state_dict": train(model, 5, next_token_loss).state_dict(),
    }, core, {"step": 5, "skip_samples": 40, "gradient_accumulation_steps": 2}, next_lr=0.002 + 0.018 * (1 + math.cos(math.pi * 3 / 18)) / 2)

    case, model = new("nanogpt"), LinearGPT(size)
    run = {"batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 0.02, "decay_lr": True, "warmup_iters": 9, "lr_decay_iters": 20, "min_lr": 0.002}
    single(case, "nanoGPT, still warming up.", "ckpt.pt", {
        "model": model.state_dict(), "optimizer": train(model, 5, next_token_loss).state_dict(), "model_args": vars(size), "iter_num": 5, "config": run,
    }, core, {"step": 5, "skip_samples": 40, "gradient_accumulation_steps": 2}, next_lr=0.02 * 6 / 10)

    case, model = new("named-adapter"), with_lora(llama())
    model.add_adapter("tutor", model.peft_config["default"])
    model.set_adapter("tutor")
    model.delete_adapter("default")
    optimizer = train(model, 3, optimizer=torch.optim.AdamW([(n, p) for n, p in model.named_parameters() if p.requires_grad]))
    save_adapter(model, case.path("checkpoint"))
    case.save(optimizer.state_dict(), "checkpoint/optimizer.pt")
    write_json(case.path("checkpoint/trainer_state.json"), {"cur_step": 3, "gradient_accumulation_steps": 1, "consumed_train_samples": 12})
    case.expect("PEFT saves an adapter that is not called default in a folder of its name.", "resume", ["checkpoint"],
                resume={"adapter": "tutor", "full": {"ok": True, "restores": core, "step": 3, "skip_samples": 12}})


def generate(new: Family) -> None:
    lightning_runs.resumed(new)
    trainer_runs(new)
    twinkle_folders(new)
    trainer(new("trainer-short-batches"), "The third epoch of 22 samples; each ends in a short batch.", 22, 7, 4, 2)
    trainer(new("trainer-two-ranks"), "Two processes, so two RNG files and twice the batch.", 48, 4, 2, 2, ranks=2)
    single_files(new)
