"""Descriptors, options, batch files and repro lines."""

import random
import re
import shlex
from pathlib import Path

import pytest

from rnnprim.driver import Descriptor, main, parse
from rnnprim.driver._case import linear_scales, weight_scales
from rnnprim.driver._options import GLOBALS, LISTS, choices


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(arguments):
    return [str(problem).removeprefix("--rnn ") for problem in parse(arguments.split())]


def one(arguments):
    (problem,) = parse(arguments.split())
    return problem


@pytest.fixture
def refusal(capsys):
    """The one line with which the command refuses its arguments, having run nothing."""

    def run(*argv):
        assert main(list(argv)) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    return run


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ('l2t30mb16_sic512slc256_n"enc"', 'l2t30mb16sic512slc256dhc512dic512n"enc"'),
        ("sic8", "l1t1mb2sic8slc8dhc8dic8"),
        ("dhc3_sic+9sic08_", "l1t1mb2sic8slc8dhc3dic3"),
        ("l0t0mb0sic8slc0dhc0dic0n", "l0t0mb0sic8slc8dhc8dic8"),
        ("sic1nt5__é", "l1t1mb2sic1slc1dhc1dic1nt5__é"),
    ],
)
def test_descriptor_takes_defaults_and_prints_in_full(text, printed):
    assert str(Descriptor.parse(text)) == printed


def test_scratch_width_is_the_widest():
    assert Descriptor.parse("sic2slc9dhc3dic4").wc == 9


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sic8mb", "mb has no number"),
        ("sic٣", "sic has no number"),
        ("sic8t-1", "t is negative"),
        ("_sic8", "unrecognized '_sic8'"),
        ("sic8__t2", "unrecognized '_t2'"),
        ("sic8T2", "unrecognized 'T2'"),
        ("mb4", "sic is missing or 0"),
        ("sic0", "sic is missing or 0"),
        ("sic" + "9" * 19, "sic has more than 18 digits"),
    ],
)
def test_descriptor_errors_quote_the_input(text, cause):
    with pytest.raises(ValueError, match=re.escape(f"{text!r}: {cause}")):
        Descriptor.parse(text)


def test_lists_multiply_in_benchdnn_order():
    problems = parse(
        ["--mb=0,5", "--flags=,O", "--alg=lbr_gru,VANILLA_LSTM", "--cfg=f16,f32", "sic4"]
    )
    assert [(p.cfg, p.alg, p.flags, p.descriptor.mb) for p in problems] == [
        (cfg, alg, flags, mb)
        for cfg in ("f16", "f32")
        for alg in ("LBR_GRU", "VANILLA_LSTM")
        for flags in ("", "O")
        for mb in (2, 5)
    ]


def test_options_hold_until_emptied_or_reset_but_global_ones_stay():
    problems = parse(
        shlex.split("--mode=p --cfg=bf16 --t=3 sic1 --rnn sic2 --cfg= sic3 --cfg=f16 --reset sic4")
    )
    assert [(p.cfg, p.descriptor.t) for p in problems] == [
        ("bf16", 3),
        ("bf16", 3),
        ("f32", 3),
        ("f32", 1),
    ]
    assert {p.settings.mode for p in problems} == {"P"}


def test_repro_line_is_minimal_or_canonical():
    assert str(one("--alg=lbr_gru --tag=any:any:any --t=3 --prop=BWD_DW sic8")) == (
        "--rnn --prop=BWD_DW --alg=LBR_GRU l1t3mb2sic8slc8dhc8dic8"
    )
    assert str(one("--canonical=true sic8")) == (
        "--canonical=true --rnn --prop=FWD_I --cfg=f32 --tag=any --alg=VANILLA_RNN "
        "--direction=left2right --activation=RELU --skip-nonlinear=false --flags= "
        "--with-peephole=false --with-projection=false --scaling=common --scaling-proj=common "
        "--trivial-strides=true --attr-fpmath=strict l1t1mb2sic8slc8dhc8dic8"
    )


def test_every_repro_line_parses_back_to_its_problem():
    rng = random.Random(0)
    for _ in range(500):
        argv = []
        for name, option in rng.sample([*(GLOBALS | LISTS).items()], rng.randrange(20)):
            tags = ["any", "abc", "ldgoi", "bac:abdec:abc", "any:any:any", "NTC:any:tnc"]
            values = tags if name == "--tag" else choices(option) or range(9)
            argv.append(f"{name}={rng.choice(values)}")
        keys = [*rng.sample(["l", "t", "mb", "slc", "dhc", "dic"], rng.randrange(7))]
        sizes = "".join(f"{key}{rng.randrange(5)}{rng.choice(['', '_'])}" for key in keys)
        name = rng.choice(["", "n", 'n"a:b,c"', "n=1+1", "nsic5", "nit's two words", "n名#"])
        (problem,) = parse([*argv, f"{sizes}sic{rng.randrange(1, 99)}{name}"])
        split = shlex.split if " " in name else str.split
        assert parse(split(str(problem))) == [problem]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--algo=LBR_GRU sic4", "unknown option '--algo'; did you mean --alg?"),
        ("--conv sic4", "unknown option '--conv'"),
        ("sic4 --alg=LBR_GRU,GRU sic4", "--alg is 'GRU'; expected VANILLA_RNN, "),
        ("--flags=X sic4", "--flags is 'X'"),
        ("--tag=abc:any sic4", "--tag is 'abc:any'"),
        ("--tag=abcde:abc:abc sic4", "--tag is 'abcde:abc:abc'"),
        ("--mb=-1 sic4", "--mb is '-1'"),
        ("--threads=99999 sic4", "--threads is '99999'; expected a whole number from 0 to 1024"),
        ("--isa=z80 sic4", "--isa is 'z80'; expected "),
        ("--engine=gpu sic4", "--engine is 'gpu'; expected cpu"),
        ("--ctx-exe=4 sic4", "'--ctx-exe' has no meaning here: use --threads"),
        ("--skip-impl=ref sic4", "'--skip-impl' has no meaning here"),
        ("--attr-post-ops=relu sic4", "'--attr-post-ops' has no meaning here"),
        ("--cfg bf16 sic4", "--cfg needs a value, written --cfg=VALUE"),
        ("--reset=1 sic4", "--reset takes no value"),
        ("sic4 --mode=P", "no problem follows '--mode=P'"),
        ("--batch=absent", "batch file 'absent' is not in ."),
        ("--batch=.", "cannot read batch file '.'"),
        ("--allow-enum-tags-only=maybe sic4", "expected true, false"),
        pytest.param(
            " ".join(f"--{key}={'1,' * 99}" for key in ("l", "t", "mb")) + " sic4",
            "past 200,000 problems",
            id="product",
        ),
    ],
)
def test_bad_arguments_get_one_line_that_names_them(refusal, arguments, cause):
    assert cause in refusal(*arguments.split())


def test_batch_files_nest_share_options_and_are_found_beside_earlier_ones():
    Path("inputs").mkdir()
    Path("inputs/outer").write_text("--cfg=f16 # --cfg=bf16\n--batch=inner\nsic2\n")
    Path("inputs/inner").write_text("#sic9\nsic1n#1 --alg=LBR_GRU\n")
    assert lines("--t=3 --batch=inputs/outer --batch=inner") == lines(
        "--t=3 --cfg=f16 sic1n#1 --alg=LBR_GRU sic2 sic1n#1"
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace("\n", " \n\n"),
        lambda text: text.rstrip(),
    ],
)
def test_batch_files_read_the_same_however_they_were_saved(save):
    text = '--cfg=f32,\\\n  bf16 # two types\nt2sic4_n"é" sic5\n'
    Path("batch").write_bytes(save(text).encode())
    assert lines("--batch=batch") == lines('--cfg=f32,bf16 t2sic4n"é" sic5')


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"sic4\r\n\r\n--alg=GRU", "inner:3: --alg is 'GRU'"),
        (b"# shapes\nsic4x", "inner:2: descriptor 'sic4x'"),
        (b"\n--batch=absent", "inner:2: batch file 'absent' is not in"),
        (b"--batch=./outer", "inner:1: batch file 'outer' includes itself"),
        (b"sic4\n--cfg=f32,\\\n", "inner:2: the file ends after a backslash"),
        ("sic4".encode("utf-16"), "outer:1: batch file 'inner' is not UTF-8"),
        (b"# nothing", "no problem descriptor in --batch=outer"),
        pytest.param(b" " * 2_000_001, "2,000,000 characters", id="long"),
    ],
)
def test_faults_in_batch_files_give_the_file_and_line(refusal, content, cause):
    Path("outer").write_text("--batch=inner")
    Path("inner").write_bytes(content)
    assert cause in refusal("--batch=outer")


def test_inclusions_that_double_at_each_level_are_refused(refusal):
    for level in range(40):
        Path(f"b{level}").write_text(f"--batch=b{level + 1} " * 2)
    Path("b40").write_text("--reset")
    assert "past 2,000 inclusions" in refusal("--batch=b0")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("l0sic4", "no layer"),
        ("--activation=UNDEF sic4", "needs an activation"),
        ("--with-peephole=true sic4", "only an LSTM"),
        ("--alg=LBR_GRU --with-projection=true sic4", "only an LSTM"),
        ("--alg=VANILLA_LSTM sic4dic5", "without a projection"),
        ("--alg=LBR_AUGRU sic4dhc5", "sic must equal dhc"),
        ("t2sic4dhc5", "sic must equal dic"),
        ("--cfg=u8u8u8u8 --prop=BWD_DW sic4", "no gradient"),
    ],
)
def test_senseless_problems_have_a_reason(arguments, reason):
    assert reason in one(arguments).skip_reason


def test_operations_are_counted_as_in_benchdnn():
    assert one("l2t3mb5sic7").operations == 2 * 3 * 2 * 5 * 7 * 14
    lstm = "--alg=VANILLA_LSTM --with-projection=true --direction=sum --prop=BWD_DW"
    assert one(f"{lstm} t3mb5sic2slc9dhc7dic2").operations == 2 * 2 * 3 * 2 * 5 * (28 * 11 + 14)


def test_scales_are_benchdnns():
    assert linear_scales(one("sic4"))[0] == [1 / 2]
    assert linear_scales(one("--alg=LBR_GRU sic4"))[0] == [1 / 4, 2 / 4, 3 / 4]
    assert linear_scales(one("--alg=VANILLA_LSTM sic4")) == ([1 / 8, 2 / 8, 3 / 8, 4 / 8], 5 / 8)
    assert linear_scales(one("--alg=VANILLA_LSTM --cfg=u8u8u8u8 sic4"))[1] == 5 / 16
    assert linear_scales(one("--alg=VANILLA_LSTM --prop=BWD_DW mb16sic4"))[1] == 5 / 128
    assert weight_scales("common", 4) == 64
    assert list(weight_scales("per_oc", 4)) == [64, 80, 96, 112]
