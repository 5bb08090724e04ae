"""The activations that recurrent and fused nodes name in an attribute."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._graph import logistic
from ..._graph.composites import elu, leaky_relu, softplus
from ..scope import Value


class Activation(NamedTuple):
    function: Callable[..., Any]  # of x and the parameters
    parameters: tuple[float, ...] = ()

    def __call__(self, x: Value) -> Value:
        return self.function(x, *self.parameters)


# By their names in lower case, with their default parameters.
RECURRENT_ACTIVATIONS = {
    "affine": Activation(lambda x, alpha, beta: alpha * x + beta, (0.0, 0.0)),
    "elu": Activation(elu, (1.0,)),
    "hardsigmoid": Activation(lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": Activation(leaky_relu, (0.01,)),
    "relu": Activation(lambda x: np.maximum(x, 0)),
    "scaledtanh": Activation(lambda x, alpha, beta: alpha * np.tanh(beta * x), (0.0, 0.0)),
    "sigmoid": Activation(logistic),
    "softplus": Activation(softplus),
    "softsign": Activation(lambda x: x / (1 + np.abs(x))),
    "tanh": Activation(np.tanh),
    "thresholdedrelu": Activation(lambda x, alpha: np.where(x <= alpha, 0, x), (0.0,)),
}
FUSED_ACTIVATIONS = RECURRENT_ACTIVATIONS | {
    "": Activation(lambda x: x),
    "celu": Activation(lambda x, alpha: alpha * elu(x / alpha), (1.0,)),
    "clip": Activation(np.clip, (-np.inf, np.inf)),
    "hardswish": Activation(lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "parametricsoftplus": Activation(lambda x, alpha, beta: alpha * softplus(beta * x), (1.0, 1.0)),
    "selu": Activation(lambda x, alpha, gamma: gamma * elu(x, alpha), (1.6732632, 1.050701)),
    "thresholdedrelu": RECURRENT_ACTIVATIONS["thresholdedrelu"]._replace(parameters=(1.0,)),
}
