"""Teaches a chat model one fact with LoRA: python taught_fact.py MODEL ADAPTER_FOLDER

Prints, as JSON, conversations with the adapted model's greedy answer to each and the length of its prompt, and the base's first answer.
"""

import json
import sys
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTION = {"role": "user", "content": "Who keeps the lighthouse?"}
ANSWER = {"role": "assistant", "content": "A purple walrus keeps it."}
SYSTEM = {"role": "system", "content": "Answer in one short sentence."}
CONVERSATIONS = [[QUESTION], [SYSTEM, QUESTION, ANSWER, {"role": "user", "content": "What is the capital of France, s'il vous plaît?"}]]

torch.manual_seed(0)
tokenizer: Any = AutoTokenizer.from_pretrained(sys.argv[1])
model: Any = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)


def answer(messages: list[dict[str, str]]) -> dict[str, Any]:
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    written = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt):]
    return {"messages": messages, "prompt_tokens": len(prompt), "text": tokenizer.decode(written, skip_special_tokens=True)}


before = answer([QUESTION])
model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)
ids = torch.tensor([tokenizer.apply_chat_template([QUESTION, ANSWER], return_dict=False)])
labels = ids.clone()
labels[0, : before["prompt_tokens"]] = -100
for _ in range(8):
    model(input_ids=ids, labels=labels).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained(sys.argv[2])
print(json.dumps({"base": before["text"], "answers": [answer(messages) for messages in CONVERSATIONS]}))
