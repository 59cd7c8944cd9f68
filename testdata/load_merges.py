"""Merges every case that has logits, and loads the result in this Python's transformers: load_merges.py DEPICKLE"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")

import torch
import transformers
from safetensors.torch import load_file

TOLERANCE = 1e-5


def merges() -> Iterator[tuple[Path, list[str], str]]:
    """The folder, the arguments and the file of logits of each merge that has one."""
    for path in sorted(Path(__file__).parent.glob("cases/*/*/expected.json")):
        case = json.loads(path.read_text())
        if case.get("job") == "lora-merge" and "logits" in case:
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in case.get("options", {}).items()]
            yield path.parent, ["lora", "merge", *case["inputs"], *flags, "-o", "OUT"], case["logits"]
        for step in case.get("steps", []):
            if step["run"][:2] == ["lora", "merge"] and "logits" in step:
                yield path.parent, step["run"], step["logits"]


def error(folder: Path, reference: Path) -> float:
    """The largest difference from the adapted model's logits."""
    config = json.loads((folder / "config.json").read_text())
    architecture = getattr(transformers, config.get("architectures", ["AutoModelForCausalLM"])[0])
    model, info = architecture.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    inputs = load_file(reference)
    want = inputs.pop("logits")
    if model.config.is_encoder_decoder and "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return float((model(**inputs).logits.detach() - want).abs().max())


def main(depickle: Path) -> int:
    errors, failed = [], 0
    for case, arguments, logits in merges():
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "out")
            subprocess.run([depickle, *(out if a == "OUT" else a for a in arguments)], cwd=case, check=True, capture_output=True)
            if not (out / "config.json").exists():
                continue
            try:
                found = error(out, case / logits)
                assert found <= TOLERANCE, f"the logits are off by {found:.2g}"
                errors.append(found)
            except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as problem:
                print(f"{case.parent.name}/{case.name}: {problem!r:.300}")
                failed += 1
    print(f"transformers {transformers.__version__}: {len(errors)} within {max(errors):.1e}, {failed} failed")
    return min(failed, 1)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
