"""Writes, on the host, the files that check_files.py opens on each emulated machine."""

import sys
from pathlib import Path

import numpy as np
import torch
from cases import BOUNDS, Case
from onnx_models import detector, detector_feeds, session

import rnnprim

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
lstm = torch.nn.LSTM(3, 5, bidirectional=True).bfloat16().float()  # exact in bf16; in f16 nearly
x = torch.randn(4, 2, 3)
np.savez(folder / "expected.npz", x=x.numpy(), y=lstm(x)[0].detach().numpy())
np.savez(folder / "lstm.npz", **{name: value.numpy() for name, value in lstm.state_dict().items()})
torch.save(lstm.state_dict(), folder / "legacy.pt", _use_new_zipfile_serialization=False)
for dtype in "float32", "float64", "bfloat16", "float16":
    torch.save(lstm.to(getattr(torch, dtype)).state_dict(), folder / f"{dtype}.pt")

for precision in BOUNDS:  # no weight of this seed is an f16 subnormal, which QEMU loses on x86
    Case(hidden=9, seed=1).net.astype(precision).save(folder / f"{precision}.safetensors")

model, feeds = detector(), detector_feeds()
np.savez(folder / "detector.npz", y=session(model).run(None, feeds)[0], **feeds)
for precision in "f32", "int16":
    rnnprim.Model(model).astype(precision).save(folder / f"detector-{precision}.safetensors")
