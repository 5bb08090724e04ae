"""Records one real step. The step always runs on, as in the loop, even once it has been refused."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.pytorch import private
from ..._core.pytorch.recording import (
    UNTRACKED,
    VARYING,
    FunctionMonitor,
    RecorderCore,
    Slot,
    TorchOperator,
    with_gradients,
)
from . import catalog, drawing, functions, reading
from .catalog import label, obstacle
from .effects import Effects
from .locations import TensorContents
from .noise import Draw
from .operators.linalg import MOST_UNKNOWNS
from .reading import READS_VALUES
from .step import CHECK, GIVEN, PICK, Derivative

BEHIND_AUTOGRAD = "the step changes a tensor in place, behind the back of autograd"
_MONITORED = {
    name: method
    for method, names in {
        "on_values": "tolist __repr__ __format__ __reduce_ex__",
        "on_later_values": "tensor_split",
        "on_memory": "numpy __array__ __dlpack__ data_ptr const_data_ptr untyped_storage storage "
        "_typed_storage storage_offset is_set_to __deepcopy__ _version _base as_subclass",
        "on_autograd": "register_hook register_post_accumulate_grad_hook retain_grad grad_fn grad "
        "backward is_leaf detach_ __set__ __delete__ share_memory_ apply_ map_ map2_",
        "on_requires_grad": "requires_grad_",
        "on_details": "requires_grad stride is_contiguous dim_order",
    }.items()
    for name in names.split()
}
_operators: dict[int, TorchOperator] = {}
_TYPES = frozenset(catalog.TYPES)
aten = torch.ops.aten


class _MonitorMode(FunctionMonitor, torch.overrides.TorchFunctionMode):
    """PyTorch's own code expects every mode to be of its class."""


def _tensors_in(nest: Iterable[Any]) -> Iterator[Tensor]:
    for item in nest:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors_in(item)


class Recorder(RecorderCore, private.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """It lies below autograd. Its methods are named by the catalog and by `_MONITORED`.

    Tensors come from `outside`, by id; are `given`, as the results of unknown operators on what is
    the same at every step; are noise, from `draws`; or are computed.
    """

    monitor_type = _MonitorMode
    watcher: Effects

    def __init__(self, rehearses: bool = False) -> None:
        super().__init__(Effects(rehearses), _operators, _MONITORED, _TYPES)
        self.refusal: str | None = None
        self.outside: dict[int, Slot] = {}
        self.given: list[Slot] = []
        self.draws: dict[Slot, Draw] = {}
        self.originals: dict[int, Tensor | None] = {}  # by root, for all that have been changed
        self.may_change = False  # tensors from outside, which then are state
        self.changed: dict[int, TensorContents] = {}  # those, by root
        self.read_by_unknown: list[Tensor] = []  # from outside too, but by no recorded operator
        self.index: Tensor | None = None  # whose value the next `select` gets
        self.nodes: list[functions.CustomNode] = []
        self.derivatives: list[Derivative] = []
        self.reads_details = False  # of tensors, such as strides, that later steps may not share
        self.bypasses_operators = False  # it touches a tensor's memory, or autograd's graph
        self.first_own = 0  # the first slot that may be changed
        self._names: dict[int, str] = {}  # of the roots that are not the step's own
        self._decomposing: list[TorchOperator] = []

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def spoil_transcript(self) -> None:
        """The step has learnt something that the same calls might not tell it again."""
        if self.writer is not None:
            self.writer.lines = None

    def note_results(self, results: Any) -> None:
        if self.writer is not None:
            self.writer.answer(self.writer.ask(None, results, {}), None)

    def add_outside(self, tensor: Tensor, name: str, varies: bool) -> Slot:
        if (found := self.outside.get(id(tensor))) is None:
            if why := obstacle(tensor):
                self.refuse(f"{name} is {why}")
            found = self.outside[id(tensor)] = self.add(tensor, VARYING if varies else 0)
            self._names[found.index] = name
        return found

    def input(self, slot: Slot) -> Tensor:
        """The tensor as it was before any change in place."""
        original = self.originals.get(slot.index)
        return self.tensors[slot.index] if original is None else original

    def varies(self, tensors: Iterable[Tensor]) -> bool:
        slots = filter(None, (self.slots.get(id(tensor)) for tensor in tensors))
        return any(self.flags_of(slot) & VARYING for slot in slots)

    def operator(self, overload: Any) -> TorchOperator:
        return _operators.get(id(overload)) or self.on_new_operator(overload)

    def on_new_operator(self, overload: Any) -> TorchOperator:
        return _operators.setdefault(id(overload), catalog.describe(overload))

    def on_new_tensor(self, tensor: Tensor) -> Slot:
        found = functions.saved_slot(self, tensor) if self.first_own else None
        return found or self.add_outside(tensor, "a tensor that the step reads", False)

    def on_other_type(self, op: TorchOperator, tensor: Tensor) -> None:
        self.refuse(f"a result of {label(op)} in the step is {obstacle(tensor)}")

    def on_own_gradient(self, tensor: Tensor, slot: Slot) -> Slot:
        return functions.adopt(self, tensor, slot)

    # Functions that pass through no operator

    def on_values(self, _: str, args: Any, keywords: Any) -> None:
        if self.varies(_tensors_in([*args, *keywords.values()])):
            self.refuse(READS_VALUES)
        self.spoil_transcript()

    def on_later_values(self, name: str, args: Any, keywords: Any) -> None:
        self.on_values(name, args[1:], keywords)

    def on_memory(self, name: str, *_: Any) -> None:
        self.bypasses_operators = True
        self.refuse(f"the step reads a tensor's values or memory in Python, by {name}")
        if self.watcher.rehearses:
            self.watcher.note_effect(f"may write to a tensor's memory, by {name}")

    def on_autograd(self, name: str, *_: Any) -> None:
        self.bypasses_operators = True
        what = "sets an attribute of a tensor" if name[:2] == "__" else f"uses a tensor's {name}"
        self.refuse(f"the step has a side effect: it {what}")
        self.watcher.note_effect(what)

    def on_requires_grad(self, name: str, args: Any, _: Any) -> None:
        self.reads_details = True
        if id(args[0]) in self.outside or id(args[0]) not in self.slots:
            self.on_autograd(name)

    def on_details(self, *_: Any) -> None:
        self.reads_details = True

    # Operators

    def run_unseen(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        return op.call(*args, **keywords)

    def run_plain(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        encoded, result = self.encoded(op, args, keywords), op.call(*args, **keywords)
        parts = result if isinstance(result, list | tuple) else [result]
        self.write(op, encoded, [part if isinstance(part, Tensor) else None for part in parts])
        return result

    def run_refused(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        self.refuse(f"the engine has no operator for {label([*self._decomposing, op][0])}")
        return self.run_plain(op, args, keywords)

    def run_foreign(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        if self.watcher.rehearses:
            self.watcher.note_effect(f"calls {label(op)}")
        return self.run_refused(op, args, keywords)

    def run_composite(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        return self.within(
            private.kernel_caller_of(op.overload), (private.COMPOSITE, *args), keywords
        )

    def run_draw(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        return drawing.run_draw(self, op, args, keywords)

    def require(self, condition: Callable[[], Tensor]) -> None:
        """PyTorch's kernel would raise an error unless all of it is true."""
        self.write(CHECK, self.encoded(CHECK, [self.within(condition, (), {})], {}), [])

    def run_batch_norm(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        x, weight, bias, mean, variance, trains, momentum, epsilon = args
        if not trains or mean is None:
            return self.run_plain(op, args, keywords)
        for each in mean, variance:
            self.before_change(each, is_versioned=False)

        def updated() -> tuple[Tensor, Tensor]:
            own_variance, own_mean = torch.var_mean(x, [0, *range(2, x.ndim)])
            return mean.lerp(own_mean, momentum), variance.lerp(own_variance, momentum)

        new = with_gradients(False, self.within, updated, (), {})
        for target, values in zip((mean, variance), new, strict=True):
            self.write_copy(target, values)
        encoded = self.encoded(op, (x, weight, bias, None, None, trains, momentum, epsilon), {})
        result = op.call(*args)
        self.write(op, encoded, result)
        return result

    def run_elimination(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        """A matrix that is too large for the engine is left to PyTorch, if it does not vary."""
        tensors = [*_tensors_in(args)]
        is_large = any(size > MOST_UNKNOWNS for each in tensors for size in each.shape[-2:])
        if is_large and not self.varies(tensors) and not self._decomposing:
            return self.run_unknown(op, args, keywords)
        return self.run_plain(op, args, keywords)

    def run_read(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        return reading.run_read(self, op, args, keywords)

    def run_select(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        if self.index is None:
            return self.run_plain(op, args, keywords)
        encoded, self.index = self.encoded(PICK, (*args[:2], self.index), {}), None
        result = op.call(*args)
        self.write(PICK, encoded, result)
        return result

    def run_literal(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        """PyTorch has copied Python's numbers, and any tensors among them, without an operator."""
        given, named = self.arguments or ((), {})
        items = [*given, *named.values()]
        if index := reading.index_items(self):
            items[1:2] = index
        if self.varies(_tensors_in(item for item in items if not isinstance(item, Tensor))):
            self.refuse(READS_VALUES)
        is_shared = self.function not in ("tensor", "new_tensor")  # perhaps with an array
        return self._give(op.call(*args), False, is_shared)

    def _give(self, result: Any, tracks: bool, is_shared: bool) -> Any:
        slots = self.write(GIVEN, ((), (), tracks, False), result)
        for slot in slots:
            if (tensor := self.tensors[slot.index]) is not None and (why := obstacle(tensor)):
                self.refuse(f"a tensor that the step makes is {why}")
            self.flags[slot.index] = 0
            if is_shared:
                self._names[slot.index] = "a tensor that it reads"
        self.given += [slot for slot in slots if self.tensors[slot.index] is not None]
        return result

    def run_unknown(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        tensors = [*_tensors_in([*args, *keywords.values()])]
        is_changed = op.is_view and self.roots[self.slot_of(args[0]).index] not in self._names
        # Within an operator autograd is off, so what is given there would lose its gradient.
        is_hidden = self._decomposing and self.trains and tensors
        if not (self.varies(tensors) or is_changed or is_hidden):
            self.read_by_unknown += [each for each in tensors if id(each) not in self.slots]
            result = op.call(*args, **keywords)
            if isinstance(result, Tensor | tuple | list):
                return self._give(result, torch.is_grad_enabled(), op.is_view)
            self.spoil_transcript()
            return result
        made = (
            None
            if op.is_view and op.overload.namespace == "aten"
            else self._decomposed(op, args, keywords)
        )
        if made is None:
            return self.run_refused(op, args, keywords)
        if op.overload.namespace != "aten":
            return made
        result, clone = op.call(*args, **keywords), self.operator(aten.clone.default)
        pairs = [(made, result)] if isinstance(result, Tensor) else zip(made, result, strict=True)
        for ours, real in pairs:
            if real is not None:
                self.write(clone, self.encoded(clone, [ours], {}), real)
        return result

    def _decomposed(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        """An operator of `prims`, in which decompositions end, is in turn written in ATen's."""
        function = getattr(op.overload, "impl_aten", None) or private.decomposition_table.get(
            op.overload
        )
        if function is None or op in self._decomposing or self.refusal:
            return None
        if all(arg.dtype is torch.float32 for arg in args if isinstance(arg, Tensor)):
            function = inspect.unwrap(function)  # its wrappers promote types, and import Dynamo
        self._decomposing.append(op)
        try:
            made = self.within(function, args, keywords)
        except Exception:  # the operator itself decides whether these arguments are wrong
            made = None
        self._decomposing.pop()
        return None if made is NotImplemented else made

    def before_change(self, target: Tensor, is_versioned: bool = True) -> int:
        """Gives the root. `is_versioned` is false for a change of which autograd need not know."""
        slot = self.slot_of(target, self.trains and torch.is_grad_enabled())
        root = self.roots[slot.index]
        base = self.tensors[root]
        if root in self._names or root < self.first_own:
            what = f"changes {self._names.get(root, 'a saved tensor')} in place"
            if self.may_change and id(base) in self.outside and self._names[root] != "x":
                version = private.count_of_writes(base) if self.trains and is_versioned else None
                self.changed.setdefault(root, TensorContents(base, self._names[root], version))
            else:
                self.refuse(f"the step has a side effect: it {what}")
                self.watcher.note_effect(what)
        is_input = any(each.index == root for each in (*self.given, *self.draws))
        has_gradient = self.trains and base.requires_grad and not self.flags[root] & UNTRACKED
        is_tracked = target.requires_grad and (root not in self.changed or torch.is_grad_enabled())
        if has_gradient and (is_input or not is_tracked):
            self.refuse(BEHIND_AUTOGRAD)
        if root not in self.originals:
            self.originals[root] = base.clone() if is_input else None
        return root

    def write_change(self, op: TorchOperator, args: Any, keywords: Any) -> None:
        encoded = self.encoded(op, args, keywords)
        self.write(op, encoded, [])
        self.flags[self.roots[self.slot_of(args[0]).index]] |= encoded[3]

    def write_copy(self, target: Tensor, values: Tensor) -> None:
        self.write_change(self.operator(aten.copy_.default), (target, values), {})

    def run_in_place(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        if not isinstance(target := args[0], Tensor):
            return self.run_unknown_write(op, args, keywords)
        self.before_change(target)
        if op.name is not None:
            self.write_change(op, args, keywords)
            return op.call(*args, **keywords)
        pure = catalog.pure_form(op)
        new = None if pure is None else self._decomposed(self.operator(pure), args, keywords)
        if new is None:
            self.refuse(f"the engine has no operator for {label(op)}")
        else:
            self.write_copy(target, new)
        return op.call(*args, **keywords)

    def run_unknown_write(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        self.refuse(f"the engine has no operator for {op.overload}")
        if self.watcher.rehearses:
            self.watcher.note_effect(f"calls {op.overload}")
        return self.run_refused(op, args, keywords)

    def run_reshaping(self, op: TorchOperator, args: Any, keywords: Any) -> Any:
        """The tensor becomes a view of what it was."""
        if op.name in (None, "detach") or id(args[0]) not in self.slots:
            return self.run_unknown_write(op, args, keywords)
        if id(args[0]) in self.outside or self.slots[id(args[0])] in (*self.given, *self.draws):
            return self.run_unknown_write(op, args, keywords)
        overloads = getattr(aten, op.name)
        names = private.overload_name_of(op.overload) or "default", "int"
        view = self.operator(
            getattr(overloads, next(filter(overloads.overloads().__contains__, names)))
        )
        encoded, result = self.encoded(view, args, keywords), op.call(*args, **keywords)
        self.write(view, encoded, args[0])
        return result
