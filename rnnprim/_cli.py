"""The `rnnprim` command."""

import argparse
import os
import re
import signal
import sys
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

import rnnprim

from ._runtime.checks import Array
from ._storage.files import blame, replace_atomically
from .formats._files import load, open_model, read_tensors
from .formats._keras import Undescribed
from .formats._recipe import pick

_FOREIGN_SUFFIXES = (".pt", ".pth", ".npz", ".onnx", ".keras", ".h5")
_KERAS_OPTIONS = {  # the keywords of `load`, each with its values, or None for a switch
    "activation": "tanh, sigmoid, relu, leaky_relu or linear",
    "recurrent_activation": "sigmoid, hard_sigmoid, hard_sigmoid_0.2 or hard_sigmoid_1/6",
    "merge_mode": "concat or sum",
    "reset_after": None,
    "go_backwards": None,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Gives 0, or 1 if it failed, or 2 if the arguments are wrong."""
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`; Python flushes once more when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["bench"]:  # its options are order-dependent, so argparse must not see them
        from . import driver

        return driver.main(words[1:])
    try:
        args = _parser().parse_args(words)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(f"warning: {text}", file=sys.stderr)
            args.action(args)
    except BrokenPipeError:
        raise
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        print(f"rnnprim {args.command}: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    text = " ".join(str(error).splitlines()) or type(error).__name__
    return _as_options(text.replace("pick one with name=", "pick one with --name"))


def _as_options(text: str) -> str:
    """Messages ask for a keyword as `keyword=`, with no value."""
    keywords = "|".join([*_KERAS_OPTIONS, "nonlinearity"])
    return re.sub(rf"\b({keywords})=(?![\w'\"{{])", lambda match: _option(match[1]), text)


def _option(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _file_name(text: str) -> str:
    if not text:  # as from an unset shell variable
        raise argparse.ArgumentTypeError("the file name is empty")
    return text


def _parser() -> _Parser:
    parser = _Parser(prog="rnnprim", description="Recurrent networks on the CPU.")
    parser.add_argument("--version", action="version", version=f"rnnprim {rnnprim.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, action: object, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(action=action)
        return added

    command("info", _info, "show the CPU's features and the kernels chosen")
    inspect = command("inspect", _inspect, "list the recurrent layers in a model file")
    run = command("run", _run, "run a model on an array")
    convert = command("convert", _convert, "save a model in rnnprim's format, in any precision")
    command("bench", None, "check and time problems given in benchdnn's syntax")

    for each in (inspect, run, convert):
        each.add_argument(
            "model",
            type=_file_name,
            help="an rnnprim, PyTorch, safetensors, npz, ONNX or Keras file",
        )
        each.add_argument(
            "--whole",
            action="store_true",
            help="all of an ONNX or saved model, whose inputs and outputs are in .npz files",
        )
    for each, output in ((run, "the .npy file for y"), (convert, "the .safetensors file to write")):
        each.add_argument(
            "-o", "--output", required=True, type=_file_name, metavar="FILE", help=output
        )
        each.add_argument("--name", help="the layer, where the model has several")
        each.add_argument(
            "--batch-first",
            action=argparse.BooleanOptionalAction,
            help="whether x is (N, T, C), not (T, N, C); by default, as the model records",
        )
        each.add_argument(
            "--nonlinearity", choices=["tanh", "relu"], help="of a plain RNN in a state dict"
        )
        keras = each.add_argument_group("the arguments of a Keras layer saved by save_weights")
        for keyword, values in _KERAS_OPTIONS.items():
            action = "store" if values else argparse.BooleanOptionalAction
            keras.add_argument(_option(keyword), action=action, help=values)
    run.add_argument("input", type=_file_name, help="a .npy file with x")
    run.add_argument(
        "--lengths", type=_file_name, metavar="FILE", help="a .npy file with each row's length"
    )
    run.add_argument(
        "--attention", type=_file_name, metavar="FILE", help="a .npy file with an AUGRU's attention"
    )
    choice = convert.add_mutually_exclusive_group()
    choice.add_argument(
        "--precision",
        help="f32, bf16, f16, int16 or int8; or one per layer, where a pair is for the input "
        "matrix and the others: f32/int16,int8",
    )
    choice.add_argument(
        "--calibrate",
        nargs="+",
        type=_file_name,
        metavar="FILE",
        help="choose precisions on these .npy inputs",
    )
    convert.add_argument(
        "--tolerance", type=float, help="the relative error of y that --calibrate allows (0.01)"
    )
    convert.add_argument(
        "--prefer", choices=["size", "speed"], help="what --calibrate makes the most of (size)"
    )
    return parser


def _info(_: argparse.Namespace) -> None:
    print(rnnprim.isa.report())


def _inspect(args: argparse.Namespace) -> None:
    if args.whole:
        _inspect_whole(rnnprim.Model(args.model))
        return
    with open_model(args.model) as model:
        if not model.layers:
            pick(model.layers, None, args.model)
        lines, refused = [], 0
        for name, read in model.layers.items():
            try:
                with blame(args.model):
                    source = read()
                    shown = source if isinstance(source, Undescribed) else source.build(None, None)
                    lines.append(f"{name!r}: {_as_options(repr(shown))}")
            except ValueError as error:
                lines.append(f"{name!r}: cannot be loaded: {_one_line(error)}")
                refused += 1
                if refused == len(model.layers):
                    raise
    print("\n".join(lines))


def _inspect_whole(model: "rnnprim.Model") -> None:
    for role, ports in ("input", model.get_inputs()), ("output", model.get_outputs()):
        for port in ports:
            print(f"{role} {port.name!r}: {port.type} {port.shape}")
    for name, precision in model.precisions.items():
        print(f"product {name!r}: {precision}")


def _run_whole(args: argparse.Namespace) -> None:
    model = _load_whole(args)
    names = [port.name for port in model.get_outputs()]
    results = dict(zip(names, model.run(None, read_tensors(args.input)), strict=True))
    # np.savez takes names as keywords, among which it has some of its own.
    with replace_atomically(args.output) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _run(args: argparse.Namespace) -> None:
    _protect_inputs(args.output, args.model, args.input, args.lengths, args.attention)
    if args.whole:
        _run_whole(args)
        return
    net, x = _load(args), _read_array(args.input)
    lengths, attention = (_read_array(p) if p else None for p in (args.lengths, args.attention))
    y, _ = net(x, lengths=lengths, attention=attention)
    with replace_atomically(args.output) as file:
        np.save(file, y)


def _convert(args: argparse.Namespace) -> None:
    for option in "tolerance", "prefer":
        if getattr(args, option) is not None and not args.calibrate:
            raise ValueError(f"--{option} applies only with --calibrate")
    _protect_inputs(args.output, args.model, *args.calibrate or ())
    if args.output.lower().endswith(_FOREIGN_SUFFIXES):
        raise ValueError(f"the output is a .safetensors file, so it cannot be named {args.output}")
    net: Any = _load_whole(args) if args.whole else _load(args)
    if args.calibrate:
        tolerance = 0.01 if args.tolerance is None else args.tolerance
        samples: Any = map(read_tensors if args.whole else _read_array, args.calibrate)
        prefer = args.prefer or "size"
        net, report = rnnprim.calibrate(net, samples, tolerance=tolerance, prefer=prefer)
        print(report)
    elif args.precision is not None:
        text = args.precision.strip().lower()
        net = net.astype(text if args.whole else _precisions(text, net.num_layers))
    net.save(args.output)
    print(f"{args.output}: {net!r}")


def _precisions(text: str, layers: int) -> list[str | list[str]]:
    """From names or pairs such as f32/int16, between commas. A single one serves every layer."""
    pairs = [[name.strip() for name in entry.split("/")] for entry in text.split(",")]
    entries = [pair if len(pair) > 1 else pair[0] for pair in pairs]
    return entries if len(entries) > 1 else entries * layers


def _load(args: argparse.Namespace) -> "rnnprim.RNN":
    keywords = "batch_first", "nonlinearity", *_KERAS_OPTIONS
    return load(args.model, args.name, **{key: getattr(args, key) for key in keywords})


def _load_whole(args: argparse.Namespace) -> "rnnprim.Model":
    for key in "name", "batch_first", "nonlinearity", "lengths", "attention", *_KERAS_OPTIONS:
        if getattr(args, key, None) is not None:
            raise ValueError(f"{_option(key)} is for one layer, so it does not go with --whole")
    return rnnprim.Model(args.model)


def _read_array(path: str) -> Array:
    """Mapped, so that a header which claims too much fails before anything is allocated."""
    os.stat(path)  # a missing file is not a damaged one
    with blame(f"{path} is not a whole .npy file of numbers"):
        return np.asarray(np.lib.format.open_memmap(path, "r"))


def _protect_inputs(output: str, *inputs: str | None) -> None:
    if os.path.exists(output) and any(path and os.path.samefile(path, output) for path in inputs):
        raise ValueError(f"the output {output} is also an input; choose another name")
