from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...torch._layers.options import CallOptions
from ..base.targets import Target
from ..product.matrix import Matrix

LayerMatrices = tuple[Matrix | None, Matrix, Matrix | None, Matrix | None]

def pack_matrices(
    options: CallOptions,
    target: Target,
    precision: str,
    layer: Sequence[Tensor],
    *,
    for_backward: bool = False,
    with_input: bool = True,
    transient: bool = True,
) -> LayerMatrices: ...
def joined_bias(
    options: CallOptions, target: Target, layer: Sequence[Tensor]
) -> NDArray[np.float32] | None: ...
def weight_gradients(
    options: CallOptions, totals: list[dict[str, NDArray[np.float32]]]
) -> list[NDArray[np.float32]]: ...
