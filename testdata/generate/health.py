"""Optimizer state as other trainers keep it, with the true name of every parameter.

Beside sway's verdict, `findings` lists the code of every warning, error and check that cannot be made.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import lightning_runs
import torch
from common import Case, Family, adamw, llama, run_trainer, save_adapter, save_safetensors, train, with_lora, write_json
from ghost import judge, param_row
from gpt2 import GPTConfig, LinearGPT, next_token_loss
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from transformers import GPT2Config, GPT2LMHeadModel, OPTConfig, OPTForCausalLM

Optimizer = torch.optim.Optimizer
STEPS = 50


class Blocks(nn.Module):
    """A network whose layers are called blocks and whose state dict has buffers among the parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(nn.ModuleDict({"fc": nn.Linear(3, 3, bias=False), "norm": nn.BatchNorm1d(3)}) for _ in range(3)))
        self.head = nn.Linear(3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block["norm"](block["fc"](x)).tanh()
        return self.head(x)


def regression_loss(model: nn.Module) -> torch.Tensor:
    x = torch.randn(8, 3)
    return (model(x) - x[:, :1]).square().mean()


def two_groups(model: nn.Module) -> Optimizer:
    """Matrices decay and vectors do not, so the ids leave the model's order."""
    matrices, vectors = [p for p in model.parameters() if p.dim() > 1], [p for p in model.parameters() if p.dim() == 1]
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=0.02, betas=(0.9, 0.95))


def rows(model: nn.Module, optimizer: Optimizer, spell: Callable[[str], str] = str) -> list[dict[str, Any]]:
    names = {p: name for name, p in model.named_parameters()}
    ordered = enumerate(p for group in optimizer.param_groups for p in group["params"])
    found = [param_row(i, optimizer.state[p]) | {"name": spell(names[p])} for i, p in ordered if p in optimizer.state]
    return [{key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()} for row in found]


def as_saved(name: str) -> str:
    """How PEFT spells a parameter in adapter_model.safetensors."""
    return name.replace(".modules_to_save.default", "").replace(".default", "").replace("magnitude_vector.weight", "magnitude_vector")


def expect(case: Case, about: str, inputs: list[str], findings: Iterable[str] = (), **ghost: Any) -> None:
    case.expect(about, "ghost", inputs, ghost=ghost, findings=sorted(findings))


def dlm(case: Case, about: str, model: Any, optimizer: Optimizer, findings: Iterable[str] = (), /, step: int = STEPS, **ghost: Any) -> None:
    save_adapter(model, case.path("adapter"), save_embedding_layers=False)
    case.save({"optimizer_state_dict": optimizer.state_dict(), "global_step": step}, "adapter/training_state.pt")
    recorded = "param_names" in optimizer.param_groups[0]
    named = {"naming": "recorded" if recorded else "inferred", "per_param": rows(model, optimizer, str if recorded else as_saved)}
    expect(case, about, ["adapter"], findings, **judge(case.path("adapter")) | named | ghost)


def adapters(new: Family) -> None:
    case, model = new("param-names"), with_lora(llama())
    optimizer = train(model, STEPS, optimizer=torch.optim.AdamW([(n, p) for n, p in model.named_parameters() if p.requires_grad], lr=0.02))
    dlm(case, "The optimizer was given named parameters.", model, optimizer)

    case, model = new("all-linear-dora"), with_lora(llama(), target_modules="all-linear", use_dora=True)
    dlm(case, "safetensors sorts the names, so the model's order has to be rebuilt.", model, train(model, STEPS))

    case = new("key-value-query")
    config = OPTConfig(vocab_size=24, hidden_size=8, ffn_dim=12, num_hidden_layers=2, num_attention_heads=2, word_embed_proj_dim=8, init_std=0.2)
    model = with_lora(OPTForCausalLM(config))
    dlm(case, "OPT defines v_proj before q_proj, and their shapes are equal.", model, train(model, STEPS))

    case, model = new("saved-embedding"), with_lora(llama(3), modules_to_save=["embed_tokens", "lm_head"])
    dlm(case, "A saved embedding takes id 0, which shifts sway's layers but not ours.", model, train(model, STEPS), ["layers-shifted"])

    case, model = new("lora-plus"), with_lora(llama())
    groups = [{"params": [p for n, p in model.named_parameters() if part in n], "lr": lr} for part, lr in (("lora_A", 0.005), ("lora_B", 0.04))]
    dlm(case, "Every A is in one group and every B in another.", model, train(model, STEPS, optimizer=torch.optim.AdamW(groups)), ["layers-shifted"])

    case, model = new("frozen-base-listed"), with_lora(llama())
    optimizer = train(model, STEPS, optimizer=torch.optim.AdamW(model.parameters(), lr=0.02))
    dlm(case, "The optimizer lists the frozen base weights too.", model, optimizer, ["layers-shifted", "no-state"])

    case, model = new("never-trained"), with_lora(llama())
    optimizer = adamw(model)
    model.base_model.model.model.layers[0].self_attn.v_proj.requires_grad_(False)
    dlm(case, "One module never got a gradient.", model, train(model, STEPS, optimizer=optimizer), ["layers-not-mapped", "no-state"])

    case, model = new("late-start"), with_lora(llama())
    optimizer = adamw(model)
    late = model.base_model.model.model.layers[1].self_attn.q_proj.lora_B.requires_grad_(False)
    train(model, 10, optimizer=optimizer)
    late.requires_grad_(True)
    dlm(case, "One parameter joined after 10 steps.", model, train(model, STEPS - 10, optimizer=optimizer), ["steps-differ"])

    case, model = new("optimizer-reset"), with_lora(llama())
    dlm(case, "The trainer counts 500 steps and the optimizer 50.", model, train(model, STEPS), ["steps-disagree"], step=500)

    case, model = new("faults"), with_lora(llama(3))
    optimizer = train(model, STEPS)
    states = list(optimizer.state.values())
    states[1]["exp_avg"][0, 0] = math.nan
    states[6]["exp_avg_sq"][0, 0] = math.inf
    states[11]["exp_avg"].zero_(), states[11]["exp_avg_sq"].zero_()
    dlm(case, "NaN, Inf and zeros were written into three parameters.", model, optimizer, ["moments-inf", "moments-nan", "moments-zero"])


def other_optimizers(new: Family) -> None:
    case, model = new("sgd"), with_lora(llama())
    optimizer = train(model, STEPS, optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1, momentum=0.9))
    dlm(case, "SGD has no second moment.", model, optimizer, ["no-second-moment", "steps-not-compared"], optimizer="SGD")

    for kind, make in {"Adafactor": torch.optim.Adafactor, "Adagrad": torch.optim.Adagrad, "Adadelta": torch.optim.Adadelta, "Muon": torch.optim.Muon}.items():
        case, model = new(f"{kind.lower()}-dead-layer"), nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(2, 1, bias=False))
        model[0].weight.register_hook(torch.zeros_like)
        optimizer = train(model, STEPS, regression_loss, make(model.parameters()))
        case.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": STEPS}, "ckpt.pt")
        expect(case, "The first layer's gradient is always zero.", ["ckpt.pt"], ["moments-zero", "no-second-moment", *["steps-not-compared"] * (kind == "Muon")],
               verdict="WARN", optimizer=kind, per_param=[{"name": "0.weight", "fault": "zero"}, {"name": "1.weight"}])

    # bitsandbytes cannot step on a CPU, so this one is an imitation.
    case, model = new("eight-bit"), with_lora(llama())
    optimizer = train(model, STEPS)
    for state in optimizer.state.values():
        for slot, moment in (("1", state.pop("exp_avg")), ("2", state.pop("exp_avg_sq"))):
            codes, peak = torch.linspace(-1, 1, 256), moment.abs().max()
            state |= {f"state{slot}": torch.bucketize(moment / peak, codes).byte(), f"qmap{slot}": codes, f"absmax{slot}": peak[None]}
    dlm(case, "AdamW's moments, quantized into the keys that bitsandbytes uses.", model, optimizer, ["no-second-moment"], optimizer="8-bit")


def lightning(case: Case) -> None:
    module = lightning_runs.Module(adamw, Blocks)
    trainer = lightning_runs.fit(module, max_epochs=STEPS // lightning_runs.BATCHES)
    trainer.save_checkpoint(case.path("last.ckpt"))
    expect(case, "Lightning, with .blocks.N. layers and BatchNorm buffers.", ["last.ckpt"], ["layers-not-mapped"], verdict="PASS",
           layout="Lightning", global_step=STEPS, epoch=trainer.current_epoch, per_param=rows(module, trainer.optimizers[0]))


def other_trainers(new: Family) -> None:
    case, model = new("nanogpt"), LinearGPT(GPTConfig(block_size=8, vocab_size=24, n_layer=2, n_head=2, n_embd=4))
    optimizer, loss = train(model, STEPS, next_token_loss, two_groups(model)), next_token_loss(model).detach()
    case.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "model_args": {}, "iter_num": STEPS, "best_val_loss": loss}, "ckpt.pt")
    expect(case, "Two groups, .h.N. layers, a tied head and masks among the weights.", ["ckpt.pt"], ["layers-not-mapped"], verdict="PASS",
           layout="nanoGPT", global_step=STEPS, best_val_loss=loss.item(), per_param=rows(model, optimizer))

    case, model = new("bare-optimizer"), Blocks()
    optimizer = train(model, STEPS, regression_loss)
    case.save(optimizer.state_dict(), "optimizer.pt")
    expect(case, "Only optimizer.pt, so its own count stands for global_step.", ["optimizer.pt"], ["layers-not-mapped", "names-unknown", "steps-not-compared"],
           verdict="PASS", global_step=STEPS, naming="none", per_param=[{k: v for k, v in row.items() if k != "name"} for row in rows(model, optimizer)])

    case, model = new("twinkle-by-name"), with_lora(llama())
    optimizer = train(model, STEPS)
    save_adapter(model, case.path("checkpoint"))
    as_dlm = case.save({"optimizer_state_dict": optimizer.state_dict(), "global_step": STEPS}, "checkpoint/training_state.pt")
    sway = judge(case.path("checkpoint"))["sway"]
    as_dlm.unlink()
    case.save(get_optimizer_state_dict(model, optimizer), "checkpoint/optimizer.pt")
    write_json(case.path("checkpoint/trainer_state.json"), {"cur_step": 2 * STEPS, "gradient_accumulation_steps": 2, "consumed_train_samples": 4 * STEPS})
    expect(case, "State keyed by name, as FSDP saves it; cur_step counts micro-batches.", ["checkpoint"],
           verdict=sway["verdict"].replace("FAIL", "WARN"), layout="twinkle", global_step=STEPS, naming="recorded", per_param=rows(model, optimizer))

    small = GPT2Config(vocab_size=24, n_positions=8, n_embd=4, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    for name, model in (("full-llama", llama()), ("full-gpt2", GPT2LMHeadModel(small))):
        case, optimizer = new(name), train(model, 5, optimizer=two_groups(model))
        save_safetensors(dict(model.named_parameters()), case.path("run/model.safetensors"))
        case.save(optimizer.state_dict(), "run/optimizer.pt")
        expect(case, "Full weights in safetensors and two groups.", ["run"], ["layers-not-mapped", "steps-not-compared"], verdict="FAIL", per_param=rows(model, optimizer))

    case = new("trainer-nan-history")
    model = with_lora(llama())
    model.base_model.model.lm_head.weight.data[0, 0] = math.nan
    folder, _ = run_trainer(case, model, 3, 2, 1)
    expect(case, "Trainer logged NaN, which is not valid JSON.", [folder], ["history-non-finite", "moments-nan", "weights-nan"], verdict="FAIL")


def generate(new: Family) -> None:
    adapters(new)
    lightning(new("lightning"))
    other_optimizers(new)
    other_trainers(new)
