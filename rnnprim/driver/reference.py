"""The float64 reference: what `rnnprim.RNN` should compute, slowly, in NumPy alone.

`Reference` takes `rnnprim.RNN`'s arguments and has its methods, so one line can drive either:

    y, state = Reference("lstm", w, u, b)(x, state, lengths=lengths)
    y, state, tape = Reference("lstm", w, u, b).linearized(scales).forward_train(x)
    gradients = tape.backward(dy, dstate)

It trusts its arguments, and shares no code with the kernels.
"""

from ._reference import Gradients, Reference, Tape
from ._rounding import round_to

__all__ = ["Gradients", "Reference", "Tape", "round_to"]
