"""ONNX's own test cases for each supported operator, from the installed onnx package.

Each passes, or is refused with its cause. None may give a wrong result.
"""

import importlib
import re

import pytest
from node_cases import check, collect
from onnx.backend.test.case import model as model_cases
from restated_cases import runnable

from rnnprim._model.operators import OPERATORS

pytestmark = [pytest.mark.recent, pytest.mark.slow]

# What docs/models.md says is refused.
REFUSED = re.compile(
    r"type |training_mode=1|BatchNormalization with 3|block_size"
    r"|opset (8|[3-9]\d)\b|output_dtype|dilations together|reduction='mean'|softmax_precision=11"
    r"|training_mode is true|expected -?\d+ to \d+"
)
WITHOUT_CASES = re.compile(r"\.|SimplifiedLayerNormalization|GlobalLpPool")


@pytest.fixture(scope="module")
def cases():
    found = {name: [] for name in OPERATORS}
    importlib.import_module(f"{model_cases.__name__}.sequence")  # which makes its cases
    stems = tuple(name.lower() for name in OPERATORS)
    for case in [*collect(stems), *model_cases._SimpleModelTestCases]:
        operators = {node.op_type for node in case.model.graph.node}
        if OPERATORS.keys() >= operators and "_expanded" not in case.name:
            for operator in operators:
                found[operator].append(runnable(case))
    return found


def passes(case, as_constants):
    try:
        check(case, as_constants)
    except ValueError as error:
        assert REFUSED.search(str(error)), case.name
        return False
    return True


@pytest.mark.parametrize("as_constants", [False, True])
@pytest.mark.parametrize("operator", sorted(n for n in OPERATORS if not WITHOUT_CASES.search(n)))
def test_an_operator_passes_its_cases_or_names_what_it_lacks(cases, operator, as_constants):
    outcomes = [passes(case, as_constants) for case in cases[operator]]
    assert any(outcomes)
    assert all(outcomes) or operator != "Einsum"
