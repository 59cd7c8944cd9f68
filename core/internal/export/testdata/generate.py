"""Writes a tiny model of each family, with what llama.cpp's own converter makes of it: python generate.py LLAMA_CPP_CHECKOUT

Beside each model, converted.json has that file's settings, and each tensor's shape, type and SHA-256.
"""

import hashlib
import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")

COMMON = {
    "vocab_size": 24,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {"n_inner": 64, "n_ctx": 32, "max_position_embeddings": 32},
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 8,
        "max_position_embeddings": 32768,
        "rope_parameters": {  # The converter takes the original context for 8192, whatever these say.
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 4.0,
            "original_max_position_embeddings": 8192,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    },
    "mistral": {"sliding_window": None, "dtype": "bfloat16"},
    "qwen2": {
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "qwen3": {"head_dim": 8},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4, "norm_topk_prob": True},
    "gemma3_text": {"head_dim": 4, "query_pre_attn_scalar": 4, "sliding_window": 5, "num_hidden_layers": 6},
    "phi3": {"original_max_position_embeddings": 512},
    "smollm3": {"num_hidden_layers": 4},
}


def convert(folder: Path, architecture: str, dtype: torch.dtype) -> dict[str, Any]:
    file_type = gguf.LlamaFileType.MOSTLY_BF16 if dtype == torch.bfloat16 else gguf.LlamaFileType.ALL_F32
    with tempfile.TemporaryDirectory() as scratch:
        converter = conversion.get_model_class(architecture)(folder, file_type, Path(scratch, "model.gguf"), eager=True)
        converter.set_vocab = lambda: None  # It knows only the tokenizers of published models.
        converter.write()
        file = gguf.GGUFReader(Path(scratch, "model.gguf"))
        prefix = file.fields["general.architecture"].contents() + "."
        settings = {key: field.contents() for key, field in file.fields.items() if key.startswith((prefix, "general.arch", "general.file"))}
        tensors = {
            t.name: f"{t.shape.tolist()} {t.tensor_type.name} {hashlib.sha256(t.data.tobytes()).hexdigest()[:16]}" for t in file.tensors
        }
        divisors = [value for t in file.tensors if t.name == "rope_freqs.weight" for value in t.data.tolist()]
    return {"settings": settings, "tensors": tensors, "divisors": divisors}


for family, settings in FAMILIES.items():
    torch.manual_seed(0)
    folder = Path(__file__).parent / family
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if family == "qwen3_moe":  # A state dict has the experts stacked, and their gates fused with their up projections.
        torch.save(model.state_dict(), folder.parent / "qwen3_moe.pt")
    # The converter counts Gemma's tokens, to see whether the embedding is padded.
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": list(range(24))}, "added_tokens": []}))
    (folder / "converted.json").write_text(json.dumps(convert(folder, type(model).__name__, model.dtype), indent=1) + "\n")
    (folder / "tokenizer.json").unlink()

# For the browser's test: rows that are long enough for K-quants.
wide = {
    "hidden_size": 256,
    "intermediate_size": 32,
    "head_dim": 8,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
folder = Path(__file__).parent / "wide"
AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **COMMON | wide)).save_pretrained(folder)
shutil.copy(Path(__file__).parents[4] / "testdata/cases/letters/models/tokenizer.json", folder)
