"""Adapters for models other than a plain decoder: classifiers, encoders, encoder-decoders, vision and multimodal models.

Each is loaded from its saved base, as a user would. The reference is what transformers saves after peft has merged.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from common import VOCAB, Case, Family, fingerprints, save_adapter, save_safetensors, with_lora
from merges import EXACT, edit, save_base, shaken, unshared
from safetensors.torch import load_file

TEXT = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BODY = {"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = TEXT | BODY | {"max_position_embeddings": 12}
VISION = BODY | {"image_size": 2, "patch_size": 1}
SEQ2SEQ = TEXT | {"d_model": 4, "decoder_start_token_id": 1} | {
    f"{side}_{size}": value for side in ("encoder", "decoder") for size, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 6))
}
GROWN = VOCAB + 3


def t5() -> hf.PreTrainedModel:
    return hf.T5ForConditionalGeneration(hf.T5Config(**TEXT, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2, relative_attention_num_buckets=4))


def outputs(model: Any) -> torch.Tensor:
    ramp = torch.linspace(-1, 1, 16)
    inputs = {"input_ids": torch.arange(3, 11)[None], "input_features": ramp.view(1, 2, 8), "pixel_values": ramp[:12].view(1, 3, 2, 2)}
    name = model.main_input_name
    decoder = {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
    return model.eval()(**{name: inputs[name]}, **decoder).logits


def adapt(case: Case, base: hf.PreTrainedModel, targets: list[str], load: Any = None, *, labels: int = 0, grow: bool = False, **lora: Any) -> Any:
    """Saves the base, the adapter and, in run/, the full state beside both configs."""
    save_base(case, shaken(base))
    options = {"num_labels": labels, "ignore_mismatched_sizes": True} if labels else {}
    loaded = (load or type(base)).from_pretrained(case.path("base"), **options)
    loaded.name_or_path = ""
    if grow:
        loaded.resize_token_embeddings(GROWN, mean_resizing=False)
    model = shaken(with_lora(loaded, target_modules=targets, **lora))
    save_adapter(model, case.path("adapter"), save_embedding_layers=grow or "auto")
    case.save(model.state_dict(), "run/state.pt")
    for config in ("base/config.json", "adapter/adapter_config.json"):
        shutil.copy(case.path(config), case.path("run"))
    return model


def keep_only(case: Case, inputs: list[str]) -> list[str]:
    for folder in {"base", "adapter", "run"} - set(inputs):
        shutil.rmtree(case.path(folder))
    return inputs


def merge(case: Case, about: str, model: Any, inputs: tuple[str, ...] = ("base", "adapter"), *, untie: bool = False, **fields: Any) -> None:
    whole = inputs == ("run",)  # A full state has every tied name.
    want = outputs(model)
    plain = (unshared(model) if untie else model).merge_and_unload()
    if untie:
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
    with tempfile.TemporaryDirectory() as folder:
        fresh = type(plain)(plain.config)  # A loaded model would rename back only what it had been loaded with.
        fresh.load_state_dict(plain.state_dict())
        fresh.save_pretrained(folder)
        torch.testing.assert_close(outputs(type(plain).from_pretrained(folder)), want, atol=1e-5, rtol=0)
        state, saved = load_file(Path(folder, "model.safetensors")), json.loads(Path(folder, "config.json").read_text())
        save_safetensors(plain.state_dict() if whole else state, case.path("merged.safetensors"))
    config = {key: saved[key] for key in ("architectures", "id2label", "vocab_size", "tie_word_embeddings") if key in saved}
    case.expect(about, "lora-merge", keep_only(case, list(inputs)), reference="merged.safetensors", tolerance=EXACT, config=config, **fields)


def classifiers(new: Family) -> None:
    sequence, token, image = hf.AutoModelForSequenceClassification, hf.AutoModelForTokenClassification, hf.AutoModelForImageClassification

    def roberta() -> hf.PreTrainedModel:
        return hf.RobertaForMaskedLM(hf.RobertaConfig(**ENCODER))

    def distilbert() -> hf.PreTrainedModel:
        return hf.DistilBertForMaskedLM(hf.DistilBertConfig(**TEXT, dim=4, hidden_dim=6, n_layers=1, n_heads=2, max_position_embeddings=12))

    for name, about, base, targets, load, task in (
        ("roberta-sequence", "A head of two layers takes the place of lm_head.", roberta, ["query"], sequence, "SEQ_CLS"),
        ("roberta-token", "A label for each token.", roberta, ["query"], token, "TOKEN_CLS"),
        ("distilbert-sequence", "pre_classifier comes with the adapter.", distilbert, ["q_lin"], sequence, "SEQ_CLS"),
        ("bert-body", "A base without a head, and so without `bert.`.", lambda: hf.BertModel(hf.BertConfig(**ENCODER)), ["query"], sequence, "SEQ_CLS"),
        ("bert-relabelled", "A classifier for 2 labels is trained for 3.", lambda: hf.BertForSequenceClassification(hf.BertConfig(**ENCODER)), ["query"], sequence, "SEQ_CLS"),
        ("vit", "The layers are stored under other names, and only auto_mapping gives the task.", lambda: hf.ViTModel(hf.ViTConfig(**VISION)), ["q_proj", "o_proj", "fc2"], image, None),
    ):
        merge(case := new(name), about, adapt(case, base(), targets, load, labels=3, task_type=task, modules_to_save=["classifier"]))

    model = adapt(case := new("classifier-state"), roberta(), ["query"], sequence, labels=3, grow=True, task_type="SEQ_CLS")
    merge(case, "The config beside the state is the language model's, from before tokens were added.", model, ("run",))

    adapt(case := new("refuse-pooler"), hf.BertForMaskedLM(hf.BertConfig(**ENCODER)), ["query"], sequence, labels=3, task_type="SEQ_CLS")
    case.expect("The pooler was random, and is in no file.", "lora-merge", keep_only(case, ["base", "adapter"]), error_mentions=["bert.pooler.dense"])


def vocabularies(new: Family) -> None:
    def whisper() -> hf.PreTrainedModel:
        config = hf.WhisperConfig(**SEQ2SEQ, num_mel_bins=2, max_source_positions=4, max_target_positions=8, begin_suppress_tokens=None)
        return hf.WhisperForConditionalGeneration(config)

    def bert() -> hf.PreTrainedModel:
        return hf.BertForMaskedLM(hf.BertConfig(**ENCODER))

    merge(case := new("whisper-grown"), "The tied proj_out is not stored, and stays so.", adapt(case, whisper(), ["q_proj"], grow=True))
    merge(case := new("whisper-head"), "proj_out gets a weight of its own.", adapt(case, whisper(), ["proj_out"]), untie=True)
    merge(case := new("bert-grown"), "The head's bias is tied too.", adapt(case, bert(), ["query"], grow=True))
    merge(case := new("bert-biases"), "The adapter holds that bias under both names.", adapt(case, bert(), ["query"], bias="all"))
    merge(case := new("bert-embedding"), "Without the tie, the head needs its bias.", adapt(case, bert(), ["word_embeddings"]), untie=True)
    bart = hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ, max_position_embeddings=8))
    merge(case := new("bart-grown"), "No adapter holds final_logits_bias.", adapt(case, bart, ["q_proj"], grow=True))
    merge(case := new("t5-grown-state"), "Three embeddings, and the base's config.", adapt(case, t5(), ["q"], grow=True), ("run",))
    merge(case := new("t5-grown-from-state"), "The state gives its adapter and its new tokens.", adapt(case, t5(), ["q"], grow=True), ("base", "run"))
    edit(case, "expected.json", job="lora-merge-state")  # core/lora runs it, since the page would offer to compare these two.

    text = TEXT | BODY | {"model_type": "llama", "tie_word_embeddings": True}
    llava = hf.LlavaConfig(text_config=text, vision_config=VISION | {"model_type": "clip_vision_model"}, image_token_id=VOCAB, tie_word_embeddings=True)
    model = adapt(case := new("llava-embedding"), hf.LlavaForConditionalGeneration(llava), ["embed_tokens"])
    merge(case, "The head is stored with the language model.", model, untie=True, options={"rename": "model.language_model.=language_model.model."})


def extractions(new: Family) -> None:
    def extract(case: Case, about: str, model: Any, grown: bool) -> None:
        adapter = peft.get_peft_model_state_dict(model, save_embedding_layers=grown)
        case.expect(about, "lora-extract", keep_only(case, ["run"]), options={"names": "peft"}, tensors=fingerprints(adapter))

    extract(case := new("extract-t5-biases"), 'bias="all" trains relative_attention_bias.weight.', adapt(case, t5(), ["q"], bias="all"), False)
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(**ENCODER))
    extract(case := new("extract-grown"), "config.json shows that tokens were added.", adapt(case, llama, ["q_proj"], grow=True), True)


def omissions(new: Family) -> None:
    """Adapters that lack something which their config names. core/lora tests the warning."""
    moe = hf.Qwen2MoeConfig(**ENCODER, num_key_value_heads=2, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=4, shared_expert_intermediate_size=2)
    merge(case := new("fused-experts"), "up_proj matches no expert once they are fused.", adapt(case, hf.Qwen2MoeForCausalLM(moe), ["up_proj"]))

    adapt(case := new("unsaved-biases"), hf.LlamaForCausalLM(hf.LlamaConfig(**ENCODER, attention_bias=True)), ["q_proj"], bias="lora_only")
    reloaded = peft.PeftModel.from_pretrained(hf.LlamaForCausalLM.from_pretrained(case.path("base")), case.path("adapter"))
    merge(case, "peft 0.18 does not save the biases that lora_only trains.", reloaded)


def generate(new: Family) -> None:
    for cases in (classifiers, vocabularies, extractions, omissions):
        cases(new)
