"""nanoGPT runs whose exports have to turn text into ids. `encodes.json` has a text with the ids that training saw."""

import dataclasses
import pickle

import tiktoken
import torch
from common import Case, Family, rezip, write_json
from gpt2 import GPTConfig, LinearGPT, karpathy

TEXT = "The naïve café ,\nopen  at 9 ."


def characters(case: Case) -> None:
    stoi = {character: i for i, character in enumerate(sorted(set(TEXT)))}
    karpathy(case, "A character model, with its table in a data folder.", GPTConfig(vocab_size=len(stoi)), bias=False, compiled=False)
    meta = {"vocab_size": len(stoi), "itos": dict(enumerate(stoi)), "stoi": stoi}
    case.path("data/meta.pkl").write_bytes(pickle.dumps(meta))

    write_json(case.path("encodes.json"), {TEXT: [stoi[character] for character in TEXT]})


def padded(case: Case) -> None:
    """GPT-2's vocabulary, padded as nanoGPT pads it."""
    size = GPTConfig(vocab_size=50304, block_size=2048, n_layer=1, n_head=1, n_embd=2)
    model = LinearGPT(size, gelu="none")
    for embedding in (model.transformer.wte, model.transformer.wpe):
        torch.nn.init.zeros_(embedding.weight)  # so that the file packs well
    arguments = {**dataclasses.asdict(size), "bias": True, "dropout": 0.0}
    rezip(case.save({"model": model.state_dict(), "model_args": arguments, "iter_num": 0}, "ckpt.pt"), deflate=True)
    write_json(case.path("encodes.json"), {TEXT: tiktoken.get_encoding("r50k_base").encode(TEXT)})


def generate(new: Family) -> None:
    characters(new("characters"))
    padded(new("padded"))
