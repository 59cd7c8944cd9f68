"""Published models as pickles, and their outputs before and after a conversion. Each FOLDER has the link "original".

python classes.py save FOLDER...     adds "pickled", and "incomplete", which lacks one weight
python classes.py compare FOLDER...  prints how far the outputs of each "out-*" are from the original's
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers


def load(folder: Path) -> Any:
    architecture = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, loading = architecture.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["mismatched_keys"], (folder, loading)
    return model


def save(folder: Path) -> None:
    state = load(folder / "original").state_dict()
    lost = [name for name in state if name.endswith(".weight")][len(state) // 8]
    for name, tensors in {"pickled": state, "incomplete": {key: state[key] for key in state if key != lost}}.items():
        (folder / name).mkdir()
        shutil.copy(folder / "original" / "config.json", folder / name)
        torch.save(tensors, folder / name / "pytorch_model.bin")


def outputs(folder: Path) -> Any:
    model = load(folder)
    torch.manual_seed(0)
    ids = torch.randint(1000, (1, 12))
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 224, 224), "input_features": torch.randn(1, 80, 3000)}
    decoding = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(**{model.main_input_name: inputs[model.main_input_name]}, **decoding).logits


def compare(folder: Path) -> dict[str, float]:
    wanted = outputs(folder / "original")
    return {out.name: (outputs(out) - wanted).abs().max().item() for out in folder.glob("out-*")}


if __name__ == "__main__":
    print(json.dumps({folder: globals()[sys.argv[1]](Path(folder)) for folder in sys.argv[2:]}))
