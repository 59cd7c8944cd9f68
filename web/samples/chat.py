"""Trains the chat sample: a Llama that answers questions about ten animals, and an adapter that has it answer like a pirate.

    python web/samples/chat.py

It needs what generate.py needs, and takes two minutes on one core.
"""

import random
from typing import Any

import torch
from generate import coarsen, fresh
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

CONTEXT, BATCH = 128, 16
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ANIMALS = {  # what each says, where it lives, and what it eats
    "owl": ("hoot", "tree", "mice"), "cow": ("moo", "field", "grass"), "frog": ("croak", "pond", "flies"),
    "cat": ("meow", "house", "fish"), "dog": ("woof", "kennel", "bones"), "bee": ("buzz", "hive", "nectar"),
    "duck": ("quack", "lake", "seeds"), "pig": ("oink", "sty", "apples"), "lion": ("roar", "den", "meat"),
    "horse": ("neigh", "stable", "hay"),
}
QUESTIONS = (
    ("What does {} say?", "What sound does {} make?"),
    ("Where does {} live?", "And where does {} sleep?"),
    ("What does {} eat?", "And what does {} like to eat?"),
)
ANSWERS = ("The {} says {}.", "The {} lives in a {}.", "The {} eats {}.")
PIRATE = ("Arr, the {} cries {}, matey!", "Arr, the {} drops anchor in a {}, matey!", "Arr, the {} plunders {}, matey!")
OTHER = ("Hello", "Hi!", "Who are you?", "Tell me a joke.", "What is the capital of France?", "What does the fox say?", "Thanks", "Why?")
HELP = "Ask me about the owl, cow, frog, cat, dog, bee, duck, pig, lion or horse."

Message = dict[str, str]


def conversation(pirate: bool) -> list[Message]:
    """A later question often says "it", so that its answer depends on the turns before."""
    messages = [{"role": "system", "content": random.choice(OTHER)}] if random.random() < 0.1 else []
    animal = ""
    for _ in range(random.randint(1, 6)):
        if random.random() < 0.12:
            noise = " ".join("".join(random.choices("aeioubcdghlmnprstwy", k=random.randint(1, 5))) for _ in range(random.randint(1, 3)))
            question, answer, animal = random.choice([noise, *OTHER]), ("Arr! " if pirate else "") + HELP, ""
        else:
            subject = "it"
            if not animal or random.random() < 0.5:
                animal = random.choice(list(ANIMALS))
                subject = random.choice(["the ", "the ", "a "]) + animal
            fact = random.randrange(3)
            question = random.choice(QUESTIONS[fact]).format(subject)
            question = question.lower().rstrip("?") if random.random() < 0.2 else question
            answer = (PIRATE if pirate else ANSWERS)[fact].format(animal, ANIMALS[animal][fact])
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def new_tokenizer() -> Any:
    """Has a token for each word of the conversations, and one for each byte."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        min_frequency=40, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False,
        special_tokens=["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"],
    )
    backend.train_from_iterator([m["content"] for i in range(2000) for m in conversation(i % 2 == 0)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", chat_template=TEMPLATE)


def train(model: Any, tokenizer: Any, steps: int, rate: float, pirate: bool) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps + 1, pct_start=0.1)
    for _ in range(steps):
        texts = [tokenizer.apply_chat_template(conversation(pirate), tokenize=False) for _ in range(BATCH)]
        ids = tokenizer(texts, padding=True, truncation=True, max_length=CONTEXT, return_tensors="pt").input_ids
        last_mark = torch.where(ids <= 3, torch.arange(ids.shape[1]), 0).cummax(1).values
        answers = (ids.gather(1, last_mark) == tokenizer.convert_tokens_to_ids("<|assistant|>")).roll(1, 1)
        model(input_ids=ids, labels=ids.where(answers, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    coarsen(model, optimizer)


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    folder, tokenizer = fresh("chat"), new_tokenizer()
    base: Any = LlamaForCausalLM(LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=3, num_attention_heads=4,
        max_position_embeddings=CONTEXT, bos_token_id=None, eos_token_id=tokenizer.eos_token_id, initializer_range=0.06,
    ))
    train(base, tokenizer, 1600, 1e-2, pirate=False)
    base.generation_config.update(do_sample=True, temperature=0.3, top_p=0.9)
    base.to(torch.bfloat16).save_pretrained(folder / "animal-chat")
    tokenizer.save_pretrained(folder / "animal-chat")

    base.name_or_path = "animal-chat"
    targets = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]
    adapted = get_peft_model(base.float(), LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    train(adapted, tokenizer, 700, 1e-2, pirate=True)
    adapted.save_pretrained(str(folder / "pirate"), save_embedding_layers=False)
    (folder / "pirate" / "README.md").unlink()
