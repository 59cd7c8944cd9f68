"""GPT-2 as nanoGPT saves it, and what transformers makes of a folder.

python nanogpt.py save ORIGINAL FILE
python nanogpt.py compare ORIGINAL CONVERTED PROMPT TOKENS
"""

import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def save(original: str, path: str) -> None:
    """nanoGPT has nn.Linear where GPT-2 has Conv1D, ties its head, and trains under torch.compile."""
    model = AutoModelForCausalLM.from_pretrained(original)
    state = {
        "_orig_mod." + name: tensor.t().contiguous() if ".h." in name and tensor.dim() == 2 else tensor
        for name, tensor in model.state_dict().items()
    }
    sizes = {name: getattr(model.config, name) for name in ("n_layer", "n_head", "n_embd", "vocab_size")}
    arguments = sizes | {"block_size": model.config.n_positions, "bias": True, "dropout": 0.0}
    optimizer = torch.optim.AdamW(model.parameters()).state_dict()
    run = {"init_from": "gpt2", "dataset": "openwebtext", "compile": True}
    saved = {"model": state, "optimizer": optimizer, "model_args": arguments, "iter_num": 0, "best_val_loss": torch.tensor(3.1)}
    torch.save(saved | {"config": run}, path)


def answer(folder: str, prompt: str, tokens: int, **settings: str) -> tuple[Any, str]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **settings)
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    written = model.generate(ids, do_sample=False, max_new_tokens=tokens)
    return model(written).logits, tokenizer.decode(written[0, ids.shape[1] :])


def compare(original: str, converted: str, prompt: str, tokens: str) -> None:
    with torch.no_grad():
        # nanoGPT runs these weights with nn.GELU(), where OpenAI's config has the tanh form.
        wanted, wanted_text = answer(original, prompt, int(tokens), activation_function="gelu")
        logits, text = answer(converted, prompt, int(tokens))
    print(json.dumps({"original": wanted_text, "converted": text, "difference": (logits - wanted).abs().max().item()}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
