"""Tiny models of every family and setting that the forward pass implements, with what transformers and PEFT compute.

Keys of expected.json: `ids`; `logprobs`, of each id but the first; `greedy`, the tokens that follow the first `prompt` ids;
`windowed`, the log-probabilities in windows of `window` tokens; and under `base` the same without the adapter.
logits.safetensors holds the logits after each id.
"""

import copy
import json
from typing import Any

import common
import torch
from common import VOCAB, Case, Family
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

LENGTH, PROMPT, WINDOW = 26, 9, 8
LLAMA = {
    "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
    "max_position_embeddings": 32, "head_dim": 8,
}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "n_inner": 20}
SMALL_THETA = {"rope_theta": 30.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 2.0, **SMALL_THETA}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
GEMMA = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 5, "rope_parameters": {
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 200.0},
}}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}

SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", {"n_inner": None}),
    "gpt2-gelu-untied": ("gpt2", {"activation_function": "gelu", "tie_word_embeddings": False, "layer_norm_epsilon": 0.1}),
    "gpt2-relu-unscaled": ("gpt2", {"activation_function": "relu", "scale_attn_weights": False}),
    "gpt2-scaled-by-layer": ("gpt2", {"activation_function": "quick_gelu", "scale_attn_by_inverse_layer_idx": True}),
    "llama-grouped": ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6, "rms_norm_eps": 0.1}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "hidden_act": "relu2"}),
    "rope-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}),
    "rope-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}),
    "rope-llama3": ("llama", {"rope_parameters": {
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0, **SMALL_THETA,
    }}),
    "rope-yarn": ("qwen2", {"rope_parameters": YARN}),
    "rope-yarn-tuned": ("qwen2", {"rope_parameters": {
        **YARN, "beta_fast": 2.0, "beta_slow": 0.3, "truncate": False, "mscale": 3.0, "mscale_all_dim": 0.5,
    }}),
    "mistral-sliding": ("mistral", {"sliding_window": 5}),
    "qwen2-late-sliding": ("qwen2", {**SLIDING, "max_window_layers": 1}),
    "qwen3-layer-types": ("qwen3", {**SLIDING, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 12}),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3-sliding": ("phi3", {"sliding_window": 5}),
    "phi3-longrope": ("phi3", {
        "max_position_embeddings": 128, "original_max_position_embeddings": 32, "rope_parameters": {
            "rope_type": "longrope", "rope_theta": 30.0, "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.5, 2.0], "long_factor": [4.0, 5.0, 6.0],
        },
    }),
    "smollm3": ("smollm3", {**SLIDING, "no_rope_layer_interval": 2}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [0]}),
}
EVERY_LINEAR = {"target_modules": "all-linear"}
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "lora-on-bf16": ("llama", EVERY_LINEAR),
    "dora": ("qwen2", {**EVERY_LINEAR, "use_dora": True}),
    "lora-on-phi3": ("phi3", EVERY_LINEAR),
    "dora-conv1d": ("gpt2", {**EVERY_LINEAR, "use_dora": True, "fan_in_fan_out": True}),
    "lora-embedding-and-head": ("llama", {"target_modules": ["embed_tokens", "lm_head", "k_proj"], "modules_to_save": ["norm"]}),
}


def build(model_type: str, **settings: Any) -> nn.Module:
    sizes = GPT2 if model_type == "gpt2" else LLAMA
    ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None, "vocab_size": VOCAB}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**sizes, **ids, **copy.deepcopy(settings)}))


def shake(model: nn.Module) -> nn.Module:
    """Moves every trainable parameter, so that no bias is zero and no norm is one."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


def save(model: Any, case: Case, dtype: torch.dtype = torch.float32) -> None:
    """Leaves the model in float32, with the values that were stored."""
    copy.deepcopy(model).to(dtype).save_pretrained(case.path("model"))
    case.path("model/generation_config.json").unlink()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype).float()


@torch.no_grad()
def logits_of(model: nn.Module, ids: list[int]) -> Tensor:
    return model(input_ids=torch.tensor([ids])).logits[0]


def logprobs_of(model: nn.Module, ids: list[int]) -> list[float]:
    logprobs = logits_of(model, ids[:-1]).log_softmax(-1)
    return [round(logprobs[i, token].item(), 6) for i, token in enumerate(ids[1:])]


def results(model: nn.Module, ids: list[int]) -> dict[str, Any]:
    written = ids[:PROMPT]
    while len(written) < LENGTH:
        written.append(int(logits_of(model, written)[-1].argmax()))
    windowed = logprobs_of(model, ids[: WINDOW + 1])
    while len(windowed) < len(ids) - 1:
        end = min(len(windowed) + WINDOW // 2, len(ids) - 1)
        windowed += logprobs_of(model, ids[end - WINDOW : end + 1])[len(windowed) - end :]
    return {"logprobs": logprobs_of(model, ids), "greedy": written[PROMPT:], "windowed": windowed}


def expect(case: Case, about: str, model: Any, ids: list[int] | None = None) -> None:
    ids = ids or torch.randint(VOCAB, (LENGTH,)).tolist()
    expected = {"about": about, "inputs": ["model"], "ids": ids, "prompt": PROMPT, "window": WINDOW, **results(model, ids)}
    if hasattr(model, "peft_config"):
        with model.disable_adapter():
            expected |= {"inputs": ["model", "adapter"], "base": results(model, ids)}
    common.save_safetensors({"logits": logits_of(model, ids)}, case.path("logits.safetensors"))
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    case.path("expected.json").write_text("{\n" + lines + "\n}\n")


def older_config(case: Case) -> None:
    model = shake(build("qwen2", **SLIDING, max_window_layers=1, rope_parameters=YARN))
    save(model, case)
    path = case.path("model/config.json")
    config = json.loads(path.read_text())
    scaling = config.pop("rope_parameters")
    del config["layer_types"], config["head_dim"]
    config["rope_theta"], scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    common.write_json(path, {**config, "rope_scaling": scaling})
    expect(case, "A config with the keys of transformers 4.", AutoModelForCausalLM.from_pretrained(case.path("model")))


def older_gemma(case: Case) -> None:
    save(shake(build("gemma3_text", **GEMMA)), case)
    path = case.path("model/config.json")
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in ("rope_parameters", "layer_types")}
    older = {"rope_theta": 200.0, "rope_local_base_freq": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    common.write_json(path, {**config, **older, "sliding_window_pattern": 2})
    expect(case, "A Gemma 3 with the keys of transformers 4.", AutoModelForCausalLM.from_pretrained(case.path("model")))


def stacked_experts(case: Case) -> None:
    model = shake(build("qwen3_moe", **EXPERTS))
    save(model, case)
    common.save_safetensors(model.state_dict(), case.path("model/model.safetensors"))
    expect(case, "Experts as a state dict of transformers 5 has them, stacked in one tensor.", model)


def penalized(case: Case) -> None:
    model: Any = shake(build("llama"))
    save(model, case)
    ids = torch.randint(VOCAB, (LENGTH,)).tolist()
    expect(case, "`penalized` are the greedy tokens with a repetition penalty of 1.7.", model, ids)
    written = model.generate(torch.tensor([ids[:PROMPT]]), max_length=LENGTH, do_sample=False, repetition_penalty=1.7)
    path = case.path("expected.json")
    path.write_text(path.read_text().removesuffix("\n}\n") + f',\n "penalized": {written[0, PROMPT:].tolist()}\n}}\n')


def repeats(rows: int) -> Tensor:
    """Three random tokens over and over, which only attention by position predicts."""
    return torch.randint(VOCAB, (rows, 3)).repeat(1, 9)[:, :LENGTH]


def trained(case: Case, model_type: str, **settings: Any) -> None:
    model = build(model_type, **settings).eval()

    def loss(model: nn.Module) -> Tensor:
        ids = repeats(32)
        return model(input_ids=ids, labels=ids).loss

    common.train(model, 600, loss, torch.optim.AdamW(model.parameters(), lr=0.01))
    save(model, case)
    expect(case, "Trained to repeat three tokens.", model, [3, 17, 8] * 8 + [3, 17])


def generate(family: Family) -> None:
    for name, (model_type, settings) in SETTINGS.items():
        case, model = family(name), shake(build(model_type, **settings))
        save(model, case)
        expect(case, f"A {model_type} with {settings}.", model)

    for name, model_type, dtype in (("f16", "gpt2", torch.float16), ("bf16", "qwen3", torch.bfloat16)):
        case, model = family(name), shake(build(model_type))
        save(model, case, dtype)
        expect(case, f"A {model_type} stored in {name}, and run in float32.", model)

    case = family("long")
    model = shake(build("mistral", sliding_window=130, max_position_embeddings=700))
    save(model, case)
    expect(case, "More tokens than attention, a product or a prompt takes at once.", model, torch.randint(VOCAB, (600,)).tolist())

    for name, (model_type, settings) in ADAPTERS.items():
        case, model = family(name), shake(build(model_type))
        save(model, case, torch.bfloat16 if "bf16" in name else torch.float32)
        model.name_or_path = "model"
        adapted = shake(common.with_lora(model, lora_alpha=3, **settings))
        common.save_adapter(adapted, case.path("adapter"), save_embedding_layers=False)
        expect(case, f"A {model_type} with an adapter of {settings}, which PEFT ran unmerged.", adapted)

    older_config(family("older-config"))
    older_gemma(family("gemma3-older-config"))
    stacked_experts(family("qwen3-moe-stacked"))
    penalized(family("penalized"))
    trained(family("trained-gpt2"), "gpt2", n_embd=24, n_head=2)
    trained(family("trained-llama"), "llama", num_key_value_heads=2, rope_parameters={"rope_type": "default", "rope_theta": 100.0})
