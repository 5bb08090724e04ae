"""The benchmarks run, check their results and reason rightly. No test here judges a speed."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import rnnprim
from bench import chart, compare, limits, scaling, varied
from bench.models import Published
from bench.table import Table, summary
from bench.workloads import TINY, Problem, Workload

ROOT = Path(__file__).resolve().parents[1]


def bench(command, *arguments, **environment):
    line = [sys.executable, "-m", *f"bench.{command}".split(), *arguments]
    env = os.environ | environment
    result = subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class InProcess:
    """A `Worker` whose call can be spoilt, and whose time is made up."""

    def __init__(self, engine, seconds, spoil=lambda results: results):
        self.build, self.seconds, self.spoil = compare.engines.BUILDERS[engine], seconds, spoil

    def ask(self, request):
        if request == "check":
            return [self.spoil(compare.in_full(*self.call())) for _ in range(2)]
        if request != "time":
            self.call = self.build(Problem(request[1]), request[0], rnnprim.get_num_threads())
        return self.seconds


@pytest.fixture(scope="module")
def machine():
    """A machine of 1,000 operations a second, with a cache of 100 bytes."""
    machine = limits.Machine()
    machine.peak = lambda precision: 1000
    machine.streaming = lambda size: 500 if size <= 100 else 50
    return machine


def test_the_limit_is_the_larger_of_arithmetic_and_streaming(machine):
    def least(batch, precision, training=False):  # 16 + 16 weights, 11 steps
        problem = Problem(Workload("rnn", 4, 4, 11, batch))
        return machine.least_seconds(problem, precision, training)

    assert least(1, "f32") == pytest.approx(128 / 50 + 10 * 32 / 500)
    two_products = Problem(Workload("vanilla_gru", 4, 4, 11, 1))
    assert machine.least_seconds(two_products, "f32") == pytest.approx((384 + 10 * 192) / 50)
    assert least(1, "int8") == pytest.approx(2 * 32 * 11 / 1000)
    assert least(100, "f32") == pytest.approx(100 * 2 * 32 * 11 / 1000)
    assert least(100, "f32", training=True) == pytest.approx(3 * least(100, "f32"))


@pytest.mark.parametrize("suite", compare.TOLERANCE)
def test_our_results_pass_the_check_and_the_lead_is_over_the_fastest_right_peer(suite, machine):
    workload = Workload("lstm", 20, 24, 6, 3, layers=2, directions=2, ragged=True)
    workers = {
        "rnnprim": InProcess("rnnprim", 2.0),
        "slow": InProcess("own-f32", 9.0),
        "fast": InProcess("own-f32", 3.0),
        "wrong": InProcess("own-f32", 1.0, lambda results: [2 * results[0]]),
    }
    row = compare.measure(workload, suite, workers, 1, machine)
    assert (row["lead"], row["wrong"]) == (1.5, ["wrong"])


@pytest.mark.parametrize("part", range(4), ids=["y", "h", "dx", "dw"])
def test_a_wrong_result_of_ours_has_no_lead(part, machine):
    def spoil(results):
        results[part] *= 1.001
        return results

    workers = {"rnnprim": InProcess("rnnprim", 1.0, spoil), "peer": InProcess("own-f32", 2.0)}
    row = compare.measure(Workload("lbr_augru", 5, 7, 4, 2), "train", workers, 1, machine)
    assert (row["lead"], row["wrong"]) == (None, ["rnnprim"])


@pytest.mark.slow
def test_compare_skips_a_missing_peer_by_name_and_its_results_make_a_chart(tmp_path):
    (tmp_path / "openvino.py").write_text("raise ImportError")
    results, picture = tmp_path / "results.txt", tmp_path / "chart.svg"
    command = "compare f32 f16 --only g2p-step --rounds 1 --peers openvino onnxruntime pytorch"
    results.write_text(printed := bench(command, PYTHONPATH=str(tmp_path)))
    assert "skipping openvino: not installed" in printed and "!" not in printed
    headings = [line.split()[1:-4] for line in printed.splitlines() if line.startswith("micro")]
    assert headings == [["rnnprim", "onnxruntime", "pytorch"], ["rnnprim", "own-f32"]]
    bench("chart", "--bar", "Layers", results, "-o", picture)
    assert len(ElementTree.parse(picture).findall("{*}circle")) == 2


def test_the_chart_gives_the_geometric_mean_and_the_lowest(capsys):
    table = Table("unit", ("time", ".1f"), ("lead", ".2f"), ("error", ".1f"))
    for name, lead in ("a b", 1.0), ("b", 4.0), ("c", None):
        table.row(name, 9.0, lead, 7.0)
    print(summary([1.0, 4.0]))
    svg = chart.draw([("R&D", chart.leads_in(capsys.readouterr().out))])
    assert {"R&D", "2.00×, lowest 1.00"} <= set(ElementTree.fromstring(svg).itertext())


def test_a_cliff_is_flagged_and_smooth_growth_is_not():
    work = np.outer([1.0, 2, 3], [1, 2, 3, 4])
    assert not scaling.cliffs(work + 1, work / (work + 1)).any()
    seconds = work.copy()
    seconds[1, 2] *= 2
    assert np.argwhere(scaling.cliffs(seconds, work / seconds)).tolist() == [[1, 2]]


@pytest.mark.slow
def test_scaling_prints_every_part():
    sizes = "--hidden 8 16 --batch 1 2 --only vad-step --links 2 --models silero-256-calls"
    printed = bench(f"scaling --rounds 1 {sizes}")
    grown = "10 times the nodes", "10 times the audio", "Scan, training"
    for words in "cliffs:", "two threads over one:", *grown, "overhead", "first call":
        assert words in printed


@pytest.mark.slow
def test_primitives_check_their_products_and_give_a_mean():
    printed = bench("primitives --rounds 1 --shapes small thin")
    assert printed.count("lead over numpy: geometric mean") == printed.count("thin 4 x 4 x 4") == 2


@pytest.mark.slow
def test_the_tiny_cells_are_a_choice_of_their_own():
    rows = [line.split() for line in bench("compare f32 --tiny --rounds 1 --peers").splitlines()]
    assert [row[0] for row in rows[4:-2]] == list(TINY)


@pytest.mark.slow
@pytest.mark.linux
def test_every_scene_of_a_busy_machine_is_played():
    lines = bench("neighbours --rounds 1 --milliseconds 10").splitlines()[1:]
    ratios = [float(line.split()[-1]) for line in lines if not line.endswith("ratio")]
    assert len(ratios) == 7 and min(ratios) > 0


def test_a_table_lines_up_numbers_text_and_gaps(capsys):
    table = Table("unit", ("a long heading", ".1f"), ("b", ".0%"))
    table.row("first", 1.26, 0.5)
    table.row("second", "7!", None, note="why")
    heading, first, second = capsys.readouterr().out.splitlines()
    assert (first.split(), second.split()) == (
        ["first", "1.3", "50%"],
        ["second", "7!", "-", "why"],
    )
    assert len(heading) == len(first) == second.index("-") + 1


@pytest.mark.slow
def test_every_pytorch_program_gives_torchs_results():
    *rows, last = bench("programs", "--rounds", "1").splitlines()[1:]
    assert len(rows) == 18 and last.startswith("lead: geometric mean")


@pytest.mark.slow
def test_cells_check_their_results_and_give_a_mean_for_each_pass():
    printed = bench("cells --rounds 1 --cells SLSTM Mamba --width 8 --steps 3 --batch 2")
    assert printed.count("geometric mean") == 2


@pytest.mark.slow
def test_cells_train_on_varying_sizes_from_their_first_call():
    printed = bench("cells --varied --cells SLSTM Mamba --width 8 --steps 5 --batch 4")
    assert len(chart.leads_in(printed)) == 2


@pytest.mark.slow
def test_a_stream_of_varying_sizes_has_fewer_plans_than_sizes():
    _, row, last = bench("varied --calls 40 --only silero-callers").splitlines()
    lead, sizes, plans, first_call = map(float, row.split()[4:8])
    assert 0 < plans < sizes and min(lead, first_call) > 0
    assert last.startswith("geometric mean")


def test_an_engine_that_is_wrong_at_one_size_has_no_time():
    stream = varied.Varied(Published("", "", {"x": ("n",)}, size=5), 1, 9)
    oracle, right = (varied.Engine(lambda feeds: [feeds["x"]]) for _ in range(2))
    wrong = varied.Engine(lambda feeds: [feeds["x"] * (np.nan if len(feeds["x"]) == 7 else 1)])
    varied.play(stream, [*range(1, 10)] * 2, oracle, [right, wrong])
    assert len(right.times) == 18 and right.mean > 0 and wrong.mean is None


@pytest.mark.slow
def test_the_linear_recurrences_give_their_share_of_the_limit():
    rows = bench("linear --rounds 1 --steps 2").splitlines()[1:]
    assert len(rows) == 12 and all(row.endswith("%") for row in rows)
