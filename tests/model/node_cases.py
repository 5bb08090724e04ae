"""Runs ONNX's own node tests, from the installed onnx package.

    python tests/model/node_cases.py [--refused]

counts all of them, and names those that give a wrong result, or also those that are refused.
"""

import collections
import importlib
import pkgutil
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node as definitions

import rnnprim


def collect(stems=("",)):
    """The cases of the modules whose names start so. Importing one makes its cases."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(definitions.__path__):
            if module.name.replace("_", "").startswith(stems):
                importlib.import_module(f"{definitions.__name__}.{module.name}")
    return definitions._NodeTestCases


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return np.asarray(onnx.numpy_helper.to_array(value) if is_proto else value)


def check(case, as_constants=False):
    """Raises ValueError for a refusal, and AssertionError for a wrong result.

    With constants the case takes the path that folds.
    """
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    model = rnnprim.Model(proto)
    ports = model.get_inputs()
    for inputs, outputs in case.data_sets:
        feeds = {port.name: as_array(x) for port, x in zip(ports, inputs, strict=True)}
        if as_constants:
            proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, feeds.values(), feeds))
            model, feeds = rnnprim.Model(proto), {}
        for got, expected in zip(model.run(None, feeds), map(as_array, outputs), strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), case.name
            if expected.dtype == np.float16:  # the expected values were rounded at every step
                np.testing.assert_allclose(got, expected, 4e-3, 1e-3, err_msg=case.name)
            elif expected.dtype.kind == "f":
                floor = max(case.atol, 2e-6)
                if "dft" in case.name or "stft" in case.name:  # each bin sums the whole signal
                    floor *= np.abs(expected).max()
                np.testing.assert_allclose(
                    got, expected, max(case.rtol, 1e-3), floor, True, case.name
                )
            else:
                np.testing.assert_array_equal(got, expected, case.name)


def main():
    counts = collections.Counter(passed=0, refused=0, wrong=0)
    for case in collect():
        try:
            check(case)
            counts["passed"] += 1
        except ValueError as error:
            counts["refused"] += 1
            if "--refused" in sys.argv:
                print(f"refused {case.name}: {error}")
        except AssertionError:
            counts["wrong"] += 1
            print(f"wrong {case.name}")
    for outcome, count in counts.items():
        print(f"{outcome}: {count} of {counts.total()} ({count / counts.total():.1%})")
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
