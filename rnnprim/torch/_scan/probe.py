"""Takes a call's first steps for real, under a recorder, until one shows what all later ones do.

A step that changes nothing but tensors in its state and its locations, and that leaves those in the
form in which it found them, gives the next step the same Python to run.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._core.pytorch import private
from ..._core.pytorch.recording import VARYING, Slot
from ..._core.pytorch.transcript import TranscriptWriter
from .errors import Forbidden
from .functions import record_derivatives
from .locations import ContainerItem, TensorContents
from .loop import PythonLoop, changes, pair_of
from .nests import build, flatten, tensors_of
from .recorder import BEHIND_AUTOGRAD, Recorder
from .step import RecordedStep

_MOST_PROBES = 5
shape_and_type = operator.attrgetter("shape", "dtype")


class Probe:
    """One recorded step. Of what the loop carries, it has the tensors at its `entry` and `exit`.

    `unmasked` is the entry before any masks. A rehearsal leaves the loop as it is. One that
    `separates` gives the step an alias of each tensor of the state, which nothing else can reach.
    It `writes` a transcript if asked.
    """

    def __init__(
        self,
        loop: PythonLoop,
        rehearses: bool = False,
        separates: bool = False,
        writes: bool = False,
    ) -> None:
        call, self.recorder = loop.call, Recorder(rehearses)
        recorder, self.known = self.recorder, loop.locations
        self.entry_form, self.unmasked = flatten(loop.carried())
        self.entry, state = [*self.unmasked], loop.state
        if rehearses:
            frame: Sequence[Tensor] = [part.select(call.axis, call.time(0)) for part in call.x]
        else:
            frame, state = loop.begin()
        if separates:
            self.entry = [part[...] for part in self.unmasked]
            (state,) = build(self.entry_form, self.entry)
            recorder.watcher.aliases = {*map(id, self.entry)}
            recorder.writer = TranscriptWriter([*frame, *self.entry]) if writes else None
        elif call.masks is not None:
            self.entry = tensors_of([state, *loop.carried()[1:]])
        self.x = tuple([recorder.add_outside(part, "x", True) for part in frame])
        for part in self.entry:
            recorder.add_outside(part, "the state", True)
        self.state = state

        recorder.may_change = not rehearses and call.masks is None
        y, new = pair_of(recorder.record(call.step, build(call.x_form, frame), state))
        recorder.may_change = False
        self.locations, effect = changes([*recorder.watcher.locations.values()])
        self.locations += self._lasting_changes(new)
        self.exit_form, self.exit = flatten([new, *[location.get() for location in self.locations]])
        self.y_form, self.outputs = flatten(y)
        recorder.note_results((self.outputs, self.exit))
        self.y, self.new = self._slots(self.outputs), self._slots(self.exit)
        self._check_changed()
        self.operations, recorder.operations = tuple(recorder.operations), []
        self.ends: tuple[Slot, ...] = ()
        self.stop: Slot | None = None
        if not rehearses:
            y, new = loop.finish(y, new, self.locations), loop.state
        if call.until is not None:
            effect = self._ask(loop, y, new) or effect
        self.effect = recorder.watcher.effect or effect

    def _slots(self, tensors: Sequence[Tensor]) -> tuple[Slot, ...]:
        return tuple([self.recorder.slot_of(each, self.recorder.trains) for each in tensors])

    def _lasting_changes(self, new: Any) -> list[TensorContents]:
        """Those of tensors in place, but for a part of the state that the step then replaces."""
        changed = [*self.recorder.changed.values()]
        if not changed:
            return []
        kept = tensors_of([new, *[each.get() for each in self.known + self.locations]])
        replaced = {*map(id, self.entry)} - {*map(id, kept)}
        return [each for each in changed if id(each.owner) not in replaced]

    def _check_changed(self) -> None:
        """A tensor that is changed in place can be state only if nothing else shows its memory."""
        recorder = self.recorder
        if recorder.refusal or not recorder.changed:
            return
        inputs = [recorder.tensors[slot.index] for slot in recorder.outside.values()]
        inputs += recorder.read_by_unknown
        for location in recorder.changed.values():
            tensor = location.owner
            # The next step will change what this one leaves in the tensor's part of the state.
            later = [new for old, new in zip(self.entry, self.exit, strict=False) if old is tensor]
            for each in tensor, *later:
                is_input = each is not tensor and id(each) in recorder.outside
                others = [t for t in inputs + self.exit if t is not each] + self.outputs
                # Memory that cannot be resized is also NumPy's, or another library's.
                is_foreign = not each.untyped_storage().resizable()
                if is_input or is_foreign or _memory(each) in map(_memory, others):
                    name = location.name
                    recorder.refuse(f"the step changes {name}, and something shares its memory")
            if location.version is not None and location.version == private.count_of_writes(tensor):
                recorder.refuse(BEHIND_AUTOGRAD)

    def _ask(self, loop: PythonLoop, y: Any, state: Any) -> str | None:
        """Records `until`, and gives its side effect."""
        recorder, masks, draws = self.recorder, loop.call.masks, len(self.recorder.draws)
        if masks is not None and masks.live is not None:
            ends = tensors_of([y, loop.carried()])
            self.ends = tuple([recorder.add(each, VARYING) for each in ends])
        recorder.watcher.locations, recorder.first_own = {}, len(recorder.tensors)
        flag = recorder.record(loop.call.until, y, state)
        recorder.note_results(flag)
        if isinstance(flag, Tensor):
            self.stop = recorder.slot_of(flag)
        elif flag:
            recorder.refuse("until is always true")
        if not recorder.watcher.rehearses:
            loop.decide(flag)
        locations, effect = changes([*recorder.watcher.locations.values()])
        if locations or len(recorder.draws) > draws:
            return "until has a side effect"
        return effect

    def trouble(self) -> str | None:
        return self.recorder.refusal or self.effect

    def find_entry(self) -> None:
        """For a first step, whose locations were not known beforehand."""
        self.known = self.locations
        self.entry_form, self.entry = flatten([self.state, *[p.before for p in self.locations]])
        self.unmasked += self.entry[len(self.unmasked) :]

    def drift(self) -> str | None:
        """How what it carries differs at its exit from its entry, if it does."""
        if [location.identity for location in self.known] != [
            location.identity for location in self.locations
        ]:
            name = (self.locations or self.known)[-1].name
            return f"the step has a side effect: it does not always change just {name}"
        if self.entry_form != self.exit_form:
            return "the step turns its state into one of another form, or with other numbers"
        if [*map(shape_and_type, self.entry)] != [*map(shape_and_type, self.exit)]:
            return "the step turns its state into one of another shape or type"
        return None

    def doubt(self, earlier: Sequence[Probe]) -> str | None:
        """Why the next step might run other Python than this one, or read other tensors."""
        recorder, before = self.recorder, earlier[-1].recorder
        pure = [*itertools.takewhile(lambda probe: not probe.effect, earlier[::-1])]
        if found := self.trouble() or self.drift():
            return found
        entry = {id(old): new for old, new in zip(self.entry, self.exit, strict=True)}
        for old, new, unmasked in zip(self.entry, self.exit, self.unmasked, strict=True):
            # The step might also reach a tensor in another way, and go on reading that very one.
            is_shared = old is unmasked and not any(probe.has_made(old) for probe in pure)
            if entry[id(old)] is not new or (is_shared and old is not new):
                return "the step's state shares tensors with what else it reads"
        if not self._keeps_details():
            return "the step's state keeps changing its strides or its need of a gradient"
        for key, slot in recorder.outside.items():
            if not recorder.flags[slot.index] & VARYING and key not in before.slots:
                return "the step reads a tensor that none of PyTorch's operators made"
        return None

    def _keeps_details(self) -> bool:
        """Whether the next step would find those details of its state that this one may rely on."""
        recorder, pairs = self.recorder, [*zip(self.entry, self.exit, strict=True)]
        may_have_nodes = recorder.has_untracked or recorder.watcher.runs_script
        if may_have_nodes and any(a.requires_grad < b.requires_grad for a, b in pairs):
            return False
        if recorder.reads_details and any(a.requires_grad != b.requires_grad for a, b in pairs):
            return False
        is_strided = recorder.reads_details or recorder.originals or recorder.draws
        return not is_strided or all(_layout(a) == _layout(b) for a, b in pairs)

    def is_proof(self) -> bool:
        """Whether a rehearsal that separates stands for every step, without a second one."""
        recorder = self.recorder
        if self.trouble() or self.drift():
            return False
        if len({*map(id, self.exit)}) < len(self.exit) or not self._keeps_details():
            return False
        # A tensor that no operator made shares its memory with one that is known.
        held = [
            tensor
            for slot in recorder.outside.values()
            if type(tensor := recorder.tensors[slot.index]) is Tensor
            and not recorder.flags[slot.index] & VARYING
        ]
        pairs = zip(recorder.tensors, recorder.roots, strict=True)
        varying = (t for t, root in pairs if t is not None and recorder.flags[root] & VARYING)
        return not held or {*map(_memory, held)}.isdisjoint(map(_memory, varying))

    def has_made(self, tensor: Tensor) -> bool:
        slot = self.recorder.slots.get(id(tensor))
        return slot is not None and (id(tensor) not in self.recorder.outside or slot in self.x)

    def slots_read(self) -> set[Slot]:
        return {*_slots_in(each[1:3] for each in self.operations), *self.y, *self.new}

    def state_slots(self) -> tuple[Slot | None, ...]:
        slots = [self.recorder.outside.get(id(part)) for part in self.entry]
        return tuple([None if slot in slots[:place] else slot for place, slot in enumerate(slots)])

    def step(self) -> RecordedStep:
        """Call it once. It rehearses any custom backward methods, which may bring a refusal."""
        recorder, until, state = self.recorder, tuple(self.recorder.operations), self.state_slots()
        if recorder.trains:
            record_derivatives(recorder)
        inputs = {*self.x, *state}
        held = *[slot for slot in recorder.outside.values() if slot not in inputs], *recorder.given
        return RecordedStep(
            operations=self.operations,
            derivatives=tuple(recorder.derivatives),
            x=self.x,
            noise=tuple(recorder.draws),
            state=state,
            held=held,
            y=self.y,
            new=self.new,
            until=until,
            ends=self.ends,
            stop=self.stop,
            changed=frozenset(recorder.originals),
        )


def _slots_in(nest: Any) -> Any:
    for item in nest:
        if type(item) is tuple:
            yield from _slots_in(item)
        elif type(item) is Slot:
            yield item


def _memory(tensor: Tensor) -> int:
    return private.address_of(tensor.untyped_storage())


def _layout(tensor: Tensor) -> tuple[int, ...] | None:
    return None if tensor.is_contiguous() else tensor.stride()


def _separate(loop: PythonLoop, probe: Probe) -> None:
    """Gives tensors that only move along in the state, as in a delay line, new identities."""
    if loop.call.masks is not None or all(map(probe.has_made, probe.exit)):
        return
    if any(isinstance(location, ContainerItem | TensorContents) for location in probe.locations):
        return  # a container, or a tensor that is changed in place, must stay the one it is
    parts = [part if probe.has_made(part) else part[...] for part in probe.exit]
    loop.carry(build(probe.exit_form, parts))
    for old, part in zip(probe.exit, parts, strict=True):
        probe.recorder.slots[id(part)] = probe.recorder.slots[id(old)]
    probe.exit = parts


def probe_steps(loop: PythonLoop) -> tuple[list[Probe], str | None]:
    """The steps that were taken. Unless there is a doubt, the last one stands for all the rest."""
    probes = [Probe(loop)]
    doubt = None
    while not loop.has_ended():
        _separate(loop, probes[-1])
        probes.append(Probe(loop))
        earlier, last = probes[-2:]
        doubt = last.doubt(probes[:-1])
        is_hopeless = last.recorder.refusal or (last.effect and earlier.effect)
        if doubt is None or is_hopeless or len(probes) == _MOST_PROBES:
            break
    return probes, doubt


def rehearse(loop: PythonLoop, separates: bool = False, writes: bool = False) -> Probe | None:
    """A step that the loop does not take, if it can be run without any effect."""
    try:
        return Probe(loop, True, separates, writes)
    except (Exception, Forbidden):
        return None


def rehearse_call(function: Any, *arguments: Any) -> Any:
    """What the function gives. `Forbidden` if it is about to have a side effect."""
    return Recorder(rehearses=True).record(function, *arguments)
