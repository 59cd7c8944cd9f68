"""Runs of transformers.Trainer on a model whose tokens are letters, with each checkpoint's loss on one text.

The tokenizer lies apart, and also fits the models of the family "forward". Keys of expected.json: `text`, and `losses` by checkpoint.
"""

import shutil
import string
from pathlib import Path
from typing import Any

import torch
from common import VOCAB, Case, Family, llama, tokens, with_lora, write_json
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

LETTERS = string.ascii_lowercase[:VOCAB]
STEPS = (5, 20, 80)
# Mostly the pattern that is trained, so that the loss falls at first and rises once the model is too sure of it.
TEXT = "adgjmpsbcfilakno"


def train(case: Case, model: Any) -> dict[str, Path]:
    arguments = TrainingArguments(
        output_dir="output", max_steps=STEPS[-1], save_steps=STEPS[0], logging_steps=STEPS[0], save_only_model=True, learning_rate=0.02,
        lr_scheduler_type="constant", use_cpu=True, report_to=[], disable_tqdm=True, remove_unused_columns=False,
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens(640, 16)]).train()
    unwanted = shutil.ignore_patterns("README.md", "training_args.bin", "generation_config.json")
    names = [f"checkpoint-{step}" for step in STEPS]
    folders = {name: Path(shutil.copytree(Path("output", name), case.path(f"run/{name}"), ignore=unwanted)) for name in names}
    shutil.rmtree("output")
    return folders


@torch.no_grad()
def expect(case: Case, about: str, inputs: list[str], loaded: dict[str, Any]) -> None:
    ids = torch.tensor([[LETTERS.index(letter) for letter in TEXT]])
    losses = {name: round(model.eval()(input_ids=ids, labels=ids).loss.item(), 6) for name, model in loaded.items()}
    write_json(case.path("expected.json"), {"about": about, "inputs": inputs, "text": TEXT, "losses": losses})


def generate(family: Family) -> None:
    ends = {"bos_token_id": None, "eos_token_id": None}
    case = family("models")
    loaded: dict[str, Any] = {name: LlamaForCausalLM.from_pretrained(path) for name, path in train(case, llama(1, **ends)).items()}
    expect(case, "Three checkpoints of a whole model.", ["run"], loaded)
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(case.path("tokenizer.json")))

    case = family("adapters")
    base = llama(1, **ends)
    base.save_pretrained(case.path("model"))
    case.path("model/generation_config.json").unlink()
    folders = train(case, with_lora(base, target_modules="all-linear"))
    loaded = {name: PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(case.path("model")), path) for name, path in folders.items()}
    expect(case, "Three checkpoints of an adapter, and their base.", ["model", "run"], loaded)
