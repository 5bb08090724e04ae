"""Published cells, each as one step of plain PyTorch. The library knows none of them by name."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

State = tuple[Tensor, ...]


class Cell(nn.Module):
    """It reads `width` channels. Its state is `parts` tensors of that width."""

    parts = 1

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def first_state(self, rows: int) -> Any:
        state = torch.rand(self.parts, rows, self.width).unbind()
        return state if self.parts > 1 else state[0]


class LSTM(Cell):
    parts = 2

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.gates = nn.Linear(2 * width, 4 * width)

    def forward(self, x: Tensor, state: State) -> State:
        admit, keep, new, show = self.gates(torch.cat((x, state[0]), 1)).split(self.width, 1)
        memory = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        return show.sigmoid() * memory.tanh(), memory


class LayerNormLSTM(Cell):
    """Ba et al., "Layer Normalization"."""

    parts = 2

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.weights = nn.ModuleList(nn.Linear(width, 4 * width) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(size * width) for size in (4, 4, 1))

    def forward(self, x: Tensor, state: State) -> State:
        # At full strength the recurrence is chaotic, and no two precisions agree.
        gates = self.norms[0](self.weights[0](x)) + self.norms[1](self.weights[1](state[0])) / 4
        admit, keep, show = gates[:, self.width :].sigmoid().split(self.width, 1)
        memory = keep * state[1] + admit * gates[:, : self.width].tanh()
        return show * self.norms[2](memory).tanh(), memory


class LayerNormGRU(Cell):
    """Hafner et al., "Mastering Atari with Discrete World Models"."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.gates = nn.Sequential(nn.Linear(2 * width, 3 * width), nn.LayerNorm(3 * width))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        reset, new, update = self.gates(torch.cat((x, h), 1)).split(self.width, 1)
        return torch.lerp(h, (reset.sigmoid() * new).tanh(), (update - 1).sigmoid())


class SLSTM(Cell):
    """Beck et al., "xLSTM", with a logistic forget gate and two heads."""

    parts = 4

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.inputs = nn.Linear(width, 4 * width)
        self.heads = nn.Parameter(torch.randn(2, width // 2, 4, width // 2) / width**0.5)

    def forward(self, x: Tensor, state: State) -> State:
        h, memory, total, peak = state
        mixed = torch.einsum("bhi,higo->bgho", torch.unflatten(h, 1, (2, -1)), self.heads)
        admit, keep, new, show = (self.inputs(x) + mixed.flatten(1)).split(self.width, 1)
        keep = functional.logsigmoid(keep) + peak
        peak = torch.maximum(admit, keep)
        admit, keep = (admit - peak).exp(), (keep - peak).exp()
        memory, total = keep * memory + admit * new.tanh(), keep * total + admit
        return show.sigmoid() * memory / total, memory, total, peak


class LiGRU(Cell):
    """Moumen and Parcollet, "Stabilising and accelerating light gated recurrent units".

    x has passed the input's batch normalization, which mixes rows and so stays outside the cell.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.inputs, self.hidden = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width, False)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        gates = self.inputs(x) + functional.layer_norm(self.hidden(h), [2 * self.width]) / 4
        new, keep = torch.split(gates, self.width, 1)
        return keep.sigmoid() * h + (1 - keep.sigmoid()) * new.relu()


class MinGRU(Cell):
    """Feng et al., "Were RNNs All We Needed?", with its positive candidate."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.gates = nn.Linear(width, 2 * width)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        new, update = self.gates(x).split(self.width, 1)
        return torch.lerp(h, torch.where(new >= 0, new + 0.5, new.sigmoid()), update.sigmoid())


class IndRNN(Cell):
    """Li et al., "Independently Recurrent Neural Network"."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.inputs, self.own = nn.Linear(width, width), nn.Parameter(torch.rand(width))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        return torch.relu(self.inputs(x) + self.own.clamp(-0.9, 0.9) * h)


class SRU(Cell):
    """Lei et al., "Simple Recurrent Units for Highly Parallelizable Recurrence"."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.inputs, self.peep = nn.Linear(width, 3 * width), nn.Parameter(torch.rand(2, width))

    def forward(self, x: Tensor, memory: Tensor) -> State:
        new, keep, show = self.inputs(x).split(self.width, 1)
        keep, show = (
            (keep + self.peep[0] * memory).sigmoid(),
            (show + self.peep[1] * memory).sigmoid(),
        )
        memory = keep * memory + (1 - keep) * new
        return show * memory + (1 - show) * x, memory


class MGU(Cell):
    """Zhou et al., "Minimal Gated Unit for Recurrent Neural Networks"."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.gate, self.new = nn.Linear(2 * width, width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        gate = torch.sigmoid(self.gate(torch.cat((h, x), 1)))
        return (1 - gate) * h + gate * torch.tanh(self.new(torch.cat((gate * h, x), 1)))


class CfC(Cell):
    """Hasani et al., "Closed-form continuous-time neural networks". x's first channel is time."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.backbone = nn.Linear(2 * width - 1, width)
        self.heads = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        features = 1.7159 * torch.tanh(0.666 * self.backbone(torch.cat((x[:, 1:], h), 1)))
        early, late, rate, delay = (head(features) for head in self.heads)
        return torch.lerp(early.tanh(), late.tanh(), torch.sigmoid(rate * x[:, :1].abs() + delay))


class Mamba(Cell):
    """The selective scan of Gu and Dao, "Mamba", with the products that select."""

    def __init__(self, width: int, order: int = 16) -> None:
        super().__init__(width)
        self.sizes = [width, order, order]
        self.select = nn.Linear(width, sum(self.sizes))
        self.log_rates = nn.Parameter(torch.rand(width, order))

    def first_state(self, rows: int) -> Tensor:
        return torch.rand(rows, *self.log_rates.shape)

    def forward(self, x: Tensor, h: Tensor) -> State:
        pace, write, read = self.select(x).split(self.sizes, 1)
        pace = functional.softplus(pace)[..., None]
        h = h * torch.exp(-self.log_rates.exp() * pace) + pace * x[..., None] * write[:, None]
        return x + (h * read[:, None]).sum(2), h


CELLS = {kind.__name__: kind for kind in Cell.__subclasses__()}
