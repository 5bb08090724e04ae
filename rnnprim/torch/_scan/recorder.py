"""Writes down the operators that PyTorch runs, as a list in which nothing is changed in place."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from .noise import METHODS, Draw
from .operators import OPERATORS

TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("float32", "bool", "uint8", "int8", "int16", "int32", "int64")
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# A fused operator that has no decomposition, and PyTorch's unfused one for the same arguments.
_TWINS = {
    torch.ops.aten._weight_norm_interface_backward.default: (
        torch.ops.aten._weight_norm_differentiable_backward.default
    )
}
READS_VALUES = "the cell reads a tensor's values in Python, as a branch on data does"
_READERS = "item", "is_nonzero", "equal", "allclose"  # and special methods, such as `__bool__`
_FIXED = frozenset({"lift_fresh", "arange", "eye", "linspace"})  # their values are written down


class UntraceableError(ValueError):
    """Says why a call has to run as the Python loop."""


class CellError(UntraceableError):
    """The cell itself failed, perhaps only on these values or at this batch size."""


class Slot(NamedTuple):
    """A tensor of a recording: they are numbered in the order in which they appear."""

    number: int


class Operation(NamedTuple):
    name: str  # a key of OPERATORS, or "input"
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[tuple[tuple[int, ...], Any], ...]  # the shape and the type of each


def obstacle(tensor: Tensor) -> str | None:
    """What the engine cannot take about a tensor."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return f"a {type(tensor).__name__}"
    if not tensor.is_cpu:
        return f"on {tensor.device}"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "not dense"
    return None if tensor.dtype in TYPES else f"{tensor.dtype}, not float32"


class _Memory:
    """A storage, and the tensor that filled it first."""

    def __init__(self, tensor: Tensor, slot: Slot, name: str | None) -> None:
        self.shape, self.strides, self.offset = _geometry(tensor)
        self.slot, self.dtype, self.name = slot, tensor.dtype, name  # only an input has a name
        self.views: dict[int, Slot] = {}  # by id, the tensors that have been read since a write


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Recorder(TorchDispatchMode):
    """It lies below autograd, so it sees the operators of a backward pass too."""

    def __init__(self, rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows = rows
        self.draws: dict[Slot, Draw] = {}
        self.operations: list[Operation] = []
        self.seen: list[Tensor] = []  # kept alive, so that ids and addresses stay their own
        self.read: set[Slot] = set()
        self.replaced: set[int] = set()  # the ids of tensors that have stand-ins
        self.failure: str | None = None  # in case the cell catches the error
        self.called = ""  # the function of PyTorch's that the cell is in
        self._memories: dict[int, _Memory] = {}
        self._inputs: dict[Any, Slot] = {}  # by address and geometry
        self._slots = 0
        self._outermost = ""  # the operator that the cell itself called
        self._decomposing: set[Any] = set()

    def refuse(self, reason: str) -> NoReturn:
        self.failure = self.failure or reason
        raise UntraceableError(reason)

    def add_input(self, tensor: Tensor, name: str) -> Slot:
        if found := obstacle(tensor):
            self.refuse(f"{name} is {found}")
        (slot,) = self._emit("input", (), {}, [tensor])
        self._inputs[_address(tensor), _geometry(tensor)] = slot
        return self._bind(tensor, slot, name)

    def slot_of(self, tensor: Tensor) -> Slot:
        self.read.add(slot := self._find(tensor))
        return slot

    def _find(self, tensor: Tensor) -> Slot:
        is_foreign = obstacle(tensor) or id(tensor) in self.replaced
        memory = None if is_foreign else self._memories.get(_address(tensor))
        if memory is None:
            self.refuse(
                f"the cell reads a {tensor.dtype} tensor of shape {tuple(tensor.shape)} that is "
                "not among its own float32, integer or boolean parameters, buffers and attributes"
            )
        if id(tensor) in memory.views:
            return memory.views[id(tensor)]
        shape, strides, offset = _geometry(tensor)
        if slot := self._inputs.get((_address(tensor), (shape, strides, offset))):
            return slot
        if (shape, strides, offset) == (memory.shape, memory.strides, memory.offset):
            return self._bind(tensor, memory.slot)
        self.read.add(memory.slot)
        args = memory.slot, memory.strides, shape, strides, offset - memory.offset
        return self._bind(tensor, self._emit("read", args, {}, [tensor])[0])

    def _bind(self, tensor: Tensor, slot: Slot, name: str | None = None) -> Slot:
        self.seen.append(tensor)
        memory = self._memories.setdefault(_address(tensor), _Memory(tensor, slot, name))
        memory.views[id(tensor)] = slot
        return slot

    def _emit(self, name: str, args: Any, keywords: Any, results: Any) -> list[Slot]:
        pairs = self._plain([*keywords.items()])
        forms = tuple((tuple(each.shape), TYPES[each.dtype]) for each in results)
        self.operations.append(Operation(name, self._plain(args), pairs, forms))
        self._slots += len(results)
        return [Slot(number) for number in range(self._slots - len(results), self._slots)]

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.slot_of(value)
        many = isinstance(value, list | tuple) and type(value) is not Slot
        return tuple(map(self._plain, value)) if many else value

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), keywords: Any = None) -> Any:
        if self._outermost:
            return self._run(op, args, keywords or {})
        self._outermost = op._schema.name
        try:
            with torch._C.DisableTorchFunction():  # the lookout is for the cell's Python alone
                return self._run(op, args, keywords or {})
        finally:
            self._outermost = ""

    def _run(self, op: Any, args: Any, keywords: dict[str, Any]) -> Any:
        name = op._schema.name.removeprefix("aten::")
        op = _TWINS.get(op, op)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            with self:
                return op._op_dk(_COMPOSITE, *args, **keywords)
        if torch.Tag.nondeterministic_seeded in op.tags:
            return self._draw(name, args, keywords)
        if torch.Tag.data_dependent_output in op.tags:
            is_within = self.called and self.called not in _READERS and self.called[0] != "_"
            inner = f"the engine has no operator for {self.called}, which reads a tensor's values"
            self.refuse(inner if is_within else READS_VALUES)
        if name == "native_batch_norm" and args[5] and args[3] is not None:
            self.refuse("the cell mixes the rows of a batch into running statistics")
        if op._schema.is_mutable and op.namespace == "aten":
            return self._change(op, name, args, keywords)
        key = next((key for key in (f"{name}.{op._overloadname}", name) if key in OPERATORS), None)
        if key is None and name not in _FIXED and name != "as_strided":
            return self._decompose(op, args, keywords)

        result = op(*args, **keywords)
        results = [result] if isinstance(result, Tensor) else result
        for tensor in results:
            if found := obstacle(tensor):
                self.refuse(f"a result of {self._outermost} in the cell is {found}")
        if name in _FIXED:
            key, args, keywords = "constant", [result.tolist()], {}
        if key is not None:  # else `slot_of` will read it from its memory
            for tensor, slot in zip(results, self._emit(key, args, keywords, results), strict=True):
                self._bind(tensor, slot)
        return result

    def _draw(self, name: str, args: Any, keywords: dict[str, Any]) -> Tensor:
        """Random numbers that depend on no tensor become an input."""
        keywords, (first, *options) = dict(keywords), args
        refusal = f"the cell draws random numbers, in {self._outermost}"
        if keywords.pop("generator", None) is not None:
            self.refuse(f"{refusal}, from a generator of its own")
        if name == "bernoulli" and not options:
            with self:
                return (torch.rand(first.shape) < first).to(first.dtype)  # type: ignore[no-any-return]
        if name not in METHODS or any(isinstance(each, Tensor) for each in options):
            self.refuse(refusal)
        noise = (torch.empty_like if isinstance(first, Tensor) else torch.empty)(first, **keywords)
        if noise.shape[:1] != (self.rows,) or not noise.is_contiguous():
            self.refuse(f"{refusal}, that do not lie row after row")
        draw = Draw(METHODS[name], tuple(options), tuple(noise.shape[1:]), noise.dtype)
        self.draws[self.add_input(noise, "a random tensor")] = draw
        getattr(noise, draw.method)(*options, generator=torch.Generator())
        with self:
            return first.copy_(noise) if name.endswith("_") else noise.clone()

    def _decompose(self, op: Any, args: Any, keywords: dict[str, Any]) -> Any:
        """An operator of `prims`, in which decompositions end, is in turn written in ATen's."""
        function: Any = getattr(op, "impl_aten", None) or decomposition_table.get(op)
        if function is None or op in self._decomposing:
            self.refuse(f"the engine has no operator for {self._outermost}")
        if all(arg.dtype is torch.float32 for arg in args if isinstance(arg, Tensor)):
            function = inspect.unwrap(function)  # its wrappers promote types, and import Dynamo
        self._decomposing.add(op)
        with self:
            result = function(*args, **keywords)
        self._decomposing.remove(op)
        if result is NotImplemented:
            self.refuse(f"the engine has no operator for {self._outermost}")
        return result

    def _change(self, op: Any, name: str, args: Any, keywords: dict[str, Any]) -> Any:
        """An operator in place gives the whole storage a new value, from which views are read."""
        pure = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
        if pure is None or not isinstance(target := args[0], Tensor):
            self.refuse(f"the engine has no operator for {op}")
        old, memory = self.slot_of(target), self._memories[_address(target)]
        with self:
            new = pure(*args, **keywords)
        if torch.Tag.inplace_view in op.tags and old not in self._inputs.values():
            self._bind(target, self.slot_of(new))
            return op(*args, **keywords)
        if memory.name:
            self.refuse(f"the cell has a side effect: it changes {memory.name} in place")
        (slot,) = self._emit("copy", (None, new), {}, [target])
        shape, strides, offset = _geometry(target)
        if (shape, strides, offset) == (memory.shape, memory.strides, memory.offset):
            memory.slot = slot
        else:
            where = memory.slot, memory.strides, slot, strides, offset - memory.offset
            (memory.slot,) = self._emit("write", where, {}, [memory])
        memory.views = {id(target): slot}
        return op(*args, **keywords)
