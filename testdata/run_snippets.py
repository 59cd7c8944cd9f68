"""Runs each kind of Python lines that depickle prints with an output, in this Python: run_snippets.py DEPICKLE"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")

import peft
import torch
import transformers

CASES = Path(__file__).resolve().parent / "cases"
IDS = torch.tensor([[1, 5, 9, 2]])


def run(*arguments: str | Path, **given: Any) -> dict[str, Any]:
    """Runs a job and then its lines, with the variables that their comments ask for. Returns all variables."""
    shutil.rmtree("OUTPUT", ignore_errors=True)
    done = subprocess.run([DEPICKLE, *arguments, "-o", "OUTPUT", "--json"], check=True, capture_output=True)
    snippet = json.loads(done.stdout)["plan"]["snippet"]
    assert snippet, f"{arguments} prints no lines"
    exec(snippet, given)
    return given


def expect_same(model: torch.nn.Module, trained: torch.nn.Module) -> None:
    torch.testing.assert_close(model.eval()(input_ids=IDS)[0], trained.eval()(input_ids=IDS)[0], atol=1e-5, rtol=0)


def adapted(auto: Any, *, grow: int = 0, labels: int = 2, **lora: Any) -> peft.PeftModel:
    base = auto.from_pretrained(CASES / "lora/merge-plain/base", num_labels=labels)
    if grow:
        base.resize_token_embeddings(base.config.vocab_size + grow)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **lora))


def check_adapter(auto: Any, **options: Any) -> None:
    """Every job on one adapter, as Trainer saves it and in its full state, has to give back the model that was trained."""
    trained = adapted(auto, **options)
    for name, parameter in trained.named_parameters():
        if "modules_to_save" in name:
            parameter.data += 1
    shutil.rmtree("run", ignore_errors=True)
    transformers.Trainer(trained, transformers.TrainingArguments("run", use_cpu=True)).save_model("run")
    torch.save(trained.state_dict(), "state.pt")

    def other_factors() -> peft.PeftModel:
        model = adapted(auto, **options)
        model.load_state_dict({name: t for name, t in trained.state_dict().items() if "lora_" not in name}, strict=False)
        return model

    for source in (["run"], ["state.pt", "run/adapter_config.json"]):
        expect_same(run("lora", "extract", *source, "--names", "peft")["model"], trained)
        expect_same(run("lora", "extract", *source, model=other_factors())["model"], trained)
    expect_same(run("convert", "run")["model"], trained)
    expect_same(run("lora", "merge", CASES / "lora/merge-plain/base", "run")["model"], trained)
    torch.save(other_factors().state_dict(), "other.pt")
    expect_same(run("lora", "load", "other.pt", "run", model=adapted(auto, **options))["model"], trained)


def main() -> None:
    causal = transformers.AutoModelForCausalLM
    check_adapter(causal, task_type="CAUSAL_LM")
    check_adapter(causal, grow=3, modules_to_save=["norm"])
    check_adapter(causal, task_type="CAUSAL_LM", trainable_token_indices=[5])
    check_adapter(transformers.AutoModelForSequenceClassification, task_type="SEQ_CLS", labels=3)

    unnamed = CASES / "lora/merge-plain"
    run("lora", "extract", unnamed / "adapter", "--names", "peft", base=causal.from_pretrained(unnamed / "base"))
    for case in ("field/stop-token", "field/multimodal-stored-names", "architectures/bart-grown", "architectures/vit"):
        run("lora", "merge", CASES / case / "base", CASES / case / "adapter")
    assert run("lora", "extract", CASES / "dialects/kohya/style.safetensors")["state_dict"]
    for shards in ([], ["--max-shard-size", "1KB"]):
        assert run("convert", CASES / "lora/extract/model.pt", *shards)["state_dict"]
    print("every snippet ran")


if __name__ == "__main__":
    DEPICKLE = Path(sys.argv[1]).resolve()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
