"""One checkpoint of Trainer, and what Trainer really does when it resumes from damaged copies of it."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from common import Family, llama, tokens
from transformers import Trainer, TrainerCallback, TrainingArguments

SAVED, STEPS = 4, 8
NAME = f"checkpoint-{SAVED}"
FILES = ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json", "training_args.bin", "config.json"]


class FirstStep(TrainerCallback):
    """Notes the state in which the first update is made."""

    def __init__(self) -> None:
        self.seen: dict[str, Any] = {}

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        optimizer = parts["optimizer"]
        first = {"step": state.global_step, "optimizer": len(optimizer.state) > 0, "next_lr": optimizer.param_groups[0]["lr"]}
        self.seen = self.seen or first


def new_trainer(data: list[dict[str, torch.Tensor]], watch: FirstStep) -> Trainer:
    arguments = TrainingArguments(
        output_dir="output", max_steps=STEPS, save_steps=SAVED, warmup_steps=2, per_device_train_batch_size=2, learning_rate=0.02,
        use_cpu=True, report_to=[], disable_tqdm=True, remove_unused_columns=False,
    )
    return Trainer(llama(layers=1), arguments, train_dataset=data, callbacks=[watch])


def resume(source: Path, data: list[dict[str, torch.Tensor]], file: str, damage: str) -> dict[str, Any]:
    shutil.rmtree("copy", ignore_errors=True)
    path = Path(shutil.copytree(source, "copy"), file)
    if damage == "removed":
        path.unlink()
    elif damage == "cut":
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    watch = FirstStep()
    try:
        loss = new_trainer(data, watch).train(resume_from_checkpoint="copy").training_loss
    except Exception as error:  # What it raises is the result.
        return {"file": file, "damage": damage, "raises": type(error).__name__}
    assert math.isfinite(loss)
    return {"file": file, "damage": damage, **watch.seen}


def generate(family: Family) -> None:
    case = family("trainer")
    data = [{"input_ids": row, "labels": row} for row in tokens(64)]
    new_trainer(data, FirstStep()).train()
    source = Path(shutil.move(Path("output", NAME), case.path(NAME)))
    damages = [("config.json", "none")]
    damages += [(file, damage) for file in FILES for damage in ("removed", "cut")]
    case.expect(
        "A checkpoint of Trainer. Each outcome is what Trainer did on resuming from a copy with one file damaged.",
        "resume", [NAME], resume={"full": {"ok": True, "step": SAVED}}, outcomes=[resume(source, data, *each) for each in damages],
    )
