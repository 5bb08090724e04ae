"""Train a recurrent policy twice: with PyTorch's loop over steps, and with rnnprim's `reset=`.

    python docs/examples/memory_policy.py [--updates 40]

Each episode opens with a cue, left or right, and some steps later asks for it. The right answer
earns 1, so guessing returns 0.5. Episodes end anywhere in a rollout, which is why PyTorch has to
call its LSTM once for each step. The policy learns by PPO's clipped objective.
"""

import argparse
import copy
import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import rnnprim.torch

STEPS, WORLDS, EPOCHS, CLIP = 64, 16, 4, 0.2
State = tuple[Tensor, Tensor]


class Worlds:
    """An observation is the cue (or 0), whether an answer is due, and noise."""

    def __init__(self) -> None:
        self.cue, self.wait = torch.zeros(WORLDS), torch.full((WORLDS,), -1)

    def observe(self) -> tuple[Tensor, Tensor]:
        """The observations, and which of them start an episode."""
        starts = self.wait < 0
        self.cue = torch.where(starts, 2.0 * torch.randint(2, (WORLDS,)) - 1, self.cue)
        self.wait = torch.where(starts, torch.randint(2, 9, (WORLDS,)), self.wait)
        return torch.stack([self.cue * starts, self.wait == 0, torch.randn(WORLDS)], 1), starts

    def act(self, actions: Tensor) -> Tensor:
        """The rewards, which are NaN where no answer was due."""
        self.wait = self.wait - 1
        return torch.where(self.wait < 0, (actions == (self.cue > 0)).float(), torch.nan)


class Policy(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.lstm, self.scores = nn.LSTM(3, hidden), nn.Linear(hidden, 2)

    def forward(self, x: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        """The log-probabilities of the actions, and the last state."""
        if isinstance(self.lstm, rnnprim.torch.LSTM):
            y, state = self.lstm(x, state, reset=starts)
        else:
            ys = []
            for frame, keep in zip(x, ~starts[..., None], strict=True):
                y, state = self.lstm(frame[None], (keep * state[0], keep * state[1]))
                ys.append(y)
            y = torch.cat(ys)
        return self.scores(y).log_softmax(-1), state


@torch.no_grad()
def roll_out(policy: Policy, worlds: Worlds, state: State) -> tuple[list[Tensor], State]:
    steps = []
    for _ in range(STEPS):
        x, starts = worlds.observe()
        scores, state = policy(x[None], starts[None], state)
        actions = (torch.rand(WORLDS, 1) < scores[0, :, 1:].exp()).long()
        steps.append((x, starts, actions, scores[0].gather(1, actions), worlds.act(actions[:, 0])))
    return [torch.stack(column) for column in zip(*steps, strict=True)], state


def train(policy: Policy, updates: int) -> tuple[list[float], float]:
    """The mean return of the episodes in each rollout, and the seconds that it all took."""
    torch.manual_seed(1)
    worlds, optimizer, returns = Worlds(), torch.optim.Adam(policy.parameters(), 5e-3), []
    zeros = torch.zeros(1, WORLDS, policy.lstm.hidden_size)
    state, start = (zeros, zeros), time.perf_counter()
    for _ in range(updates):
        first = state
        (x, starts, actions, old, rewards), state = roll_out(policy, worlds, first)
        advantages = (rewards - rewards.nanmean()).nan_to_num()[..., None]
        for _ in range(EPOCHS):
            ratio = (policy(x, starts, first)[0].gather(2, actions) - old).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            torch.autograd.backward(-gain.mean())
            optimizer.step()
        returns.append(rewards.nanmean().item())
    return returns, time.perf_counter() - start


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a policy with and without reset=.")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--updates", type=int, default=40)
    args = parser.parse_args(arguments)
    if min(args.hidden, args.updates) < 1:
        parser.error("--hidden and --updates must be at least 1")

    torch.manual_seed(0)
    plain = Policy(args.hidden)
    fast = rnnprim.torch.accelerate(copy.deepcopy(plain))
    (theirs, their_seconds), (ours, our_seconds) = (train(p, args.updates) for p in (plain, fast))

    print("mean return of an episode")
    print(f"{'update':>8}{'torch.nn':>15}{'rnnprim.torch':>15}")
    for update in sorted({(args.updates - 1) * tenth // 10 for tenth in range(11)}):
        print(f"{update + 1:8}{theirs[update]:15.3f}{ours[update]:15.3f}")
    print(f"{'seconds':>8}{their_seconds:15.2f}{our_seconds:15.2f}")


if __name__ == "__main__":
    main()
