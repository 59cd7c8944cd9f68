"""Write one of the benchmark's inputs with PyTorch: python inputs.py NAME PATH"""

import itertools
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import zero
from torch import Tensor, nn

LLAMA_1B = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True,
}


def adamw_state(parameters: list[Tensor], steps: int) -> dict[str, Any]:
    """Take steps on random gradients, holding one gradient at a time."""
    optimizer = torch.optim.AdamW(parameters)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
        for _ in range(steps):
            optimizer.step()
        parameter.grad = None
    return optimizer.state_dict()


def gpt2_model(layers: int, width: int, vocabulary: int, context: int) -> nn.Module:
    """The parameters of the nanoGPT family's GPT-2, which is built on nn.Linear."""

    def block() -> nn.Module:
        attention = nn.ModuleDict({"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)})
        mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})
        return nn.ModuleDict({"ln_1": nn.LayerNorm(width), "attn": attention, "ln_2": nn.LayerNorm(width), "mlp": mlp})

    return nn.ModuleDict({"transformer": nn.ModuleDict({
        "wte": nn.Embedding(vocabulary, width), "wpe": nn.Embedding(context, width),
        "h": nn.ModuleList(block() for _ in range(layers)), "ln_f": nn.LayerNorm(width),
    })})


def gpt2(path: Path, layers: int, width: int, vocabulary: int = 50304, training: bool = True) -> None:
    """A nano-gpt checkpoint. In training it has AdamW's state, and its head is a copy of the embedding."""
    model = gpt2_model(layers, width, vocabulary, context=1024)
    optimizer = adamw_state(list(model.parameters()), steps=1) if training else None
    state = model.state_dict()
    embedding = state["transformer.wte.weight"]
    state["lm_head.weight"] = embedding.clone() if training else embedding
    config = {"block_size": 1024, "vocab_size": vocabulary, "n_layer": layers, "n_head": width // 64, "n_embd": width}
    torch.save({"model_state_dict": state, "config": config, "step": 1, "optimizer_state_dict": optimizer}, path)


def plain(path: Path) -> None:
    """The state dict of a model of GPT-2's size that is of no known family, so that nothing in it changes."""
    layers = [nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12)]
    torch.save(nn.Sequential(nn.Embedding(52000, 768), *layers).state_dict(), path)


def five_epochs(path: Path) -> None:
    path.mkdir()
    for epoch in range(1, 6):
        plain(path / f"epoch_{epoch}.pt")


def many_steps(path: Path) -> None:
    """A long run of a tiny model, each step with its optimizer."""
    model = gpt2_model(layers=2, width=8, vocabulary=16, context=8)
    optimizer = adamw_state(list(model.parameters()), steps=1)
    path.mkdir()
    for step in range(1, 2001):
        torch.save({"model": model.state_dict(), "optimizer": optimizer, "step": step}, path / f"step_{step}.pt")


def many_tensors(path: Path) -> None:
    torch.save({f"layers.{number // 10}.part{number % 10}.weight": torch.rand(4, 4) for number in range(100_000)}, path)


def training_state(path: Path) -> None:
    """dlm's snapshot of a LoRA run on every linear layer of the 1B model. Rank 9 makes it 50 MB."""
    rank, steps = 9, 60
    layers = [(2048, 2048), (2048, 512), (2048, 512), (2048, 2048), (2048, 8192), (2048, 8192), (8192, 2048)] * 16
    factors = [torch.zeros(shape) for inputs, outputs in layers for shape in ((rank, inputs), (outputs, rank))]
    torch.save({"optimizer_state_dict": adamw_state(factors, steps), "global_step": steps, "epoch": 1.0}, path)


def llama_with_adapter(path: Path) -> None:
    """A bf16 model in the shape of Llama 3.2 1B, and a rank-16 adapter on all its linear layers."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16)
    model.save_pretrained(path / "base")
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    adapted = get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.02)
    adapted.save_pretrained(path / "adapter")


def meta_ranks(path: Path, ranks: int) -> None:
    """The same shape in Meta's format, cut as Llama 3 is. Meta saves a tied head as a copy of the embedding."""
    width, inner, layers = LLAMA_1B["hidden_size"], LLAMA_1B["intermediate_size"], LLAMA_1B["num_hidden_layers"]
    heads, key_heads, vocabulary = LLAMA_1B["num_attention_heads"], LLAMA_1B["num_key_value_heads"], LLAMA_1B["vocab_size"]
    keys = width // heads * key_heads
    shapes = {
        "attention.wq": (width // ranks, width), "attention.wk": (keys // ranks, width), "attention.wv": (keys // ranks, width),
        "attention.wo": (width, width // ranks), "feed_forward.w1": (inner // ranks, width),
        "feed_forward.w2": (width, inner // ranks), "feed_forward.w3": (inner // ranks, width),
    }
    norm = torch.rand(width, dtype=torch.bfloat16)
    path.mkdir()
    for rank in range(ranks):
        state = {"tok_embeddings.weight": torch.randn(vocabulary // ranks, width, dtype=torch.bfloat16)}
        for layer in range(layers):
            state |= {f"layers.{layer}.{name}.weight": torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
            state |= {f"layers.{layer}.{name}_norm.weight": norm.clone() for name in ("attention", "ffn")}
        state |= {"norm.weight": norm, "output.weight": state["tok_embeddings.weight"].clone()}
        torch.save(state, path / f"consolidated.{rank:02d}.pth")
    params = {"dim": width, "n_layers": layers, "n_heads": heads, "n_kv_heads": key_heads, "vocab_size": vocabulary}
    (path / "params.json").write_text(json.dumps(params | {"norm_eps": 1e-5, "rope_theta": 500000.0}))


def save_text(path: Path, tokens: list[tuple[str, int]]) -> None:
    (path / "text.txt").write_text("".join(text for text, _ in tokens))
    (path / "ids.json").write_text(json.dumps([number for _, number in tokens]))


def gpt2_and_text(path: Path) -> None:
    """GPT-2 124M as transformers saves it, and 512 words with their ids in its vocabulary."""
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config()).save_pretrained(path / "model")
    words = [(" the", 262), (" of", 286), (" and", 290), (" to", 284), (" a", 257), (" in", 287)]
    save_text(path, [("The", 464), *(words * 86)[:511]])


def llama_and_text(path: Path) -> None:
    """The bf16 model in the shape of Llama 3.2 1B, with a tokenizer of letters, and enough of them to fill a window."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16).save_pretrained(path / "model")
    letters = [(chr(ord("a") + number), number) for number in range(26)]
    save_tokenizer(path, dict(letters))
    save_text(path, (letters * 40)[:1025])


def qwen3_and_text(path: Path) -> None:
    """A bf16 model in the shape of Qwen3 0.6B. Its first tokens are letters, and the others spell their number."""
    from transformers import AutoModelForCausalLM, Qwen3Config

    config = Qwen3Config(
        hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path / "model")
    names = [chr(ord("a") + number) if number < 26 else f" {number}" for number in range(config.vocab_size)]
    save_tokenizer(path, {name: number for number, name in enumerate(names)})
    save_text(path, [(names[number], number) for number in range(8)])


def llama_and_words(path: Path) -> None:
    """The bf16 model in the shape of Llama 3.2 1B, with a byte-level tokenizer of as many tokens, and about as many merges."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**LLAMA_1B)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    words = ("".join(letters) for length in range(1, 5) for letters in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=length))
    tokens = list(itertools.islice(words, config.vocab_size))
    merges = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))][:280_000]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(path / "tokenizer.json"))


def save_tokenizer(path: Path, vocabulary: dict[str, int]) -> None:
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(path / "model" / "tokenizer.json"))


INPUTS: dict[str, Callable[[Path], None]] = {
    "gpt2-124m.pt": partial(gpt2, layers=12, width=768),
    "gpt2-1250m.pt": partial(gpt2, layers=38, width=1600),
    # A 4.3 GB embedding, and two 2 GB matrices to transpose.
    "gpt2-wide.pt": partial(gpt2, layers=1, width=11264, vocabulary=96000, training=False),
    "plain-500mb.pt": plain,
    "five-epochs": five_epochs,
    "many-steps": many_steps,
    "many-tensors.pt": many_tensors,
    "training_state.pt": training_state,
    "gpt2-and-text": gpt2_and_text,
    "llama-1b-and-text": llama_and_text,
    "llama-1b-and-words": llama_and_words,
    "qwen3-and-text": qwen3_and_text,
    "llama-1b": llama_with_adapter,
    "meta-1b": partial(meta_ranks, ranks=2),
    "zero3-1b": partial(zero.write_save, config=LLAMA_1B, ranks=8),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    INPUTS[sys.argv[1]](Path(sys.argv[2]))
