"""Prints the folder of a model of the Hub, as JSON: python download.py NAME"""

import json
import os
import sys
from pathlib import Path

from huggingface_hub import constants, snapshot_download

WANTED = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]


def download(name: str) -> Path:
    """The Hub's cache holds links, and a browser is given files. Hard links are both, and take no space."""
    snapshot = Path(snapshot_download(name, allow_patterns=WANTED, ignore_patterns=["*/*"]))
    folder = Path(constants.HF_HOME, "depickle", snapshot.name, name.rpartition("/")[2])
    folder.mkdir(parents=True, exist_ok=True)
    for file in snapshot.iterdir():
        if file.is_file() and not (folder / file.name).exists():
            os.link(file.resolve(), folder / file.name)
    return folder


if __name__ == "__main__":
    print(json.dumps(str(download(sys.argv[1]))))
