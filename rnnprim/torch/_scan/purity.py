"""Which functions that are not written in Python have no side effect. Any other may have one."""

from __future__ import annotations

import collections
import functools
import operator
import re
import types
import weakref
from typing import Any

import numpy as np
import torch

from ..._core.pytorch import private

IMMUTABLE = (
    *(bool, int, float, complex, str, bytes, tuple, frozenset, range, slice, type(None)),
    *(types.MappingProxyType, re.Pattern, re.Match, np.generic, np.dtype, torch.dtype),
)
CONTAINERS = list, dict, set, bytearray, collections.deque, types.SimpleNamespace
# Calling an instance of these runs nothing but Python, if anything.
PURE_CALLABLES = weakref.ReferenceType, operator.attrgetter, operator.itemgetter, types.GenericAlias
MEMOIZER: Any = type(functools.cache(abs))


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


READING_METHODS = _names(
    "get keys values items index count copy union intersection difference issubset issuperset "
    "isdisjoint __getitem__ __getattribute__ __get__ __contains__ __len__ __iter__ __reversed__ "
    "__eq__ __ne__ __hash__ __repr__ __str__ __format__ __dir__ __reduce_ex__"
)
CLASS_METHODS = _names(
    "__new__ __call__ __instancecheck__ __subclasscheck__ __subclasshook__ __class_getitem__ "
    "fromkeys from_iterable from_bytes fromhex mro apply"
)
ARRAY_WRITERS = _names(
    "fill put sort partition resize itemset setfield setflags byteswap tofile dump at copyto place "
    "putmask fill_diagonal put_along_axis nan_to_num save savez savez_compressed savetxt load "
    "fromfile fromiter seterrobj __setitem__"
)
# These call an argument, which has to be judged in turn.
CALLERS = _names(
    "map filter iter sorted sort min max reduce call accumulate starmap takewhile dropwhile "
    "filterfalse groupby defaultdict from_iterable"
)
_PURE_MODULES = _names(
    "builtins math cmath _operator operator _functools functools itertools collections "
    "_collections types _weakref weakref _abc _bisect _struct unicodedata "
    "torch._C._nn torch._C._linalg torch._C._special torch._C._fft torch._C._functorch"
)
_IMPURE = _names(
    "print input open exec eval breakpoint __build_class__ setitem delitem iadd isub imul ior iand "
    "ixor iconcat itruediv ifloordiv imod ipow imatmul ilshift irshift insort insort_left "
    "insort_right pack_into memoryview methodcaller _abc_register"
)
_PURE_IN_SYS = _names("getsizeof exc_info exception intern getrecursionlimit _getframe")
_TORCH_READERS = "is_", "_is_", "get_", "_get_", "_has_", "_are_", "_len_", "_log_api_usage"
_TORCH_CLASSES = _names(
    "Size finfo iinfo device Tensor FloatTensor LongTensor IntTensor BoolTensor ByteTensor "
    "_LegacyVariableBase"
)


def is_pure(function: Any) -> bool:
    """For a class, or a function of a module. PyTorch's operators are seen by the recorder."""
    name, module = function.__name__, getattr(function, "__module__", None) or ""
    if module in _PURE_MODULES:
        return name not in _IMPURE
    if module == "sys":
        return name in _PURE_IN_SYS
    if module not in ("torch", "torch._C"):
        return False
    if isinstance(function, type):
        return name in _TORCH_CLASSES
    is_operator = getattr(private.OPERATOR_FUNCTIONS, name, None) is function
    return is_operator or name.startswith(_TORCH_READERS) or name == "_set_grad_enabled"


def is_namespace(owner: Any) -> bool:
    """Whether a function that is bound to it is no method. pybind11 binds each to a record."""
    return isinstance(owner, types.ModuleType) or type(owner).__name__.startswith(
        ("PyCapsule", "pybind11_detail_function_record")
    )


def is_numpys(function: Any) -> bool:
    """But for the random numbers, NumPy's functions change only the arrays that they are given."""
    module = getattr(function, "__module__", None) or ""
    return isinstance(function, np.ufunc) or (module.startswith("numpy") and "random" not in module)


# What TorchScript does past the recorder. A module's own list or dict may be changed in place.
_HIDDEN_IN_SCRIPT = re.compile(
    r"prim::(tolist|Print|PythonOp|SetAttr|ScanCall)|aten::(as_tensor|tensor|manual_seed|save)"
    r"|(\[\]|Dict\(.*\))\?? = prim::GetAttr"
)
_pure_scripts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def is_pure_script(function: Any) -> bool:
    """Whether it is a function or a method in TorchScript that does nothing but run operators."""
    if not isinstance(function, torch.ScriptFunction | torch.ScriptMethod):
        return False
    if function not in _pure_scripts:
        _pure_scripts[function] = not _HIDDEN_IN_SCRIPT.search(str(function.inlined_graph))  # type: ignore[union-attr]
    return _pure_scripts[function]
