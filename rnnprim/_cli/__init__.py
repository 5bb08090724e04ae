"""The `rnnprim` command."""

import argparse
import errno
import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import rnnprim

from .._storage.files import blame
from ..formats._files import files_read, load, open_model
from ..formats._keras import Undescribed
from ..formats._recipe import pick
from . import files

_KERAS_OPTIONS = {  # the keywords of `load`, each with its values, or None for a switch
    "activation": "tanh, sigmoid, relu, leaky_relu or linear",
    "recurrent_activation": "sigmoid, hard_sigmoid, hard_sigmoid_0.2 or hard_sigmoid_1/6",
    "merge_mode": "concat or sum",
    "reset_after": None,
    "go_backwards": None,
}
_CLOSED_PIPE_STATUS = 141  # what a POSIX shell reports for SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Gives 0, or 1 if it failed, or 2 if the arguments are wrong."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        # A name in a model may not fit the encoding, such as a pipe's code page on Windows.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        if not _is_closed_pipe(error):
            raise
        # Python flushes once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE_STATUS
    return status


def _is_closed_pipe(error: Exception) -> bool:
    """As under `| head`. Windows reports it as an invalid argument, which no file has caused."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["bench"]:  # its options are order-dependent, so argparse must not see them
        from .. import driver

        return driver.main(words[1:])
    try:
        args = _parser().parse_args(words)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(f"warning: {text}", file=sys.stderr)
            args.action(args)
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        if _is_closed_pipe(error):
            raise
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
            help="all of an ONNX or saved model; several inputs or outputs go in one .npz file",
        )
    for each, kind in ((run, ".npy or .npz"), (convert, ".safetensors")):
        output = f"the {kind} file to write"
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
    run.add_argument("input", type=_file_name, help="a .npy or .npz file with the input")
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
        help="choose precisions on these .npy or .npz inputs",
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


def _run(args: argparse.Namespace) -> None:
    suffix = _check_output(args, (".npy", ".npz"), args.input, args.lengths, args.attention)
    if args.whole:
        _run_whole(args, suffix)
        return
    net, x = _load(args), files.read_array(args.input)
    lengths, attention = (p and files.read_array(p) for p in (args.lengths, args.attention))
    y, _ = net(x, lengths=lengths, attention=attention)
    if suffix == ".npz":
        files.write_npz(args.output, {"y": y})
    else:
        files.write_npy(args.output, y)


def _run_whole(args: argparse.Namespace, suffix: str | None) -> None:
    model = _load_whole(args)
    names = [port.name for port in model.get_outputs()]
    if suffix == ".npy" and len(names) != 1:
        raise ValueError(
            f"{args.output} can hold one array, but the model's outputs are {names}; "
            "name a .npz file"
        )
    results = model.run(None, _read_feeds(args.input, model))
    if suffix == ".npy":
        files.write_npy(args.output, results[0])
    else:
        files.write_npz(args.output, dict(zip(names, results, strict=True)))


def _convert(args: argparse.Namespace) -> None:
    for option in "tolerance", "prefer":
        if getattr(args, option) is not None and not args.calibrate:
            raise ValueError(f"--{option} applies only with --calibrate")
    _check_output(args, (".safetensors",), *args.calibrate or ())
    net: Any = _load_whole(args) if args.whole else _load(args)
    if args.calibrate:
        tolerance = 0.01 if args.tolerance is None else args.tolerance
        read = partial(_read_feeds, model=net) if args.whole else files.read_array
        samples: Any = map(read, args.calibrate)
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


def _read_feeds(path: str, model: "rnnprim.Model") -> dict[str, Any]:
    return files.read_feeds(path, [port.name for port in model.get_inputs()])


def _check_output(
    args: argparse.Namespace, suffixes: Sequence[str], *inputs: str | None
) -> str | None:
    """Refuses a bad name before any work is done. Gives the suffix that it has, if any."""
    files.protect_inputs(args.output, [args.model, *inputs, *files_read(args.model)])
    return files.output_format(args.output, suffixes)
