"""Fast recurrent networks on the CPU."""

import importlib as _importlib
import sys as _sys
import typing as _typing

# A program under `python -m rnnprim.onnxruntime` may set OMP_NUM_THREADS, which OpenMP and NumPy
# read only as they load. So for the launcher nothing loads, and it has this file run again later.
_argv = getattr(_sys, "argv", [])
if _argv[:1] != ["-m"] or _sys.orig_argv[-len(_argv) :][:1] != ["rnnprim.onnxruntime"]:
    try:
        from . import isa
    except ImportError as _error:
        if _error.name != "rnnprim._core.base":
            raise
        raise ImportError(
            f"{__path__[0]} is rnnprim's source, which has not been built. To use the installed "
            "package, start Python in another folder; to use this one, run `pip install -e .`"
        ) from None
    from ._runtime import threadpoolctl as _threadpoolctl  # noqa: F401
    from ._runtime.threads import get_num_threads, set_num_threads

if _typing.TYPE_CHECKING:
    from . import postgemm, reorder
    from ._core.product.gemm_int8 import gemm_int8
    from ._core.product.matmul import MatmulLayout, matmul, matmul_layout
    from ._core.rnn.stream import Stream
    from ._model.calibration import calibrate
    from ._model.model import Model, ModelStream
    from ._network.linear import Linear
    from ._network.report import CalibrationReport
    from ._network.rnn import RNN
    from ._network.training import Gradients, Tape
    from .formats import from_keras, from_onnx, from_torch, load, read_tensors

__version__ = "0.3.0"
__all__ = [
    "RNN",
    "CalibrationReport",
    "Gradients",
    "Linear",
    "MatmulLayout",
    "Model",
    "ModelStream",
    "Stream",
    "Tape",
    "calibrate",
    "from_keras",
    "from_onnx",
    "from_torch",
    "gemm_int8",
    "get_num_threads",
    "isa",
    "load",
    "matmul",
    "matmul_layout",
    "postgemm",
    "read_tensors",
    "reorder",
    "set_num_threads",
]

# Imported on first use, from these modules. A name that maps to itself is the module.
_LAZY = {
    "CalibrationReport": "_network.report",
    "Gradients": "_network.training",
    "Linear": "_network.linear",
    "MatmulLayout": "_core.product.matmul",
    "Model": "_model.model",
    "ModelStream": "_model.model",
    "RNN": "_network.rnn",
    "Stream": "_core.rnn.stream",
    "Tape": "_network.training",
    "calibrate": "_model.calibration",
    "from_keras": "formats",
    "from_onnx": "formats",
    "from_torch": "formats",
    "gemm_int8": "_core.product.gemm_int8",
    "load": "formats",
    "matmul": "_core.product.matmul",
    "matmul_layout": "_core.product.matmul",
    "onnxruntime": "onnxruntime",  # not in __all__, where it would hide ONNX Runtime's own name
    "postgemm": "postgemm",
    "read_tensors": "formats",
    "reorder": "reorder",
    "torch": "torch",  # not in __all__, since it needs PyTorch
}

# Pickles of version 0.1 look in these modules for classes that the package itself offers.
for _name in "_calibrate", "_core.stream", "_linear", "_training":
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'rnnprim' has no attribute {name!r}")
        module = _importlib.import_module(f".{_LAZY[name]}", __name__)
        globals()[name] = module if _LAZY[name] == name else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
