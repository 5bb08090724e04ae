"""Live PyTorch modules and state dicts. PyTorch is imported only by whoever made them."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from .._network.rnn import RNN
from .._runtime.checks import Array
from .._storage.tensors import Tensors
from ._guards import check_nesting
from ._recipe import check_arguments, pick
from ._torch import KEY, RECORDED, Attributes, catalog, is_own_class


def from_torch(
    module_or_mapping: Any,
    prefix: str = "",
    *,
    batch_first: bool | None = None,
    nonlinearity: str | None = None,
) -> RNN:
    """The network of a PyTorch RNN, LSTM or GRU, of one of their cells, or of a state dict.

    `prefix` picks one where a model has several. A module supplies `batch_first` and
    `nonlinearity`; for a state dict they default to False and "tanh", as in PyTorch.
    """
    check_arguments(batch_first, prefix=prefix, nonlinearity=nonlinearity)
    source, owners = module_or_mapping, {}
    if hasattr(source, "named_modules"):
        source = source.state_dict(keep_vars=True)
        owners = _owners(module_or_mapping, source)
    if not isinstance(source, Mapping):
        raise TypeError(
            f"module_or_mapping is a {type(source).__name__}; expected a torch.nn.Module or a "
            "state dict (rnnprim.load reads files)"
        )
    tensors: Tensors = dict(_flatten(source, "", 0))
    attributes: Attributes = {}
    for stem, module in owners.items():
        attributes |= {stem + key: getattr(module, key) for key in RECORDED if hasattr(module, key)}
        for name, steps in getattr(module, "parametrizations", {}).items():
            stored = f"{stem}parametrizations.{name}."
            tensors = {key: read for key, read in tensors.items() if not key.startswith(stored)}
            tensors[stem + name] = partial(_evaluate, steps)
    layers = catalog(tensors, attributes)
    wanted = None if prefix == "" and "" not in layers else prefix
    name = pick(layers, wanted, "the model", "prefix")
    net = layers[name]().build(batch_first, nonlinearity)
    if (owner := owners.get(name and f"{name}.")) is not None:
        _check_own_forward(owner, net)
    return net


def _owners(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """The recurrent modules by their prefix in `state`, which a wrapper may have renamed."""
    keys: dict[int, list[str]] = {}
    for key, value in state.items():
        keys.setdefault(id(value), []).append(key)
    owners: dict[str, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters():
            if (match := KEY.fullmatch(name)) and "." not in (match["prefix"] or ""):
                found = [key for key in keys.get(id(parameter), ()) if key.endswith(name)]
                stems = [key.removesuffix(name) for key in found]
                if (stem := path and f"{path}.") in stems:
                    owners[stem] = module
                else:
                    owners = dict.fromkeys(stems, module) | owners
                break
    return owners


def _flatten(
    mapping: Mapping[Any, Any], prefix: str, depth: int
) -> Iterator[tuple[str, Callable[[], Array]]]:
    check_nesting(depth)
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{name}.", depth + 1)
        elif KEY.fullmatch(name) or not isinstance(value, str | int | float | list | tuple | None):
            yield name, partial(_to_numpy, value, name)


def _to_numpy(value: Any, name: str) -> Array:
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.dequantize() if value.is_quantized else value.to_dense()
            value = (value.float() if value.is_floating_point() else value).resolve_neg()
        array = np.asarray(value)
    except (TypeError, NotImplementedError) as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from error
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _evaluate(parametrization: Any) -> Array:
    """In evaluation mode, where dropout is off and spectral normalization changes no buffer."""
    modes = {module: module.training for module in parametrization.modules()}
    try:
        return _to_numpy(parametrization.eval()(), "a parametrized weight")
    finally:
        for module, mode in modes.items():
            module.training = mode


def _check_own_forward(module: Any, net: RNN) -> None:
    """A user's own `forward` may do anything with PyTorch's weights, so a copy of it is tried."""
    kind = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    if not is_own_class(kind.__module__):
        return
    label = f"{kind.__module__}.{kind.__qualname__} has its own forward"
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (3, 3, net.input_size)).astype(np.float32)
    h, c = rng.uniform(-1, 1, (2, 3, net.hidden_size)).astype(np.float32)
    try:
        trial = copy.deepcopy(module).eval().float()
        tensor = next(trial.parameters()).new_tensor
        if hasattr(module, "weight_ih_l0"):
            axes = (0, 1, 2) if net.batch_first == module.batch_first else (1, 0, 2)
            expected = net(x.transpose(axes))[0].transpose(axes)
            y = trial(tensor(x))
        else:
            is_lstm = net.cell == "lstm"
            frame = x[:, :1] if net.batch_first else x[:1]
            expected = net(frame, (h[None], c[None]) if is_lstm else h[None])[0].reshape(h.shape)
            y = trial(
                tensor(frame.reshape(3, -1)), (tensor(h), tensor(c)) if is_lstm else tensor(h)
            )
        y = _to_numpy(y[0] if isinstance(y, tuple) else y, "y")
        comparable = y.shape == expected.shape
    except Exception:  # it takes other arguments, or gives other results, than PyTorch's
        comparable = False
    if not comparable:
        warnings.warn(f"{label}, which the network leaves out", stacklevel=3)
    elif not np.allclose(y, expected, rtol=1e-3, atol=1e-3):
        raise ValueError(
            f"{label}, which does not compute PyTorch's {net.cell} layer; to take only its "
            "weights as such a layer, pass its state_dict()"
        )
