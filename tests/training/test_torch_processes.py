"""The drop-in modules beside PyTorch's threads, and in several processes."""

import subprocess
import sys

import pytest
import torch
from modules import pair, unrolled
from ranks import run_two_ranks

import rnnprim._core.base.team

SHARING_OPENMP = """
import {}, {}
import os, rnnprim.torch

def threads():
    return len(os.listdir("/proc/self/task"))

torch.manual_seed(0)
theirs, x = torch.nn.GRU(64, 64), torch.randn(3, 48, 64)
ours = rnnprim.torch.GRU(64, 64)
ours.load_state_dict(theirs.state_dict())
rnnprim.set_num_threads(7)
torch.set_num_threads(1)
before = threads()
ours(x)[0].sum().backward()
assert threads() == before, "torch's limit of one thread was passed"

torch.set_num_threads(3)
for _ in range(50):
    gradients = [torch.autograd.grad(m(x)[0].sum(), m.weight_hh_l0) for m in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
assert threads() > before
"""

ONE_RANK = """
import sys, torch, rnnprim.torch

class Decoded(torch.nn.ModuleList):
    def forward(self, x):
        hs = [None]
        for frame in self[0](x)[0]:
            hs.append(self[1](frame, hs[-1]))
        return torch.stack(hs[1:]), hs[-1]

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
module, batches = torch.load(f"{folder}/given.pt", weights_only=False)
model = torch.nn.parallel.DistributedDataParallel(Decoded(module))
for x in batches:
    model.zero_grad()
    model(x.chunk(2, dim=1)[rank])[0].square().mean().backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
torch.save([weight.grad for weight in model.parameters()], f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.parametrize("order", [("torch", "rnnprim"), ("rnnprim", "torch")], ids="-".join)
def test_threaded_calls_alternate_with_torchs_within_its_thread_limit(order):
    command = [sys.executable, "-c", SHARING_OPENMP.format(*order)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_torchs_thread_limit_ends_with_the_call():
    swap, (module, _) = rnnprim._core.base.team.swap_caller_limit, pair("GRU", 5, 7)
    before = swap(99)
    module(torch.randn(4, 3, 5))[0].sum().backward()
    assert swap(before) == 99


@pytest.mark.slow
def test_distributed_data_parallel_gives_the_gradients_of_one_process(tmp_path):
    pairs = pair("LSTM", 5, 19, 2, bidirectional=True), pair("GRUCell", 38, 7)
    ours, theirs = map(torch.nn.ModuleList, zip(*pairs, strict=True))
    batches = torch.randn(3, 6, 8, 5)
    torch.save((ours, batches), tmp_path / "given.pt")
    run_two_ranks(ONE_RANK, tmp_path)
    for x in batches:
        theirs.zero_grad()
        unrolled(theirs[1], theirs[0](x)[0])[0].square().mean().backward()
        torch.optim.SGD(theirs.parameters(), 1.0).step()
    for rank in "01":
        expected = [weight.grad for weight in theirs.parameters()]
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=0, atol=1e-7)
