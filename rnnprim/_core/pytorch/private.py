"""Every name of PyTorch's that rnnprim uses and that PyTorch does not promise to keep.

Check this file against each new version of PyTorch. It imports nothing that `import torch` leaves
out. Most names are builtins, with no Python between, since short calls pass through them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table as decomposition_table
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode

_Function = TypeVar("_Function", bound=Callable[..., Any])
_native: Any = torch._C

# Tensors
to_dlpack = _native._to_dlpack  # unlike the public one, it takes a tensor that needs gradients
has_storage: Callable[[Tensor], bool] = _native._has_storage
is_zero_tensor: Callable[[Tensor], bool] = _native.TensorBase._is_zerotensor
count_of_writes: Callable[[Tensor], int] = attrgetter("_version")
address_of: Callable[[Any], int] = attrgetter("_cdata")  # of a storage's or a generator's C++ part
pytree = _pytree

# The tools that may be watching a call
tracing_state = _native._get_tracing_state
in_torch_func: Callable[[], bool] = _native._are_functorch_transforms_active
in_any_autocast: Callable[[], bool] = _native._is_any_autocast_enabled
is_autocast_on: Callable[[Any], bool] = attrgetter("_enabled")  # within that context manager
forward_mode_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")

# The stacks of modes
in_function_mode = _native._is_torch_function_mode_enabled
without_function_modes = _native.DisableTorchFunction
function_modes = torch.overrides._get_current_function_mode_stack
count_function_modes = _native._len_torch_function_stack
push_function_mode = _native._push_on_torch_function_stack
pop_function_mode = _native._pop_torch_function_stack
current_dispatch_mode = _get_current_dispatch_mode
count_dispatch_modes = _native._len_torch_dispatch_stack
push_dispatch_mode = _native._push_on_torch_dispatch_stack
pop_dispatch_mode = _native._pop_torch_dispatch_stack

# Autograd
set_grad_enabled = _native._set_grad_enabled
current_backward_pass: Callable[[], int] = _native._current_graph_task_id  # -1 outside any
will_run_node: Callable[[Any], bool] = _native._will_engine_execute_node
function_of_node = attrgetter("_forward_cls")  # a custom one
inputs_of_node = attrgetter("_input_metadata")
push_saved_tensor_hooks = _native._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = _native._autograd._pop_saved_tensors_default_hooks
top_saved_tensor_hooks = _native._autograd._top_saved_tensors_default_hooks

# Operators
OPERATOR_FUNCTIONS = _native._VariableFunctions
COMPOSITE = _native.DispatchKey.CompositeImplicitAutograd
has_kernel_for: Callable[[str, Any], bool] = _native._dispatch_has_kernel_for_dispatch_key
schema_of = attrgetter("_schema")
overload_name_of = attrgetter("_overloadname")
kernel_caller_of = attrgetter("_op_dk")  # takes a dispatch key before the arguments
OVERLOAD_BUILTIN, OVERLOAD_SCHEMA = "_op", "_schema"  # which higher-order operators lack

# Keys of a module's `__dict__`
PARAMETERS, SUBMODULES = "_parameters", "_modules"
MODULE_PARTS = PARAMETERS, "_buffers", SUBMODULES, "_forward_hooks", "_forward_pre_hooks"
FLAT_WEIGHTS, FLAT_WEIGHT_NAMES = "_flat_weights", "_flat_weights_names"
FLAT_WEIGHT_REFERENCES = "_flat_weight_refs"
UPDATE_FLAT_WEIGHTS = "_update_flat_weights"  # a method


def flat_weights_of(layer: nn.RNNBase) -> list[Any]:
    """Those that the layer's own `forward` would use."""
    layer._update_flat_weights()
    return list(layer._flat_weights)


def apply_directly(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, without the search for torch.func's transforms, which callers have ruled out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


# The compiler, whose modules take as long to import as PyTorch itself
frame_callback = _native._dynamo.eval_frame.get_eval_frame_callback  # None unless it is at work
disable_compiler: Callable[[Any], Any] = torch._disable_dynamo  # type: ignore[attr-defined]


def while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`: it runs when the compiler traces a call of it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_in_compiled_backward() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)


def scan_operator() -> Callable[..., Any]:
    """PyTorch's own `scan`, for exporters."""
    from torch._higher_order_ops.scan import scan

    return scan
