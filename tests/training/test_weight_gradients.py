"""Weight gradients whose operands span several bands of columns and pieces of rows."""

import pytest
from cases import BOUNDS, KINDS, Case, error, same_bits

import rnnprim


@pytest.mark.parametrize("kind", ["projection", "lbr_gru", "vanilla_gru"])
def test_they_are_right_in_either_layout_and_on_any_threads(isa, kind):
    case = Case(**KINDS[kind], inputs=261, hidden=87, direction="concat")
    x, given = case.inputs(steps=2, batch=521)
    dy = case.uniform(2, 521, case.net.output_size)
    expected = case.reference.forward_train(x, **given)[2].backward(dy)
    names = [name for name in case.weights if name != "bias"]
    for precision in "f32", "bf16":
        net, results = case.net.astype(precision), []
        recording = net._run(x, **given, trains=True)[2]
        for threads, by_unit in (1, False), (2, True), (5, False):
            rnnprim.set_num_threads(threads)
            dx, _, _, totals = recording.backward(net._transposed, dy, None, by_unit=by_unit)
            results.append([dx, *([each[name] for each in totals] for name in names)])
        wanted = [expected.x, *(list(getattr(expected, name)[0]) for name in names)]
        assert error(results[0], wanted) < BOUNDS[precision]
        assert same_bits(results[1], results[0]) and same_bits(results[2], results[0])
