"""LinearAttention and CausalConvWithState, beside ONNX's reference and ONNX Runtime."""

import numpy as np
import pytest
from cases import same_bits
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx_models import assemble, assert_close, assert_matches, noise

import rnnprim

pytestmark = pytest.mark.recent
ATTENTION, CONVOLUTION, OWN = "LinearAttention", "CausalConvWithState", "com.microsoft"


def model_of(operator, feeds, outputs=2, domain="", fixed=(), **attributes):
    """A feed of None is left out, and those named `fixed` become constants."""
    names = ["" if x is None else name for name, x in feeds.items()]
    results = ["y", "present", "third"][:outputs]
    node = helper.make_node(operator, names, results, domain=domain, **attributes)
    constants = {name: feeds[name] for name in fixed}
    model = assemble([node], given(feeds, fixed), constants, results, 21 if domain else 29)
    model.opset_import.append(helper.make_opsetid(OWN, 1))
    return model


def given(feeds, fixed=()):
    return {name: x for name, x in feeds.items() if x is not None and name not in fixed}


def attention_feeds(rule, heads, steps=19, rows=2, by_key=False, has_past=True):
    (q, k, v), lead = heads, (rows, steps)
    decay = -np.abs(noise(*lead, v * 5 if by_key else v, scale=0.3))
    return {
        "q": noise(*lead, q * 5),
        "k": noise(*lead, k * 5, seed=1, scale=0.4),
        "v": noise(*lead, v * 37),
        "past": noise(rows, v, 5, 37) if has_past else None,
        "decay": decay if "gated" in rule else None,
        "beta": np.abs(noise(*lead, 1 if by_key else v, scale=0.4)) if "delta" in rule else None,
    }


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("heads", [(2, 2, 2), (6, 2, 2), (2, 2, 6)])
def test_attention_gives_the_references_three_outputs(isa, rule, heads):
    q, k, v = heads
    options = {"by_key": q > k, "has_past": v == k}
    counts = {"q_num_heads": q, "kv_num_heads": k, "v_num_heads": v if v > k else 0}
    feeds = attention_feeds(rule, heads, **options)
    proto = model_of(ATTENTION, feeds, 3, update_rule=rule, scale=0.5 * (q > k), **counts)
    ours, theirs = rnnprim.Model(proto), ReferenceEvaluator(proto)
    for steps, rows in (19, 2), (1, 1), (0, 2):
        feeds = given(attention_feeds(rule, heads, steps, rows, **options))
        assert_close(ours.run(None, feeds), theirs.run(None, feeds))


@pytest.mark.parametrize(
    "heads", [(2, 2, 2), (6, 2, 2), (2, 2, 6), (1, 1, 4), (4, 2, 4), (2, 4, 4)]
)
@pytest.mark.parametrize("by_key", [False, True])
def test_attention_shares_heads_as_onnx_runtime_does(heads, by_key):
    feeds = attention_feeds("gated_delta", heads, by_key=by_key)
    proto = model_of(ATTENTION, feeds, domain=OWN, q_num_heads=heads[0], kv_num_heads=heads[2])
    assert_matches(proto, feeds)


def convolution_feeds(steps=9, rows=2, channels=20, taps=4, dilation=1):
    past = noise(rows, channels, (taps - 1) * dilation, seed=1)
    weights = {"w": noise(channels, 1, taps), "bias": noise(channels)}
    return {"x": noise(rows, channels, steps), **weights, "past": past}


@pytest.mark.parametrize(("channels", "taps", "dilation"), [(20, 4, 1), (3, 3, 2), (1, 1, 1)])
@pytest.mark.parametrize("absent", [(), ("bias", "past")])
def test_the_convolution_gives_the_references_outputs(isa, channels, taps, dilation, absent):
    def feeds(steps):
        return convolution_feeds(steps, 2, channels, taps, dilation) | dict.fromkeys(absent)

    activation = "none" if absent else "silu"
    proto = model_of(CONVOLUTION, feeds(9), activation=activation, dilation=dilation)
    ours, theirs = rnnprim.Model(proto), ReferenceEvaluator(proto)
    for steps in 120, 2, 1, 0:
        assert_close(ours.run(None, given(feeds(steps))), theirs.run(None, given(feeds(steps))))


@pytest.mark.parametrize("channels_last", [0, 1])
def test_the_convolution_takes_both_of_onnx_runtimes_layouts(channels_last):
    feeds = convolution_feeds(dilation=2)
    for name in ("x", "past") if channels_last else ():
        feeds[name] = feeds[name].swapaxes(1, 2).reshape(2, -1, 4, 5)
    attributes = {"activation": "swish", "dilation": 2, "channels_last": channels_last}
    assert_matches(model_of(CONVOLUTION, feeds, domain=OWN, **attributes), feeds)


def test_the_convolution_reads_a_slice_with_a_longer_state_and_captures_its_input():
    feeds = convolution_feeds(steps=3)
    y, _ = rnnprim.Model(model_of(CONVOLUTION, feeds)).run(None, feeds)
    x, past = feeds["x"].swapaxes(1, 2), np.concatenate([noise(2, 20, 2), feeds["past"]], 2)
    wide = feeds | {"x": np.pad(x, [(0, 0), (0, 0), (3, 2)], constant_values=9), "past": past}
    attributes = {"channels_last": 1, "state_channels_last": 0, "state_length": 5}
    attributes |= {"input_channel_offset": 3, "input_channels": 20, "state_update_capacity": 4}
    got = rnnprim.Model(model_of(CONVOLUTION, wide, 3, OWN, **attributes)).run(None, wide)
    state = np.concatenate([past, feeds["x"]], 2)[..., -5:]
    assert_close(got, [y.swapaxes(1, 2), state, np.pad(x, [(0, 0), (0, 1), (0, 0)])])


def layer(operator, steps=9, rows=2):
    """Its feeds, the axis of steps in each that has one, and its attributes."""
    if operator == CONVOLUTION:
        return (
            convolution_feeds(steps, rows),
            {"x": 2},
            {"activation": "silu", "fixed": ("w", "bias")},
        )
    axes = dict.fromkeys(["q", "k", "v", "decay", "beta"], 1)
    feeds = attention_feeds("gated_delta", (2, 2, 2), steps, rows)
    return feeds, axes, {"q_num_heads": 2, "kv_num_heads": 2}


def stepped(model, feeds, axes):
    """The output of each step of a stream, and the state after it."""
    stream = model.stream({"past": "present"}, past=feeds["past"])
    for t in range(next(feeds[name].shape[axis] for name, axis in axes.items())):
        (y,) = stream.step(**{name: feeds[name].take([t], axis) for name, axis in axes.items()})
        yield y, stream.state["past"]


@pytest.mark.parametrize("operator", [ATTENTION, CONVOLUTION])
def test_a_stream_has_the_bits_of_one_call(isa, operator):
    feeds, axes, attributes = layer(operator, 120)
    model = rnnprim.Model(model_of(operator, feeds, **attributes))
    outputs, states = zip(*stepped(model, feeds, axes), strict=True)
    whole = model.run(None, given(feeds, ("w", "bias")))
    assert same_bits([np.concatenate(outputs, max(axes.values())), states[-1]], whole)


@pytest.mark.parametrize("operator", [ATTENTION, CONVOLUTION])
@pytest.mark.parametrize("steps", [1, 2, 20])
def test_a_window_holds_the_last_states(operator, steps):
    feeds, axes, attributes = layer(operator, steps)
    plain = rnnprim.Model(model_of(operator, feeds, **attributes))
    states = [np.zeros_like(feeds["past"])] * 3 + [
        state for _, state in stepped(plain, feeds, axes)
    ]
    feeds["past"] = np.stack([np.nan * feeds["past"]] * 2 + [feeds["past"]])
    model = rnnprim.Model(model_of(operator, feeds, 2, OWN, state_window=3, **attributes))
    assert same_bits(model.run(["present"], given(feeds, ("w", "bias"))), [np.stack(states[-3:])])


@pytest.mark.parametrize("operator", [ATTENTION, CONVOLUTION])
@pytest.mark.parametrize("domain", ["", OWN])
def test_new_lengths_and_batches_need_few_plans(operator, domain):
    feeds, _, attributes = layer(operator)
    model = rnnprim.Model(model_of(operator, feeds, 2, domain, **attributes))
    for steps in range(40, 70):
        model.run(None, given(layer(operator, steps, steps - 15)[0], ("w", "bias")))
    assert model._whole.plans_made <= 3


@pytest.mark.parametrize(
    ("operator", "change", "attributes", "message"),
    [
        (ATTENTION, {"decay": None}, {}, "needs the input decay"),
        (ATTENTION, {}, {"update_rule": "gated"}, "takes no input beta"),
        (ATTENTION, {}, {"update_rule": "other"}, "attribute update_rule"),
        (ATTENTION, {}, {"q_num_heads": 3}, "one must divide the other"),
        (ATTENTION, {}, {"v_num_heads": 3}, "v_num_heads=3"),
        (ATTENTION, {"k": noise(2, 9, 12)}, {}, "key has heads of 6"),
        (ATTENTION, {"v": noise(2, 8, 74)}, {}, "value has shape"),
        (ATTENTION, {"beta": noise(2, 9, 3)}, {}, "beta has shape"),
        (ATTENTION, {"past": noise(2, 2, 5, 36)}, {}, "past_state has shape"),
        (CONVOLUTION, {"past": noise(2, 20, 2)}, {}, "past_state has shape"),
        (CONVOLUTION, {"w": noise(19, 1, 4)}, {}, "weight has shape"),
        (CONVOLUTION, {}, {"dilation": 0}, "dilation is 0"),
    ],
)
def test_a_fault_is_named(operator, change, attributes, message):
    feeds, _, usual = layer(operator)
    proto = model_of(operator, feeds | change, **usual | attributes)
    with pytest.raises(ValueError, match=message):
        rnnprim.Model(proto).run(None, given(feeds | change, ("w", "bias")))
