"""Everything about a network but its weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._core.product.matrix import DOTS
from .._core.rnn.layer import CELLS
from .._runtime.checks import choice, flag, floats, real
from .quantization import Quantization

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

GATES = {name: cell.gates for name, cell in CELLS.items()}
DIRECTIONS = {"left2right": 1, "right2left": 1, "concat": 2, "sum": 2}
PRECISIONS = tuple(DOTS)
_BENCHDNN_CELLS = {"vanilla_rnn": "rnn", "vanilla_lstm": "lstm"}
_GATE_ACTIVATIONS = {
    "logistic": ("logistic", 0.0),
    "hard_sigmoid_0.2": ("hard_sigmoid", 0.2),
    "hard_sigmoid_1/6": ("hard_sigmoid", 1 / 6),
}

LayerPrecision = tuple[str, str]  # of the input matrix, and of the recurrent and projection ones


class Settings(NamedTuple):
    cell: str
    direction: str = "left2right"
    stacking: str = "joined"
    activation: str = "tanh"
    alpha: float = 0.0
    gate_activation: str = "logistic"
    batch_first: bool = False
    linear_scales: tuple[float, ...] | None = None  # test mode: for each gate, then for c
    quantization: Quantization | None = None

    @property
    def gates(self) -> int:
        return GATES[self.cell]

    @property
    def bias_rows(self) -> int:
        return self.gates + 1 if CELLS[self.cell].keeps_zh else self.gates

    @property
    def early_gates(self) -> int:
        """Those whose recurrent product reads h itself."""
        return self.gates - CELLS[self.cell].late_gates

    @property
    def directions(self) -> int:
        return DIRECTIONS[self.direction]

    @property
    def is_standard(self) -> bool:
        usual = self.activation == "tanh" and self.gate_activation == "logistic"
        return usual and self.linear_scales is None

    @property
    def activations(self) -> list[tuple[str, float]]:
        """(function, slope) for four gates, of which a cell may use fewer, and for the LSTM's c."""
        if self.linear_scales is not None:
            *gates, cell = self.linear_scales
            return [("linear", scale) for scale in [*gates, *[cell] * (5 - len(gates))]]
        main, gate = (self.activation, self.alpha), _GATE_ACTIVATIONS[self.gate_activation]
        return [gate if is_logistic else main for is_logistic in CELLS[self.cell].logistic]

    def linearized(self, gate_scales: ArrayLike, cell_scale: float) -> Settings:
        scales, cell_scale = floats("gate_scales", gate_scales), real("cell_scale", cell_scale)
        if scales.shape != (self.gates,):
            raise ValueError(
                f"gate_scales has shape {scales.shape}; expected ({self.gates},), one for each gate"
            )
        if cell_scale != 1 and not CELLS[self.cell].has_c:
            raise ValueError(f"cell_scale is {cell_scale:g}, but cell {self.cell!r} has no c")
        return self._replace(linear_scales=(*(real("gate_scales", s) for s in scales), cell_scale))


def cell_name(cell: str) -> str:
    name = cell.lower() if isinstance(cell, str) else ""
    if name in ("gru", "augru"):
        raise ValueError(
            f"cell {cell!r} is ambiguous: 'lbr_{name}' applies the reset gate after the recurrent "
            f"product, as PyTorch and Keras do, and has four bias rows; 'vanilla_{name}' applies "
            "it before, as the first paper and ONNX's default do"
        )
    return choice("cell", _BENCHDNN_CELLS.get(name, name or cell), GATES)


def checked(given: Settings) -> Settings:
    """The constructor's settings in their plain spelling."""
    settings = Settings(
        cell_name(given.cell),
        choice("direction", given.direction, DIRECTIONS),
        choice("stacking", given.stacking, ("joined", "separate")),
        choice("activation", given.activation, ("tanh", "relu", "logistic")),
        real("alpha", given.alpha),
        choice("gate_activation", given.gate_activation, _GATE_ACTIVATIONS),
        flag("batch_first", given.batch_first),
    )
    if settings.alpha and settings.activation != "relu":
        raise ValueError(
            f"alpha is {settings.alpha:g}, but it is the slope of 'relu' and activation is "
            f"{settings.activation!r}"
        )
    if settings.gate_activation != "logistic" and not any(CELLS[settings.cell].logistic):
        raise ValueError(
            f"gate_activation is {settings.gate_activation!r}, but cell {settings.cell!r} has "
            "no gates"
        )
    return settings


def layer_precision(entry: object) -> LayerPrecision:
    """From a layer's entry for `astype`: a name, or a pair of them."""
    pair = entry if isinstance(entry, list | tuple) else (entry, entry)
    if len(pair) != 2:
        raise ValueError(
            f"precision has {entry!r:.80} for a layer; expected a name, or a pair: that of its "
            "input matrix and that of its others"
        )
    return choice("precision", pair[0], PRECISIONS), choice("precision", pair[1], PRECISIONS)


def precision_entries(precisions: Sequence[LayerPrecision]) -> tuple[str | LayerPrecision, ...]:
    """Each layer's entry for `astype`, which is a pair only where the two differ."""
    return tuple(pair[0] if pair[0] == pair[1] else pair for pair in precisions)


def precision_of(matrix: str, precision: LayerPrecision) -> str:
    """That of one weight argument of a layer."""
    return precision[0] if matrix == "weights_layer" else precision[1]
