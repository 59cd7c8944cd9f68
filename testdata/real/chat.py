"""Prints, as JSON, a chat model's greedy answers to two messages in a row, and its loss on them: python chat.py FOLDER"""

import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MESSAGES = ["What is the capital of France?", "And what is 12 + 30, s'il vous plaît?"]


@torch.no_grad()
def talk(folder: str) -> dict[str, Any]:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    messages: list[dict[str, str]] = []
    prompts, surprises = [], []
    for message in MESSAGES:
        messages.append({"role": "user", "content": message})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        written = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0, len(prompt):]
        messages.append({"role": "assistant", "content": tokenizer.decode(written, skip_special_tokens=True)})
        prompts.append(prompt)

        ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False))
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        surprises.append(torch.nn.functional.cross_entropy(logits, ids[len(prompt):], reduction="none"))
    return {"messages": messages, "prompts": prompts, "loss": torch.cat(surprises).mean().item()}


if __name__ == "__main__":
    print(json.dumps(talk(sys.argv[1])))
