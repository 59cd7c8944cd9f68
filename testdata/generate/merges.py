"""Merges beyond the plain ones: ties, vocabularies, layouts, variants and refusals, with peft as the authority."""

import copy
import json
from collections.abc import Callable
from typing import Any

import peft
import torch
from common import VOCAB, Case, Family, State, llama, save_adapter, save_safetensors, tokens, with_lora, write_json
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, GPT2Config, GPT2LMHeadModel, PreTrainedModel, T5Config, T5ForConditionalGeneration
from transformers.pytorch_utils import Conv1D

EXACT = {"atol": 1e-6, "rtol": 1e-5}


def shaken(model: nn.Module) -> Any:
    """Moves every trainable parameter, as training would. peft unfreezes the original of another adapter's saved module."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "original_module" not in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def small(**overrides: Any) -> PreTrainedModel:
    return llama(layers=1, **overrides)


def gpt2() -> GPT2LMHeadModel:
    config = GPT2Config(vocab_size=VOCAB, n_positions=8, n_embd=4, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return shaken(GPT2LMHeadModel(config))


def layers(**modules: nn.Module) -> nn.Module:
    return nn.ModuleDict(modules)


def save_base(case: Case, base: nn.Module, **options: Any) -> str:
    if not isinstance(base, PreTrainedModel):
        case.save(base.state_dict(), "base.pt")
        return "base.pt"
    base.save_pretrained(case.path("base"), **options)
    case.path("base/generation_config.json").unlink(missing_ok=True)
    return "base"


def edit(case: Case, name: str, **changes: Any) -> None:
    write_json(case.path(name), json.loads(case.path(name).read_text()) | changes)


def unshared(model: peft.PeftModel) -> peft.PeftModel:
    """A copy in which nothing is tied."""
    model = copy.deepcopy(model)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.detach().clone()))
    return model


def merged(case: Case, model: peft.PeftModel, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """merge_and_unload(), which is right only once nothing is tied. For a language model, its logits prove it."""
    plain = unshared(model).to(dtype).merge_and_unload()
    if isinstance(plain, PreTrainedModel) and plain.dtype == torch.float32 and dtype is None:
        ids = tokens(2, vocab=plain.config.vocab_size)
        logits = model(input_ids=ids).logits
        torch.testing.assert_close(plain(input_ids=ids).logits, logits, atol=1e-5, rtol=0)
        save_safetensors({"input_ids": ids, "logits": logits}, case.path("logits.safetensors"))
    return dict(plain.state_dict())


def expect(case: Case, about: str, inputs: list[str], state: State, **fields: Any) -> None:
    save_safetensors(state, case.path("merged.safetensors"))
    dtype = next(iter(state.values())).dtype
    tolerance = EXACT if dtype == torch.float32 else {"atol": 1e-5, "rtol": torch.finfo(dtype).eps}
    logits = "logits.safetensors" if case.path("logits.safetensors").exists() else None
    case.expect(about, "lora-merge", inputs, reference="merged.safetensors", tolerance=tolerance, logits=logits, **fields)


def merge(case: Case, about: str, base: nn.Module, *, grow: int = 0, tied: bool | None = None, shard: str = "1GB", **lora: Any) -> None:
    """`tied` is what the merged model's config has to say, and `grow` adds tokens before training."""
    source = save_base(case, base, max_shard_size=shard)
    config: dict[str, Any] = {} if tied is None else {"tie_word_embeddings": tied}
    if grow:
        base.resize_token_embeddings(VOCAB + grow, mean_resizing=False)
        config["vocab_size"] = VOCAB + grow
    model = shaken(with_lora(base, **lora))
    save_adapter(model, case.path("adapter"), save_embedding_layers=True if grow else "auto")
    state = merged(case, model)
    if tied:
        del state["lm_head.weight"]
    expect(case, about, [source, "adapter"], state, config=config or None)


def refuse(case: Case, about: str, base: nn.Module, config: peft.PeftConfig, mention: str, change: Callable[[Any], Any] | None = None) -> None:
    source = save_base(case, base)
    if change:
        change(base)
    save_adapter(shaken(peft.get_peft_model(base, config)), case.path("adapter"))
    case.expect(about, "lora-merge", [source, "adapter"], error_mentions=[mention])


def ties(new: Family) -> None:
    def base() -> PreTrainedModel:
        return small(tie_word_embeddings=True)

    merge(new("tied-untouched"), "The tie stays when neither side changes.", base(), tied=True)
    merge(new("tied-head"), "The head gets its own weight; the embedding is unchanged.", base(), tied=False, target_modules=["lm_head", "q_proj"])
    merge(new("tied-embedding"), "The head keeps the old embedding.", base(), tied=False, target_modules=["embed_tokens"])
    merge(new("tied-both"), "Each side gets its own update.", base(), tied=False, target_modules=["embed_tokens", "lm_head"])
    merge(new("tied-saved-head"), "modules_to_save copies the head.", base(), tied=False, modules_to_save=["lm_head"])
    merge(new("tied-saved-embedding"), "modules_to_save copies the embedding.", base(), tied=False, modules_to_save=["embed_tokens"])
    merge(new("tied-ensured"), "ensure_weight_tying trains one copy for both.", base(), tied=True, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    merge(new("tied-gpt2"), "Conv1D layers and a Linear head under one fan_in_fan_out.", gpt2(), tied=False, target_modules=["c_proj", "lm_head"])
    merge(new("grown"), "Three new tokens; the adapter holds the embedding and the head.", small(), grow=3)
    merge(new("grown-saved"), "New tokens, trained through modules_to_save.", small(), grow=3, modules_to_save=["embed_tokens", "lm_head"])
    merge(new("grown-tied"), "New tokens in a tied model, which stays tied.", base(), grow=3, tied=True)
    merge(new("grown-tied-embedding"), "The head is the grown embedding without its update.", base(), grow=3, tied=False, target_modules=["embed_tokens"])
    merge(new("grown-tied-head"), "The embedding is the grown head without its update.", base(), grow=3, tied=False, target_modules=["lm_head"])
    merge(new("grown-tied-saved"), "The head is the grown embedding before training.", base(), grow=3, tied=False, modules_to_save=["embed_tokens"])


def variants(new: Family) -> None:
    def convolutions() -> nn.Module:
        return layers(line=nn.Conv1d(2, 3, 3), plane=nn.Conv2d(2, 3, (3, 2)), point=nn.Conv2d(3, 3, 1), space=nn.Conv3d(2, 3, 2))

    everything = ["line", "plane", "point", "space"]
    merge(new("sharded-base"), "The base is in several files.", small(), shard="1KB")
    merge(new("f16"), "A float16 base.", small().half())
    merge(new("f64"), "A float64 base stays float64.", small().double(), modules_to_save=["lm_head"])
    merge(new("rank-look-ahead"), "A rank pattern that only Python can match.", small(), rank_pattern={"(?!q)._proj": 3})
    merge(new("dora-bf16"), "DoRA into bfloat16.", small().bfloat16(), use_dora=True)
    merge(new("dora-conv1d"), "DoRA scales the columns of a Conv1D weight.", gpt2(), tied=True, use_dora=True, target_modules=["c_attn", "c_proj"])
    merge(new("dora-embedding"), "DoRA scales the columns of an embedding.", small(), use_dora=True, use_rslora=True, target_modules=["embed_tokens"])
    merge(new("convolutions"), "One, two and three dimensions.", convolutions(), target_modules=everything)
    merge(new("dora-convolutions"), "DoRA scales each output channel.", convolutions(), use_dora=True, target_modules=everything)
    merge(new("lora-bias"), "B's bias is scaled and added to the layer's.", small(attention_bias=True), lora_bias=True)
    merge(new("pattern-order"), "The first pattern that matches wins.", small(), use_rslora=True,
          rank_pattern={".*_proj": 3, "v_proj": 4}, alpha_pattern={"(q|k)_proj": 0.5, "proj": 7, "self_attn.q_proj": 9})
    merge(new("some-layers"), "layers_to_transform and exclude_modules.", llama(), layers_to_transform=[1], exclude_modules=["v_proj"])

    case, base = new("bf16-to-f32"), small().bfloat16()
    source, model = save_base(case, base), shaken(with_lora(base))
    save_adapter(model, case.path("adapter"))
    expect(case, "--dtype f32 rounds nothing.", [source, "adapter"], merged(case, model, torch.float32), options={"dtype": "f32"}, config={"dtype": "float32"})


def classifiers(new: Family) -> None:
    for name, tied, targets in (("classifier", False, ["q_proj"]), ("classifier-tied", True, ["embed_tokens"])):
        case = new(name)
        source = save_base(case, small(tie_word_embeddings=tied, pad_token_id=0))
        base = AutoModelForSequenceClassification.from_pretrained(case.path(source), num_labels=3)
        base.name_or_path = ""
        model = shaken(with_lora(base, task_type="SEQ_CLS", target_modules=targets))
        save_adapter(model, case.path("adapter"))
        config = {"architectures": [type(base).__name__], "id2label": base.config.id2label, "label2id": base.config.label2id}
        expect(case, "A language model as the base of a classifier.", [source, "adapter"], merged(case, model), config=config)


def layouts(new: Family) -> None:
    merge(case := new("square-conv1d"), "peft overrides a fan_in_fan_out that is wrongly off.", gpt2(), tied=True, target_modules=["attn.c_proj"])
    edit(case, "adapter/adapter_config.json", fan_in_fan_out=False)
    merge(case := new("square-linear"), "peft overrides a fan_in_fan_out that is wrongly on.", small(attention_bias=True), target_modules=["q_proj"])
    edit(case, "adapter/adapter_config.json", fan_in_fan_out=True)
    merge(new("square-custom"), "Only fan_in_fan_out tells that this layer is a Conv1D.", layers(mix=Conv1D(4, 4)), target_modules=["mix"])
    mixed = layers(wide=Conv1D(6, 4), narrow=nn.Linear(6, 4), mix=Conv1D(4, 4))
    merge(case := new("square-undecided"), "Both layouts occur, so the user has to say.", mixed, target_modules=["mix"])
    edit(case, "expected.json", options={"layout": "conv1d"})

    merge(case := new("prefix"), "GPT-2 as the hub stores it, without `transformer.`.", gpt2(), tied=False, target_modules=["c_attn", "lm_head"])
    stored = case.path("base/model.safetensors")
    save_safetensors({key.removeprefix("transformer."): value for key, value in load_file(stored).items()}, stored)
    edit(case, "expected.json", options={"rename": "transformer.="})

    def as_linear(state: State) -> dict[str, Tensor]:
        return {key: value.T if ".c_" in key and value.ndim == 2 else value for key, value in state.items()}

    case, base = new("nanogpt-base"), gpt2()
    case.save({"model": as_linear(base.state_dict())}, "ckpt.pt")
    model = shaken(with_lora(base, target_modules=["c_attn", "c_proj"]))
    save_adapter(model, case.path("adapter"))
    state = as_linear(merged(case, model))
    case.path("logits.safetensors").unlink()
    expect(case, "An adapter for Conv1D layers, and the same weights in nn.Linear layout.", ["ckpt.pt", "adapter"], state)


def single_states(new: Family) -> None:
    case, model = new("single"), shaken(with_lora(small(attention_bias=True), bias="lora_only", modules_to_save=["lm_head"]))
    case.save({"model": model.state_dict(), "step": 8}, "state.pt")
    expect(case, "Base and adapter in one state, with alpha from the user.", ["state.pt"], merged(case, model), options={"alpha": 6})

    for name, base, lora, config in (
        ("single-tied", small(tie_word_embeddings=True), {"target_modules": ["lm_head"]}, {"tie_word_embeddings": False}),
        ("single-pissa", small(), {"init_lora_weights": "pissa"}, None),
    ):
        case, model = new(name), shaken(with_lora(base, **lora))
        case.save(model.state_dict(), "run/state.pt")
        model.peft_config["default"].save_pretrained(case.path("run"))
        base.config.save_pretrained(case.path("run"))
        expect(case, "One state, with both configs beside it.", ["run"], merged(case, model), config=config)

    case, model = new("single-several"), with_lora(small(), modules_to_save=["lm_head"])
    model.add_adapter("poems", peft.LoraConfig(r=3, lora_alpha=9, target_modules=["q_proj", "up_proj"], modules_to_save=["model.norm"]))
    shaken(model).set_adapter("poems")
    case.save(shaken(model).state_dict(), "state.pt")
    model.delete_adapter("default")
    model.base_model.model.lm_head = model.base_model.model.lm_head.original_module
    expect(case, "The second of two adapters.", ["state.pt"], merged(case, model), options={"adapter": "poems", "alpha": 9})


def refusals(new: Family) -> None:
    def lora(**options: Any) -> peft.LoraConfig:
        return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], **options})

    refuse(new("refuse-ia3"), "Another method.", small(), peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]), "ia3")
    refuse(new("refuse-adalora"), "Another method with lora_ names.", small(), peft.AdaLoraConfig(init_r=2, total_step=9, target_modules=["q_proj"]), "adalora")
    refuse(new("refuse-pissa"), "PiSSA changed the base before training.", small(), lora(init_lora_weights="pissa"), "pissa")
    refuse(new("refuse-groups"), "peft cannot merge these either.", layers(conv=nn.Conv2d(4, 4, 3, groups=2)), lora(target_modules=["conv"]), "group")
    refuse(new("refuse-attention"), "peft 0.18 adds out_proj's update twice.", layers(attn=nn.MultiheadAttention(4, 2)), lora(target_modules=["attn"]), "multiheadattention")
    refuse(new("refuse-grown"), "New tokens, and no weights for the head.", small(), lora(target_modules=["embed_tokens"]), "vocabulary",
           lambda base: base.resize_token_embeddings(VOCAB + 3, mean_resizing=False))
    t5 = T5Config(vocab_size=VOCAB, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2, relative_attention_num_buckets=4)
    refuse(new("refuse-untying"), "T5 scales its output only while it is tied.", T5ForConditionalGeneration(t5), lora(target_modules=["lm_head"]), "tied")


def generate(new: Family) -> None:
    for cases in (ties, variants, classifiers, layouts, single_states, refusals):
        cases(new)
