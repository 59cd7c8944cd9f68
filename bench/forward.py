"""Run a model with transformers: python forward.py run|score INPUT OUTPUT_FOLDER

It prints the seconds of loading and doing the job, and then those of doing it again.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2LMHeadModel, LlamaForCausalLM, Qwen3ForCausalLM

PROMPT, NEW_TOKENS = 8, 128  # as in rows.go


def run(model: Any, ids: torch.Tensor) -> dict[str, Any]:
    written = model.generate(ids[:, :PROMPT], max_new_tokens=NEW_TOKENS, do_sample=False)
    return {"output_ids": written[0, PROMPT:].tolist()}


def score(model: Any, ids: torch.Tensor) -> dict[str, Any]:
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0]
    return {"logprobs": (-torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none")).tolist()}


@torch.inference_mode()
def main(name: str, source: Path, out: Path) -> None:
    job, ids = {"run": run, "score": score}[name], torch.tensor([json.loads((source / "ids.json").read_text())])
    family: Any = {"gpt2": GPT2LMHeadModel, "llama": LlamaForCausalLM, "qwen3": Qwen3ForCausalLM}[source.name.split("-")[0]]
    start = time.perf_counter()
    model = family.from_pretrained(source / "model", dtype=torch.float32)
    result = job(model, ids)
    loaded = time.perf_counter()
    job(model, ids)
    print(loaded - start, time.perf_counter() - loaded)
    (out / "report.json").write_text(json.dumps({name: result}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
