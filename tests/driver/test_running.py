"""The command from end to end: it passes right results, fails wrong ones, and reports times."""

import csv
import io
import re
import subprocess
import sys

import numpy as np
import pytest

import rnnprim
from rnnprim.driver import main, parse
from rnnprim.driver._case import Case
from rnnprim.driver._problem import CFGS

ALGS = "--alg=VANILLA_RNN,VANILLA_LSTM,VANILLA_GRU,LBR_GRU,VANILLA_AUGRU,LBR_AUGRU"
FULL_LSTM = "--alg=VANILLA_LSTM --with-peephole=true --with-projection=true"


@pytest.fixture
def bench(capsys):
    def run(arguments, status=0):
        got = main(arguments.split())
        out, err = capsys.readouterr()
        assert got == status, out + err
        return out

    return run


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        (f"{ALGS} --cfg={','.join(CFGS)} --direction=sum --scaling=per_oc t2mb3sic17slc16", 78),
        (f"{ALGS} --prop=BWD_DW --cfg=f32,bf16,f16f32 --flags=,O l2t2mb3sic16slc18", 36),
        (f"{FULL_LSTM} --cfg=f32,bf16,s8s8s8s8 --scaling-proj=common,per_oc t2sic16dhc20dic16", 6),
        (f"{FULL_LSTM} --prop=FWD_D,BWD_DW --direction=concat l2sic16slc17dhc18dic19", 2),
        (f"{ALGS} --skip-nonlinear=true --prop=FWD_I,BWD_DW --direction=right2left t3sic16", 12),
        ("--activation=TANH,LOGISTIC --attr-fpmath=bf16,f16,tf32,any t2sic16", 8),
        ("--prop=FWD_I,BWD_DW --tag=bac:abdec:abc,ntc,abcde --trivial-strides=false t3sic16", 6),
        ("--alg=VANILLA_LSTM --prop=FWD_I,BWD_DW t0sic4 mb0sic4 mb1sic1", 6),
        # Rows that meet rounding ties, and sums that cancel in a single channel.
        ("--alg=VANILLA_LSTM --cfg=bf16,u8u8u8u8 --direction=right2left l8t3mb12sic16", 2),
        ("--alg=LBR_AUGRU --prop=BWD_DW --direction=concat l2mb29sic24slc31", 1),
    ],
)
def test_right_results_pass(bench, isa, arguments, count):
    assert f"tests:{count} passed:{count} " in bench(arguments)


def test_report_has_benchdnns_lines(bench):
    assert bench("sic4 t2sic4dhc5 --mode=L sic5").splitlines() == [
        "0:PASSED __REPRO: --rnn l1t1mb2sic4slc4dhc4dic4",
        "1:SKIPPED (h feeds back unless t is 1, so sic must equal dic) __REPRO: "
        "--rnn l1t2mb2sic4slc4dhc5dic5",
        "2:LISTED __REPRO: --mode=L --rnn l1t1mb2sic5slc5dhc5dic5",
        "tests:3 passed:1 skipped:1 mistrusted:0 unimplemented:0 invalid_arguments:0 failed:0 "
        "listed:1",
    ]


def test_tags_and_strides_reach_the_tensors():
    case = Case(*parse(["--tag=bac:abdec:abc", "--trivial-strides=false", "t3mb2sic4"]))
    assert case.x.strides == (4 * 5, 4 * 5 * 3, 4)
    assert case.out.strides == (4 * 5 * 2, 4 * 5, 4)
    assert case.state.strides[1] == 4 * 5
    assert case.weights["weights_iter"][0].strides[1] == 4


def spoil(monkeypatch, kind, error):
    """Add `error` to the last element of one of rnnprim's results."""
    actual = Case.actual

    def spoiled(case):
        tensors = actual(case)
        key = [key for key in tensors if key[0] == kind][-1]
        tensors[key][(-1,) * tensors[key].ndim] += error
        return tensors

    monkeypatch.setattr(Case, "actual", spoiled)


@pytest.mark.parametrize(
    ("options", "kind", "index", "error"),
    [
        ("", "DST_LAYER", "2:1:15", 2e-5),
        ("", "DST_LAYER", "2:1:15", np.nan),
        ("--direction=sum --l=2", "DST_ITER", "1:1:1:15", 2e-5),
        ("--alg=VANILLA_LSTM --cfg=bf16f32", "DST_ITER_C", "0:0:1:15", 2e-3),
        ("--alg=VANILLA_LSTM --cfg=f16", "DST_LAYER", "2:1:15", 1e-3),
        ("--alg=VANILLA_LSTM --cfg=u8u8u8u8", "DST_LAYER", "2:1:15", 1),
        ("--alg=VANILLA_GRU --cfg=f32s8f32f32", "DST_ITER", "0:0:1:15", 1e-4),
        ("--alg=LBR_AUGRU --prop=BWD_DW", "DIFF_AUGRU_ATTENTION", "2:1:0", 1e-4),
        ("--prop=BWD_DW --cfg=bf16", "DIFF_SRC_LAYER", "2:1:15", 0.1),
        ("--prop=BWD_DW --l=2", "DIFF_WEIGHTS_LAYER", "1:0:15:0:15", 1e-4),
        *[
            (f"{FULL_LSTM} --prop=BWD_DW", f"DIFF_{kind}", index, 1e-4)
            for kind, index in {
                "SRC_ITER": "0:0:1:15",
                "SRC_ITER_C": "0:0:1:15",
                "WEIGHTS_ITER": "0:0:15:3:15",
                "WEIGHTS_PEEPHOLE": "0:0:2:15",
                "WEIGHTS_PROJECTION": "0:0:15:15",
                "BIAS": "0:0:3:15",
            }.items()
        ],
    ],
)
def test_one_slightly_wrong_element_fails(bench, monkeypatch, options, kind, index, error):
    spoil(monkeypatch, kind, error)
    detail, verdict, closing = bench(f"{options} t3sic16", status=1).splitlines()
    shown = re.fullmatch(rf"\[{kind}\]\[{index}\] expected:(\S+) got:(\S+) tolerance:\S+", detail)
    assert float(shown[2]) - float(shown[1]) == pytest.approx(error, rel=0.3, nan_ok=True)
    (problem,) = parse(f"{options} t3sic16".split())
    assert re.fullmatch(rf"0:FAILED \(errors:1 total:\d+\) __REPRO: {problem}", verdict)
    assert " passed:0 " in closing
    assert " failed:1 " in closing


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("astype", "--attr-fpmath=bf16"),
        ("astype", "--attr-fpmath=f16"),
        ("linearized", "--skip-nonlinear=true"),
    ],
)
def test_an_ignored_option_fails(bench, monkeypatch, method, options):
    monkeypatch.setattr(rnnprim.RNN, method, lambda net, *arguments: net)
    assert "0:FAILED (errors:" in bench(f"{options} --alg=LBR_GRU t3mb4sic16", status=1)


def test_a_refusal_by_the_library_is_a_failure_and_the_run_goes_on(bench, monkeypatch):
    def refuse(net, precision):
        raise ValueError("not today")

    monkeypatch.setattr(rnnprim.RNN, "astype", refuse)
    out = bench("--cfg=f16,f32 sic4", status=1)
    assert "0:FAILED (ValueError: not today)" in out
    assert "1:PASSED" in out


def test_bf16_runs_without_ml_dtypes():
    program = (
        "import sys; sys.modules['ml_dtypes'] = None; from rnnprim.driver import main;"
        "main(['--cfg=bf16,bf16f32', '--alg=VANILLA_LSTM', '--prop=FWD_I,BWD_DW', 't2sic16'])"
    )
    assert "tests:4 passed:4 " in subprocess.check_output(
        [sys.executable, "-c", program], text=True
    )


def test_a_name_outside_the_locale_is_escaped(monkeypatch):
    raw = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw, "ascii"))
    assert main(["sic4né"]) == 0
    assert rb"dic4n\xe9" in raw.getvalue()


def test_csv_stands_alone_and_names_stay_text(capsys):
    names = ["=1+1", "@x", "007", '"a,b"', "名"]
    threads, isa = rnnprim.get_num_threads(), rnnprim.isa.active()
    options = "--mode=P --perf-template=csv --fix-times-per-prb=2 --isa=generic --threads=1"
    assert main([*options.split(), "l0sic4", *(f"t50mb9sic64n{name}" for name in names)]) == 0
    out, err = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(out), quoting=csv.QUOTE_NONNUMERIC))
    assert [row["name"] for row in rows] == ["'=1+1", "'@x", "007", '"a,b"', "名"]
    for row in rows:
        (problem,) = parse(row["problem"].split()[2:])
        assert (row["isa"], row["threads"]) == ("generic", 1)
        assert 0 < row["min_ms"] <= row["avg_ms"]
        rate = problem.operations / row["min_ms"] / 1e6
        assert row["gop_per_s"] == pytest.approx(rate, rel=1e-3, abs=1e-3)
    assert "tests:6 passed:5 skipped:1 " in err
    assert (rnnprim.get_num_threads(), rnnprim.isa.active()) == (threads, isa)


def test_with_no_problem_a_built_in_set_is_timed(bench):
    header, *rows, closing = bench("--fix-times-per-prb=1 --prop=BWD_DW").splitlines()
    assert header.split() == ["isa", "threads", "min_ms", "avg_ms", "gop_per_s", "problem"]
    assert [row.split()[5] for row in rows] == ["--prop=BWD_DW"] * 6
    assert closing.startswith("tests:6 passed:6 ")


def test_prefer_ymm_avoids_avx512(bench):
    row = bench("--mode=P --max-ms-per-prb=1 --cpu-isa-hints=prefer_ymm sic4").splitlines()[1]
    assert row.split()[0] in [name for name in rnnprim.isa.available() if "512" not in name]


def test_progress_shows_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["sic4", "sic5"])
    assert "problem 2/2" in capsys.readouterr().err


def test_help_lists_the_options_with_their_values(bench):
    assert "--prop=FWD_I | FWD_D | BWD_DW" in bench("--help")


@pytest.mark.parametrize(
    "huge", ["sic9999999", "--mode=P t99999999999999mb0sic4", "--mode=P l99999999999sic1"]
)
def test_a_problem_too_large_for_the_machine_is_skipped_and_the_rest_run(huge, tmp_path, capsys):
    (tmp_path / "batch").write_text(f"sic4\n{huge}\n--mode=C sic5\n")
    assert main([f"--batch={tmp_path / 'batch'}"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("1:SKIPPED (it needs about") and "GiB of memory" in lines[1]
    assert lines[-1].startswith("tests:3 passed:2 skipped:1 ")


def test_a_line_from_onednns_log_converter_runs(capsys):
    line = (
        "--rnn --reset --allow-enum-tags-only=0 --engine=cpu --prop=FWD_I --alg=VANILLA_LSTM "
        "--cfg=f32 --tag=abc:any:abc --attr-scratchpad=user l1t2mb1sic4slc4dhc4dic4"
    )
    assert main(line.split()) == 0
    assert "tests:1 passed:1 " in capsys.readouterr().out
