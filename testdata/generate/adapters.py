"""Checking, extracting and loading beyond the plain cases: several adapters, variants and faults."""

from typing import Any

import peft
from common import Case, Family, State, fingerprints, save_adapter, save_safetensors, tokens, with_lora
from lora import summary
from merges import edit, gpt2, save_base, shaken, small


def saved(model: peft.PeftModel, name: str = "default") -> State:
    return peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)


def several(base: Any) -> peft.PeftModel:
    model = with_lora(base, modules_to_save=["lm_head"])
    model.add_adapter("poems", peft.LoraConfig(r=3, lora_alpha=9, target_modules=["q_proj", "up_proj"], modules_to_save=["model.norm"]))
    shaken(model).set_adapter("poems")
    return shaken(model)


def extract(case: Case, about: str, base: Any, adapt: Any, *, with_config: bool = False, **options: Any) -> None:
    """Keeps peft's own adapter_config.json, the base and the logits, to judge the extracted adapter by."""
    save_base(case, base)
    model, name, ids = adapt(base), options.get("adapter", "default"), tokens(2)
    case.save(model.state_dict(), "state.pt")
    model.peft_config[name].save_pretrained(case.folder)
    save_safetensors({"input_ids": ids, "logits": model(input_ids=ids).logits}, case.path("logits.safetensors"))
    adapter = saved(model, name)
    case.expect(about, "lora-extract", ["state.pt", "adapter_config.json"][: 1 + with_config], options={"names": "peft", **options},
                lora=summary(adapter), tensors=fingerprints(adapter), logits="logits.safetensors")


def fault(case: Case, about: str, state: State, *, ok: bool) -> None:
    save_safetensors(state, case.path("adapter/adapter_model.safetensors"))
    case.expect(about, "lora-verify", ["adapter"], lora=summary(state) | {"ok": ok})


def generate(new: Family) -> None:
    def tuned(**lora: Any) -> Any:
        return lambda base: shaken(with_lora(base, **lora))

    extract(new("extract-ranks"), "Ranks differ, and one c_proj of two is a target.", gpt2(),
            tuned(target_modules=["c_attn", "attn.c_proj"], rank_pattern={"c_proj": 3}), alpha=6)
    extract(new("extract-dora"), "DoRA on an embedding and a linear layer.", small(),
            tuned(use_dora=True, use_rslora=True, target_modules=["embed_tokens", "q_proj"]), alpha=6, rslora=True)
    extract(new("extract-config"), "Alpha, its pattern and the trained biases come from the config.", small(attention_bias=True),
            tuned(bias="all", alpha_pattern={"v_proj": 1}, modules_to_save=["lm_head"]), with_config=True)
    extract(new("extract-several"), "The second of two adapters.", small(), several, adapter="poems", alpha=9)

    case, model = new("load-several"), several(small())
    case.save(model.state_dict(), "state.pt")
    adapter = saved(several(small()), "poems")
    save_safetensors(adapter, case.path("adapter_model.safetensors"))
    peft.set_peft_model_state_dict(model, dict(adapter), "poems")
    case.expect("peft's names, into the second of two adapters.", "lora-load", ["state.pt", "adapter_model.safetensors"],
                options={"adapter": "poems", "strict": True}, tensors=fingerprints(model.state_dict()),
                lora={"ok": True, "matched": len(adapter), "missing": [], "unexpected": [], "mismatched": []})

    case, options = new("load-dora-bf16"), {"use_dora": True, "target_modules": ["embed_tokens", "q_proj"]}
    model, adapter = with_lora(small(), **options).bfloat16(), saved(tuned(**options)(small()))
    case.save(model.state_dict(), "state.pt")
    save_safetensors(adapter, case.path("adapter_model.safetensors"))
    peft.set_peft_model_state_dict(model, dict(adapter))
    case.expect("A float32 adapter takes the state's dtype.", "lora-load", ["state.pt", "adapter_model.safetensors"],
                tensors=fingerprints(model.state_dict()), lora={"ok": True, "matched": len(adapter), "missing": []})

    case, model, adapter = new("load-f64"), with_lora(small()).double(), saved(tuned()(small()))
    case.save(model.state_dict(), "state.pt")
    save_safetensors(adapter, case.path("adapter_model.safetensors"))
    peft.set_peft_model_state_dict(model, dict(adapter))
    case.expect("A float32 adapter into a float64 state.", "lora-load", ["state.pt", "adapter_model.safetensors"], tensors=fingerprints(model.state_dict()))

    case, model = new("verify-saved-nan"), tuned(modules_to_save=["lm_head"])(small())
    model.lm_head.modules_to_save["default"].weight.data[0, 0] = float("nan")
    save_adapter(model, case.path("adapter"))
    factors = {key: value for key, value in saved(model).items() if "lora_" in key}
    case.expect("The factors are sound, and the saved head is not.", "lora-verify", ["adapter"],
                lora=summary(factors) | {"ok": False, "bad": summary(saved(model))["bad"]})

    sound = saved(tuned()(small()))
    b = next(key for key in sound if "lora_B" in key)
    fault(new("verify-unpaired"), "An A without its B.", {key: value for key, value in sound.items() if key != b}, ok=False)
    fault(new("verify-ranks"), "A and B differ in rank.", {**sound, b: sound[b][:, :1]}, ok=False)
    fault(new("verify-flat"), "FSDP's flat shards.", {key: value.flatten() for key, value in sound.items()}, ok=False)
    fault(new("verify-empty"), "ZeRO-3's placeholders.", {key: value.new_empty(0) for key, value in sound.items()}, ok=False)
    fault(new("verify-untrained"), "B is zero, and an embedding's A.", saved(with_lora(small(), target_modules=["embed_tokens", "q_proj"])), ok=True)
    for name, change, ok in (("config-rank", {"r": 4}, False), ("alpha-zero", {"lora_alpha": 0}, True), ("untargeted", {"target_modules": ["q_proj"]}, False)):
        case, model = new(f"verify-{name}"), tuned()(small())
        save_adapter(model, case.path("adapter"))
        edit(case, "adapter/adapter_config.json", **change)
        case.expect(f"The config was changed to {change}.", "lora-verify", ["adapter"], lora=summary(saved(model)) | {"ok": ok})
