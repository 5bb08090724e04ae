"""ONNX's own test cases for each supported operator, from the installed onnx package.

Each passes, or is refused with its cause. None may give a wrong result.
"""

import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import rnnprim
from rnnprim._model.operators import OPERATORS

pytestmark = [pytest.mark.recent, pytest.mark.slow]

# What docs/models.md says is refused: at load, and then in a run.
AT_LOAD = re.compile(
    r"type |MaxPool with 2 outputs|training_mode=1|BatchNormalization with 3|block_size|diagonal"
    r"|opset (8|18|[3-9]\d)\b|output_dtype|dilations together|reduction='mean'"
)
IN_A_RUN = re.compile(r"training_mode is true|expected -?\d+ to \d+")


@pytest.fixture(scope="module")
def cases():
    """Importing a module makes its cases, and some of the others take long."""
    stems = tuple(name.lower() for name in OPERATORS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "").startswith(stems):
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    found = {name: [] for name in OPERATORS}
    for case in node_cases._NodeTestCases:
        operators = [node.op_type for node in case.model.graph.node]
        if OPERATORS.keys() >= {*operators} and "_expanded" not in case.name:
            found[operators[0]].append(case)
    return found


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def outcome(case, as_constants=False):
    """ "passed", or the refusal. With constants the case takes the path that folds."""
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    ((inputs, outputs),) = case.data_sets
    try:
        model = rnnprim.Model(proto)
    except ValueError as error:
        assert AT_LOAD.search(str(error)), case.name
        return str(error)
    feeds = {
        p.name: np.asarray(as_array(x)) for p, x in zip(proto.graph.input, inputs, strict=True)
    }
    try:
        if as_constants:
            proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, feeds.values(), feeds))
            model, feeds = rnnprim.Model(proto), {}
        results = model.run(None, feeds)
    except ValueError as error:
        assert IN_A_RUN.search(str(error)), case.name
        return str(error)
    for got, expected in zip(results, map(np.asarray, map(as_array, outputs)), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), case.name
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(got, expected, 1e-3, 2e-6, err_msg=case.name)
        else:
            np.testing.assert_array_equal(got, expected, case.name)
    return "passed"


@pytest.mark.parametrize("as_constants", [False, True])
@pytest.mark.parametrize(
    "operator", sorted(name for name in OPERATORS if "Sequence" not in name and "." not in name)
)
def test_an_operator_passes_its_cases_or_names_what_it_lacks(cases, operator, as_constants):
    outcomes = [outcome(case, as_constants) for case in cases[operator]]
    assert outcomes
    assert "passed" in outcomes or operator in ("Cast", "CastLike", "Einsum")  # all in other floats
