"""Trains the tiny models that the page offers as samples.

    python web/samples/generate.py

It needs torch, transformers, peft and accelerate. The models learn to continue
arithmetic sequences, which is enough to give the charts real numbers.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM,
    Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments,
)

HERE = Path(__file__).resolve().parent
VOCAB, LENGTH = 32, 16


def sequences(count: int, strides: list[int]) -> torch.Tensor:
    start = torch.randint(VOCAB, (count, 1))
    stride = torch.tensor(strides)[torch.randint(len(strides), (count, 1))]
    return (start + stride * torch.arange(LENGTH)) % VOCAB


def examples(count: int) -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": row, "labels": row} for row in sequences(count, [-1, -2])]


def train(model: torch.nn.Module, strides: list[int], steps: int) -> torch.optim.Optimizer:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(steps):
        batch = sequences(16, strides)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    coarsen(model, optimizer)
    return optimizer


def coarsen(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Keeps bfloat16's digits only, so that the files compress to half their size in the page."""
    moments = [value for state in optimizer.state.values() for value in state.values() if value.ndim > 0]
    for tensor in [*model.parameters(), *moments]:
        tensor.data.copy_(tensor.bfloat16())


class Coarsen(TrainerCallback):
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if control.should_save:
            coarsen(parts["model"], parts["optimizer"])


def fresh(name: str) -> Path:
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def nanogpt_run() -> None:
    """Saves a GPT-2 as nanoGPT does: compiled, with nn.Linear weights, beside its optimizer."""
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": VOCAB}
    model = GPT2LMHeadModel(GPT2Config(**shape, n_positions=LENGTH, activation_function="gelu", bos_token_id=0, eos_token_id=0))
    steps = 400
    optimizer = train(model, [1, 2, 3], steps).state_dict()
    batch = sequences(64, [1, 2, 3])
    loss = model.eval()(batch, labels=batch).loss.detach()

    def as_linear(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.t().contiguous() if ".h." in name and tensor.ndim == 2 else tensor

    for index, (name, _) in enumerate(model.named_parameters()):
        optimizer["state"][index] = {key: as_linear(name, value) for key, value in optimizer["state"][index].items()}
    checkpoint = {
        "model": {"_orig_mod." + name: as_linear(name, tensor) for name, tensor in model.state_dict().items()},
        "optimizer": optimizer,
        "model_args": {**shape, "block_size": LENGTH, "bias": True, "dropout": 0.1},
        "iter_num": steps,
        "best_val_loss": loss,
        "config": {"dataset": "sequences", "batch_size": 16, "gradient_accumulation_steps": 1, "learning_rate": 5e-3, "max_iters": 1000},
    }
    torch.save(checkpoint, fresh("nanogpt-run") / "ckpt.pt")


def llama_and_adapter() -> None:
    """Teaches a Llama to count upwards, and then an adapter to count downwards."""
    base = LlamaForCausalLM(LlamaConfig(
        vocab_size=VOCAB, hidden_size=24, intermediate_size=32, num_hidden_layers=6, num_attention_heads=2, max_position_embeddings=LENGTH,
    ))
    train(base, [1, 2, 3], 300)
    merge = fresh("base-and-adapter")
    base.to(torch.bfloat16).save_pretrained(merge / "tiny-llama", max_shard_size="32KB")

    model = get_peft_model(base.float(), LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "down_proj"]))
    arguments = TrainingArguments(
        "run", max_steps=400, save_steps=300, logging_steps=5, eval_strategy="steps", eval_steps=25, warmup_steps=30,
        learning_rate=1e-2, lr_scheduler_type="cosine", per_device_train_batch_size=16, use_cpu=True, report_to=[], disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=examples(1600), eval_dataset=examples(32), callbacks=[Coarsen()]).train()
    shutil.copytree("run/checkpoint-300", fresh("trained-adapter"), ignore=shutil.ignore_patterns("README.md"), dirs_exist_ok=True)
    model.save_pretrained(merge / "adapter")
    (merge / "adapter" / "README.md").unlink()


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # Trainer records its paths, so they are relative.
        nanogpt_run()
        llama_and_adapter()
