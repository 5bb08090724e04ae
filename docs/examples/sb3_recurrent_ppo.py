"""Speed up sb3-contrib's RecurrentPPO, whose policy steps through any rollout that has a reset.

    pip install sb3-contrib
    python docs/examples/sb3_recurrent_ppo.py

Copy the two functions, and call `speed_up` on a new or loaded model before `learn`.
"""

import importlib
from typing import Any

from torch import Tensor

import rnnprim.torch


def process_sequence(features: Tensor, state: Any, starts: Tensor, lstm: Any) -> tuple[Tensor, Any]:
    """The policy's `features` and `starts` hold one sequence after another."""
    rows = state[0].shape[1]
    x = features.reshape(rows, -1, lstm.input_size).transpose(0, 1)
    y, state = lstm(x, state, reset=starts.reshape(rows, -1).T != 0)
    return y.transpose(0, 1).flatten(0, 1), state


def speed_up(model: Any) -> None:
    rnnprim.torch.accelerate(model.policy)
    model.policy._process_sequence = process_sequence


if __name__ == "__main__":
    ppo = importlib.import_module("sb3_contrib").RecurrentPPO
    model = ppo("MlpLstmPolicy", "CartPole-v1", device="cpu", verbose=1)
    speed_up(model)
    model.learn(5000)
    print(rnnprim.torch.report(model.policy))
