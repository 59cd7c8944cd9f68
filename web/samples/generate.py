"""Trains the tiny models that the page offers as samples.

    python web/samples/generate.py

It needs torch, transformers, peft and accelerate, and takes a few minutes on one core.
The models learn the tales of tales.py, one character at a time.
"""

import os
import pickle
import random
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tales import tales
from tokenizers import Tokenizer, decoders, models
from transformers import (
    GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast,
    Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments,
)

HERE = Path(__file__).resolve().parent
# More than the tales have, so that whatever a visitor types in English has ids.
CHARACTERS = "\n !\"',-.:;?" + string.digits + string.ascii_letters
IDS = {character: number for number, character in enumerate(CHARACTERS)}
LENGTH, BATCH, RATE = 64, 16, 1e-2


def encode(text: str) -> torch.Tensor:
    return torch.tensor([IDS[character] for character in text])


def excerpts(ids: torch.Tensor, count: int) -> torch.Tensor:
    return ids[torch.randint(len(ids) - LENGTH, (count, 1)) + torch.arange(LENGTH)]


def examples(count: int) -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": row, "labels": row} for row in excerpts(encode(tales(count, share_in_woods=1)), count)]


def train(model: torch.nn.Module, text: str, steps: int) -> torch.optim.Optimizer:
    optimizer, ids = torch.optim.AdamW(model.parameters(), lr=RATE), encode(text)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=steps + 1, pct_start=0.1, cycle_momentum=False)
    for _ in range(steps):
        batch = excerpts(ids, BATCH)
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    coarsen(model, optimizer)
    return optimizer


def coarsen(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Leaves few distinct values, so that the files compress well in the page: 64 steps for a matrix, powers of two for a moment."""
    for weight in model.parameters():
        if weight.requires_grad and weight.ndim == 2:
            step = 2 ** (weight.data.abs().max() / 32).log2().round()
            weight.data = (weight.data / step).round() * step + 0  # Adding 0 turns -0 into 0.
    for state in optimizer.state.values():
        for moment in state["exp_avg"], state["exp_avg_sq"]:
            moment.copy_(moment.sign() * 2 ** moment.abs().log2().round())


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
    shape = {"n_layer": 3, "n_head": 4, "n_embd": 32, "vocab_size": len(IDS)}
    model = GPT2LMHeadModel(GPT2Config(
        **shape, n_positions=LENGTH, activation_function="gelu", bos_token_id=0, eos_token_id=0, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0,
    ))
    steps = 4000
    optimizer = train(model, tales(4000, share_in_woods=0.5), steps).state_dict()
    batch = excerpts(encode(tales(100, share_in_woods=0.5)), 64)
    loss = model.eval()(batch, labels=batch).loss.detach()

    def as_linear(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.t().contiguous() if ".h." in name and tensor.ndim == 2 else tensor

    for index, (name, _) in enumerate(model.named_parameters()):
        optimizer["state"][index] = {key: as_linear(name, value) for key, value in optimizer["state"][index].items()}
    checkpoint = {
        "model": {"_orig_mod." + name: as_linear(name, tensor) for name, tensor in model.state_dict().items()},
        "optimizer": optimizer,
        "model_args": {**shape, "block_size": LENGTH, "bias": True, "dropout": 0.0},
        "iter_num": steps,
        "best_val_loss": loss,
        "config": {"dataset": "tales", "batch_size": BATCH, "gradient_accumulation_steps": 1, "learning_rate": RATE, "max_iters": 5000},
    }
    folder = fresh("nanogpt-run")
    torch.save(checkpoint, folder / "ckpt.pt")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(IDS), "itos": dict(enumerate(CHARACTERS)), "stoi": IDS}))


def save_tokenizer(folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE(IDS, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def llama_and_adapter() -> None:
    """Teaches a Llama tales that are mostly set in a town, and then an adapter to set them in the woods."""
    base = LlamaForCausalLM(LlamaConfig(
        vocab_size=len(IDS), hidden_size=24, intermediate_size=32, num_hidden_layers=6, num_attention_heads=2,
        max_position_embeddings=LENGTH, bos_token_id=None, eos_token_id=None,
    ))
    train(base, tales(4000, share_in_woods=0.05), 1800)
    merge = fresh("base-and-adapter")
    base.to(torch.bfloat16).save_pretrained(merge / "tiny-llama", max_shard_size="36KB")
    save_tokenizer(merge / "tiny-llama")

    model = get_peft_model(base.float(), LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "down_proj"]))
    arguments = TrainingArguments(
        "run", max_steps=400, save_steps=300, logging_steps=5, eval_strategy="steps", eval_steps=25, warmup_steps=30,
        learning_rate=RATE, lr_scheduler_type="cosine", per_device_train_batch_size=BATCH, use_cpu=True, report_to=[], disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=examples(1600), eval_dataset=examples(32), callbacks=[Coarsen()]).train()
    shutil.copytree("run/checkpoint-300", fresh("trained-adapter"), ignore=shutil.ignore_patterns("README.md"), dirs_exist_ok=True)
    model.save_pretrained(merge / "adapter")
    (merge / "adapter" / "README.md").unlink()


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # Trainer records its paths, so they are relative.
        nanogpt_run()
        llama_and_adapter()
