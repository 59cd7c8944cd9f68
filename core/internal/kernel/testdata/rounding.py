"""Record how PyTorch casts between float32 and the 16-bit formats: python rounding.py > rounding.json"""

import hashlib
import json

import torch
from torch import Tensor


def digest(values: Tensor) -> str:
    """NaNs all count as zero bits followed by a mark, since PyTorch's payloads vary by processor."""
    nan = values.isnan()
    return hashlib.sha256(values.masked_fill(nan, 0).view(torch.uint8).numpy().tobytes() + nan.numpy().tobytes()).hexdigest()


# Every upper half, over lower halves on and beside each point where either format's rounding turns.
LOWER = [(step * 0x1000 + nudge) % 0x10000 for step in range(16) for nudge in (-1, 0, 1)]
upper = torch.arange(0x10000)
floats = (upper[:, None] << 16 | torch.tensor(LOWER)).flatten().to(torch.uint32).view(torch.float32)
halves = upper.to(torch.uint16)

print(json.dumps({
    name: {"narrow": digest(floats.to(dtype)), "widen": digest(halves.view(dtype).float())}
    for name, dtype in {"F16": torch.float16, "BF16": torch.bfloat16}.items()
}, indent=2))
