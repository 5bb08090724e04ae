"""`rnnprim.onnxruntime.InferenceSession` does all that ONNX Runtime's does."""

import abc
import collections
import copy
import gc
import inspect
import multiprocessing
import os
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from cases import same_bits
from onnx_models import assert_close, detector, detector_feeds, noise, parse

import rnnprim
from rnnprim.onnxruntime import InferenceSession, patch, report, unpatch

Original = ort.InferenceSession
CPU, AZURE, CUDA = (f"{name}ExecutionProvider" for name in ("CPU", "Azure", "CUDA"))
FEEDS = detector_feeds()
ort_value = ort.OrtValue.ortvalue_from_numpy


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = detector()
    model.producer_name, model.doc_string, model.graph.doc_string = "maker", "about", "inner"
    onnx.helper.set_model_props(model, {"rate": "16000"})
    onnx.save(model, "m.onnx")
    yield
    unpatch()


def options(**settings):
    made = ort.SessionOptions()
    for name, value in settings.items():
        setattr(made, name, value)
    return made


def engine():
    return report()[-1].engine


def outcome(call, *arguments, **keywords):
    """What a call gives; or the type and the words of its error, and what that is chained to."""
    try:
        return call(*arguments, **keywords)
    except Exception as error:
        return type(error), str(error).partition("Invoked with")[0], type(error.__context__)


def assert_same_results(session, feeds=FEEDS, original=None):
    assert_close(session.run(None, feeds), (original or Original("m.onnx")).run(None, feeds))


def described(arguments):
    return [(a.name, a.type, a.shape, str(a), isinstance(a, ort.NodeArg)) for a in arguments]


@pytest.mark.parametrize("source", [str, Path, lambda name: Path(name).read_bytes()])
def test_a_recurrent_model_runs_in_rnnprim_and_opens_no_real_session(source):
    session = InferenceSession(path_or_bytes=source("m.onnx"), providers=[CPU], unknown=1)
    names = [each.name for each in session.get_outputs()]
    outputs = session.run(output_names=names, input_feed=FEEDS, run_options=ort.RunOptions())
    assert same_bits(outputs, rnnprim.Model("m.onnx").run(None, FEEDS))
    assert session.get_inputs() and session.get_modelmeta() and session.get_providers()
    assert report()[-1][1:4] == ("rnnprim", None, 1)
    assert not session._rnnprim_engines._real


def test_all_that_a_session_tells_is_the_originals():
    model = onnx.load("m.onnx")
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "inferred"
    model.graph.input.append(onnx.helper.make_tensor_value_info("bias", 1, [16]))
    onnx.save(model, "m.onnx")
    given = options(intra_op_num_threads=1, logid="mine")
    given.add_free_dimension_override_by_name("N", 2)
    ours, theirs = InferenceSession("m.onnx", given), Original("m.onnx", given)
    assert engine() == "rnnprim"
    assert {name for name in dir(ours) if name[0] != "_"} == {n for n in dir(theirs) if n[0] != "_"}
    assert all(hasattr(ours, name) for name in vars(theirs))
    assert inspect.signature(InferenceSession) == inspect.signature(Original)
    for name in "get_inputs", "get_outputs", "get_overridable_initializers":
        assert described(getattr(ours, name)()) == described(getattr(theirs, name)())
    for name in "get_providers", "get_provider_options", "end_profiling", "get_tuning_results":
        assert outcome(getattr(ours, name)) == outcome(getattr(theirs, name))
    for name in (name for name in dir(ort.ModelMetadata) if name[0] != "_"):
        assert getattr(ours.get_modelmeta(), name) == getattr(theirs.get_modelmeta(), name)
    assert (ours.get_session_options().logid, ours._model_path) == ("mine", "m.onnx")
    assert_same_results(ours, FEEDS | {"bias": noise(16)})
    assert engine() == "rnnprim"


@pytest.mark.parametrize(
    "arguments",
    [
        ("gone.onnx",),
        (".",),
        ("",),
        (b"",),
        (b"not a model",),
        ("cut.onnx",),
        ("future.onnx",),
        ("saved.safetensors",),
        (bytearray(3),),
        (None,),
        ("m.onnx", "options"),
        ("m.onnx", None, [CPU], [{}, {}]),
        ("m.onnx", None, [[CPU, {}]]),
        ("m.onnx", None, {CPU}),
        ("m.onnx", None, CPU),
        ("m.onnx", None, ["NoSuchProvider"]),
        ("m.onnx", None, [CUDA]),
        ("m.onnx", None, [CPU, CPU]),
        ("m.onnx", None, [(CUDA, {"device_id": 0}), CPU]),
        ("m.onnx", None, (AZURE, CPU), [{}, {}]),
        ("m.onnx", None, []),
    ],
    ids=str,
)
@pytest.mark.parametrize("enable_fallback", [0, 1])
def test_opening_raises_warns_and_prints_as_the_original(
    arguments, enable_fallback, recwarn, capsys
):
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:-40])
    rnnprim.Model("m.onnx").save("saved.safetensors")
    future = detector()
    future.ir_version = 99
    onnx.save(future, "future.onnx")

    def observe(kind):
        recwarn.clear()
        result = outcome(lambda: kind(*arguments, enable_fallback=enable_fallback).get_providers())
        return result, {str(each.message) for each in recwarn}, capsys.readouterr().out

    warnings.simplefilter("always")
    assert observe(InferenceSession) == observe(Original)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("providers", [None, [], [AZURE, CPU], [CUDA, CPU], [CUDA], [(CPU, {})]])
def test_providers_that_come_down_to_the_cpu_run_in_rnnprim(providers):
    session = InferenceSession("m.onnx", providers=providers)
    assert_same_results(session)
    assert engine() == "rnnprim"
    assert session.io_binding()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_another_provider_that_is_present_and_first_has_the_session(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, AZURE, CPU])
    session = InferenceSession("m.onnx", providers=[AZURE, CUDA, CPU])
    assert report()[-1][1:3] == ("onnxruntime", f"{CUDA} is asked for")
    rows = len(report())
    for providers, expected in ([CPU, CUDA], "rnnprim"), ([CUDA], "onnxruntime"):
        session.set_providers(providers)
        assert_same_results(session)
        assert (engine(), len(report())) == (expected, rows)


@pytest.mark.parametrize(
    "names, feeds",
    [
        (None, FEEDS | {"x": FEEDS["x"].astype(np.float64)}),
        (None, FEEDS | {"x": ort_value(FEEDS["x"].astype(np.float64))}),
        (None, FEEDS | {"x": FEEDS["x"][0]}),
        (None, FEEDS | {"h": noise(1, 3, 24)}),
        (None, FEEDS | {"gain": 0.5}),
        (None, FEEDS | {"gain": np.float32(0.5)}),
        (None, FEEDS | {"other": FEEDS["x"]}),
        (None, {"x": FEEDS["x"]}),
        (None, list(FEEDS.values())),
        (["other"], FEEDS),
        ("y", FEEDS),
    ],
)
def test_a_wrong_call_has_the_originals_error(names, feeds):
    session = InferenceSession("m.onnx")
    expected = outcome(Original("m.onnx").run, names, feeds)
    assert issubclass(expected[0], Exception)
    assert outcome(session.run, names, feeds) == expected
    assert engine() == "onnxruntime" and report()[-1].reason
    assert_same_results(session)
    assert report()[-1][1:4] == ("rnnprim", None, 2)


@pytest.mark.parametrize("form", [np.ndarray.tolist, ort_value, np.asfortranarray, np.ma.array])
def test_other_forms_of_a_feed_run_in_rnnprim(form):
    feeds = collections.OrderedDict(FEEDS | {"x": form(FEEDS["x"]), "gain": [0.5]})
    assert_same_results(InferenceSession("m.onnx"), feeds)
    assert engine() == "rnnprim"


def test_no_rows_are_answered_and_not_passed_on():
    y, _ = InferenceSession("m.onnx").run(None, detector_feeds(rows=0))
    assert (y.shape, engine()) == ((0, 3), "rnnprim")


def test_a_model_whose_calls_keep_being_refused_is_asked_no_more():
    session, asked = InferenceSession("m.onnx"), []

    class Failing:
        def run(self, *arguments):
            asked.append(arguments)
            raise MemoryError("no room")

    session._rnnprim_engines.model = Failing()
    for _ in range(12):
        assert_same_results(session)
    assert (len(asked), report()[-1].reason) == (8, "MemoryError: no room")


def test_run_options_can_stop_a_call():
    stop = ort.RunOptions()
    stop.terminate = True
    expected = outcome(Original("m.onnx").run, None, FEEDS, stop)
    assert outcome(InferenceSession("m.onnx").run, None, FEEDS, stop) == expected
    endless = parse("""(float x, bool go) => (float y) {
        y = Loop("", go, x) <body = b (int64 i, bool c, float a) => (bool d, float e) {
            d = Identity(c)
            e = Neg(a)
        }>
    }""")
    session, stop.terminate = InferenceSession(endless.SerializeToString()), False
    assert engine() == "rnnprim"
    threading.Timer(0.05, setattr, (stop, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, {"x": noise(), "go": np.array(True)}, stop)


def test_the_other_ways_to_run_go_to_a_real_session():
    session, expected = InferenceSession("m.onnx"), Original("m.onnx").run(["y"], FEEDS)
    binding = session.io_binding()
    for name, array in FEEDS.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert same_bits(binding.copy_outputs_to_cpu(), expected)
    values = session.run_with_ort_values(None, {name: ort_value(x) for name, x in FEEDS.items()})
    assert same_bits([values[0].numpy()], expected)
    assert report()[-1][1:4] == ("onnxruntime", "run_with_ort_values was called", 2)
    session = InferenceSession("m.onnx", options(intra_op_num_threads=2))
    done, got = threading.Event(), []
    session.run_async(["y"], FEEDS, lambda y, *_: (got.extend(y), done.set()), None)
    assert done.wait(60)
    assert_close(got, expected)


@pytest.mark.parametrize("is_external", [False, True])
def test_the_real_session_has_the_file_and_the_options_as_they_were(is_external):
    onnx.save(detector(), "m.onnx", save_as_external_data=is_external, location="m.data")
    given, expected = options(logid="first"), Original("m.onnx").run(None, FEEDS)
    session = InferenceSession("m.onnx", given)
    assert engine() == "rnnprim"
    given.logid = "second"
    Path("m.onnx").write_bytes(b"rewritten")
    Path("m.data").unlink(missing_ok=True)
    values = session.run_with_ort_values(None, {name: ort_value(x) for name, x in FEEDS.items()})
    assert same_bits([value.numpy() for value in values], expected)
    assert session._sess.session_options.logid == "first"


@pytest.mark.parametrize("way", ["initializer", "external", "file"])
def test_weights_in_the_options_are_honoured(way):
    model, other = detector(), noise(24, 3, seed=5)
    if way != "initializer":
        dense = next(tensor for tensor in model.graph.initializer if tensor.name == "dense")
        onnx.external_data_helper.set_external_data(dense, "dense")
    onnx.save(model, "m.onnx")
    given, value = options(), ort_value(other)
    if way == "initializer":
        given.add_initializer("dense", value)
    elif way == "external":
        given.add_external_initializers(["dense"], [value])
    else:
        given.add_external_initializers_from_files_in_memory(["dense"], [other], [other.nbytes])
    original = Original("m.onnx", given)
    assert not np.allclose(original.run(None, FEEDS)[0], Original("m.onnx").run(None, FEEDS)[0])
    assert_same_results(InferenceSession("m.onnx", given), original=original)
    assert report()[-1].reason.startswith("the options")


def test_options_that_write_files_still_do():
    InferenceSession("m.onnx", options(optimized_model_filepath="fused.onnx"))
    assert "GRU" in {node.op_type for node in onnx.load("fused.onnx").graph.node}
    session = InferenceSession("m.onnx", options(enable_profiling=True))
    session.run(None, FEEDS)
    assert "GRU" in Path(session.end_profiling()).read_text()


def test_a_session_is_copied_and_pickled_no_more_and_no_less_than_the_original():
    session, original = InferenceSession("m.onnx"), Original("m.onnx")
    for way in pickle.dumps, copy.deepcopy:
        assert outcome(way, session)[0] is outcome(way, original)[0] is TypeError
    assert_same_results(copy.copy(session))
    assert pickle.loads(pickle.dumps(InferenceSession)) is InferenceSession
    assert not hasattr(InferenceSession.__new__(InferenceSession), "_sess")


class Reopening(InferenceSession, abc.ABC):
    def __init__(self, path):
        super().__init__(path)
        self.model = self.path = path

    def __getstate__(self):
        return self.path

    def __setstate__(self, path):
        self.__init__(path)

    def run(self, *arguments):
        return [2 * y for y in super().run(*arguments)]


def test_a_subclass_may_have_its_own_names_and_pickle_itself():
    session = pickle.loads(pickle.dumps(Reopening("m.onnx")))
    assert_close([y / 2 for y in session.run(None, FEEDS)], Original("m.onnx").run(None, FEEDS))
    assert engine() == "rnnprim"
    assert not isinstance(Original("m.onnx"), Reopening)


def test_sessions_and_classes_from_before_the_patch_go_on_working():
    class Early(ort.InferenceSession):
        def __init__(self, path):
            ort.InferenceSession.__init__(self, path)

        def run(self, *arguments):
            return ort.InferenceSession.run(self, *arguments)

    before = Original("m.onnx")
    with patch():
        assert isinstance(before, ort.InferenceSession)
        assert_same_results(Early("m.onnx"))
        during = ort.InferenceSession("m.onnx")
    assert isinstance(during, ort.InferenceSession)
    assert_same_results(during)
    assert engine() == "rnnprim"


def test_patches_may_be_repeated_and_nested():
    unpatch()
    patch()
    patch()
    with patch():
        pass
    assert ort.InferenceSession is InferenceSession
    unpatch()
    unpatch()
    assert ort.InferenceSession is Original
    with pytest.raises(KeyError), patch():
        raise KeyError
    assert ort.InferenceSession is Original


def test_threads_share_a_session_and_all_their_calls_are_counted():
    session = InferenceSession("m.onnx")
    feeds = [detector_feeds(rows=1 + i % 5, seed=i) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert len({id(real) for real in pool.map(lambda _: session._sess, range(8))}) == 1
        results = list(pool.map(lambda each: session.run(None, each), feeds))
    assert report()[-1].calls == 200
    assert all(same_bits(y, session.run(None, x)) for x, y in zip(feeds, results, strict=True))


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_both_engines():
    session = InferenceSession("m.onnx", options(intra_op_num_threads=1))
    expected = session.run(None, FEEDS)

    def work():
        is_right = same_bits(session.run(None, FEEDS), expected) and session.get_outputs()[0].shape
        os._exit(0 if is_right else 1)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_closed_session_is_freed_at_once_and_keeps_its_row():
    session = InferenceSession("m.onnx")
    session.run(None, FEEDS)
    gc.disable()
    try:
        references = weakref.ref(session), weakref.ref(session._rnnprim_engines.model)
        del session
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    row = report()[-1]
    assert row._fields == ("source", "engine", "reason", "calls", "seconds") and row.seconds > 0
    lines = str(report()).splitlines()
    assert lines[0].split() == ["source", "engine", "calls", "seconds", "reason"]
    assert lines[-1].split()[:3] == ["m.onnx", "rnnprim", "1"]
