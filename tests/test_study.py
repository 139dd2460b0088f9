"""The sweep, the statistics, the report and the audit."""

import copy
import json
import subprocess
import sys
import time
from pathlib import Path

import paired
import plots
import published
import pytest
import report
import sweep
from conftest import ROOT, SHARED, write_lines

import checkpoint
import cli
import corpus
import step
import train

STUDY = {"free": [2.0220, 2.0314, 2.0211], "affine": [2.0143, 2.0163, 2.0114], "shufroot": [2.0222, 2.0186, 2.0227]}


@pytest.fixture
def make(run):
    """Results like a real one, with these scores by arm and seed."""
    real = json.loads((run / "result.json").read_text())

    def results(scores, paragraphs=100, trunk=1000, **config):
        for arm, figures in scores.items():
            for seed, figure in enumerate(figures):
                result = copy.deepcopy(real) | {"arm": arm, "seed": seed, "bits_per_char": figure}
                result["config"] |= config | {"arm": arm, "seed": seed}
                result["paragraphs"] = result["corpus_sha256"]["train"] = paragraphs
                result["parameters"]["trunk"] = trunk
                result["flops"] = step.flops_per_token(checkpoint.trunk_of(result["config"]), result["vocab_size"])
                yield result

    return lambda *args, **kwargs: list(results(*args, **kwargs))


@pytest.mark.parametrize(("other", "mean", "sd"), [("free", -0.0108, 0.0038), ("shufroot", -0.0071, 0.0045)])
def test_the_studys_differences_come_from_its_seeds(make, other, mean, sd):
    found = paired.estimate(paired.differences(make(STUDY), "affine", other).values())
    assert found == pytest.approx((mean, sd, 3), abs=7e-5)  # it rounds its seeds' figures, and then these
    assert found.margin == pytest.approx(4.303 * found.sd / 3**0.5, rel=1e-3)


def test_the_studys_equivalent_parameters_and_compute():
    doubling = paired.per_doubling(1.5564, 1.4893, 10.65, 25.22)
    assert round(doubling, 4) == 0.0540
    assert paired.worth(1.5564 - 1.5009, doubling, 1.021) == pytest.approx((2.04, 2.00), abs=0.005)
    assert paired.worth(doubling, doubling, 1, head_share=0.4) == pytest.approx((2, 1.6))


@pytest.mark.parametrize(
    ("part", "key", "cause"),
    [
        ("config", "lr", "lr"),
        ("corpus_sha256", "test", "test text"),
        ("hardware", "dtype", "dtype"),
        ("", "dictionary_sha256", "dictionary"),
    ],
)
def test_runs_that_differ_in_more_than_the_arm_are_not_paired(make, part, key, cause):
    results = make(STUDY)
    results[-1].get(part, results[-1])[key] = "other"
    with pytest.raises(cli.InputError, match=f"differ in {cause}"):
        paired.differences(results, "affine", "shufroot")


def test_an_arms_tuned_values_are_part_of_it_and_other_values_are_not(make):
    def runs(arm, *flags):
        return make({arm: [2.0, 2.1]}, **vars(train.configure(["--preset=cpu", f"--arm={arm}", *flags])))

    best, baseline, free = runs("best"), runs("bpe-trained"), runs("free")
    assert len(paired.differences(best + baseline, "best", "bpe-trained")) == 2
    for key, value in ("table_lr", 0.02), ("passes", 2):
        with pytest.raises(cli.InputError, match=f"differ in {key}"):
            paired.differences(best + runs("bpe-trained", f"--{key}={value}"), "best", "bpe-trained")
    untuned = runs("bpe-trained", "--vocab=16000", "--passes=1")  # as `free` has them
    assert list(report.group(best + baseline + free + untuned).values()) == [best + baseline + free, free + untuned]


def test_a_verdict_needs_an_interval_on_one_side(make):
    def verdict(says, *gaps):
        return report.verdict(paired.estimate(gaps), says)

    assert verdict(report.LOWER, -0.010, -0.011) == verdict(report.NO_LOWER, 0.001, 0.0011) == "holds"
    assert verdict(report.HIGHER, -0.010, -0.011) == verdict(report.NO_LOWER, -0.010, -0.011) == "does not hold"
    assert verdict(report.LOWER, -0.5) == verdict(report.NO_LOWER, 0.02, -0.02) == "not resolved at this size"


def test_the_report_answers_from_the_results_and_keeps_the_pages_own_text(make):
    def lex(base, gain):
        return {"bpe-trained": [base] * 2, "lex-v6": [base - gain, base - gain - 0.0002]}

    results = make(STUDY | lex(2.0, 0.1) | {"best": [1.95, 1.95]}) + make(lex(1.8, 0.1), trunk=4000, n_layer=4)
    results += make(lex(2.0, 0.2), schedule="constant") + make(lex(2.0, 0.05), paragraphs=400)
    for i, result in enumerate(results):
        write_lines(Path(f"real/{i}.json"), [json.dumps(result)])
    page = write_lines(Path("docs/page.md"), ["Mine.", report.MARKER, "stale"])
    report.main(["--results=real", f"--out={page}"])
    text = page.read_text(encoding="utf-8")
    cells = [line.strip("| ").split(" | ") for line in text.splitlines()]
    found = {row[1]: (row[3].split(" ")[0], row[-1]) for row in cells if len(row) == 7}
    assert found["`affine` - `free`"] == ("-0.0108", "holds")
    assert found["`affine` - `shufroot`"] == ("-0.0072", "not resolved at this size")
    assert found["`linear` - `free`"] == ("", "not run")
    assert found["`lex-v6` - `bpe-trained`, one-cycle less constant"] == ("+0.1000", "does not hold")
    assert found["`lex-v6` - `bpe-trained`, small corpus less large"] == ("-0.0500", "holds")
    assert (
        "| x parameters | 2.04 | 2.00 (1.98 to 2.02) |" in text
        and found["x compute, head included"][1] == "does not hold"
    )
    assert "| `best` | +0.1000 ± 0.0000 | 1.41 (1.41 to 1.41) | " in text
    assert text.startswith("Mine.\n") and "stale" not in text
    assert {path.name for path in page.parent.glob("*.png")} == {"differences.png", "gain.png"}


@pytest.mark.parametrize(("best_step", "expected"), [(100, 4), (25, 2)])
def test_a_larger_baseline_that_stops_early_costs_less_as_the_arm_does(make, best_step, expected):
    arm, small = make({"lex-v6": [1.9], "bpe-trained": [2.0]})
    (large,) = make({"bpe-trained": [1.8]}, trunk=4000, n_layer=4)
    for result, flops, best in (arm, 100, 50), (small, 100, 100), (large, 400, best_step):
        result |= {"flops": flops, "steps": 100, "best_step": best}
    ((_, (_, _, compute)),) = report.worths(report.group([arm, small, large]), "lex-v6")
    assert compute.mean == pytest.approx(expected)


def test_the_report_gives_the_studys_multiples_from_the_studys_figures(make):
    arm, small = make({"lex-v6": [1.5009], "bpe-trained": [1.5564]}, trunk=1000)
    (large,) = make({"bpe-trained": [1.5564 - 2 * 0.0540]}, trunk=4000, n_layer=4)
    for result, flops in (arm, 1021), (small, 1000), (large, 4000):
        result |= {"flops": flops, "steps": 100, "best_step": 100}
    ((_, (_, *multiples)),) = report.worths(report.group([arm, small, large]), "lex-v6")
    assert [multiple.mean for multiple in multiples] == pytest.approx([2.04, 2.00], abs=0.005)


def test_a_multiple_has_its_interval_in_doublings():
    found, margin = paired.multiple([1, 2, 4]), 4.303 / 3**0.5
    assert (found.mean, *found.bounds) == pytest.approx((2, 2 ** (1 - margin), 2 ** (1 + margin)), rel=1e-3)


@pytest.mark.parametrize("wider", [[2.0, 2.0], [1.99, 1.9]], ids=["flat", "not told from flat"])
def test_a_claim_has_one_row_for_a_setting_and_a_verdict_without_a_slope(make, wider):
    many = make(STUDY | {"bpe-trained": [2.0, 2.0], "lex-v6": [1.9, 1.8]})
    many += make({"bpe-trained": wider}, trunk=4000, n_layer=4)
    few = make({"free": [2.0], "affine": [2.5]})
    for result in few:
        result["hardware"]["dtype"] = "other"
    rows = report.claim_rows(report.group(many + few))
    assert [row[4] for row in rows if row[1] == "`affine` - `free`"] == ["3"]
    (compute,) = (row for row in rows if row[1].startswith("x compute"))
    assert (compute[3], compute[6]) == ("no slope", "not resolved at this size")
    assert compute[5].endswith(") against --n_layer=4")


def test_one_seed_is_listed_only_where_nothing_else_answers(make):
    one = make({"free": [2.0], "affine": [2.5], "linear": [2.1]}, table_lr=0.5)
    seeds = [(row[1], row[4]) for row in report.claim_rows(report.group(make(STUDY) + one))]
    assert ("`linear` - `free`", "1") in seeds and ("`affine` - `free`", "1") not in seeds


def test_the_plot_shows_a_presets_own_values_and_is_not_flattened_by_a_far_one(make, monkeypatch):
    def runs(scores, *flags):
        return make(scores, **vars(train.configure(["--preset=cpu", *flags])))

    drawn = []
    monkeypatch.setattr(plots, "save", lambda axes, path: drawn.append(axes))
    results = runs(STUDY | {"proto-frozen": [3.2, 3.3]}) + runs({"free": [2, 2], "linear": [2, 2.1]}, "--lr=0.5")
    report.plot(report.group(results), Path())
    (axes,) = drawn
    rows = [tick.get_text() for tick in axes.get_yticklabels()]
    assert rows == ["affine - free", "affine - shufroot", "shufroot - free", "proto-frozen - free"]
    assert max(map(abs, axes.get_xlim())) < 0.05 and axes.texts[0].get_text().startswith(" +1.2233")


def test_an_arm_that_matches_a_wider_baseline_is_worth_its_flops_head_and_all(make):
    small = make({"bpe-trained": [2.0], "lex-v6": [1.9]}, n_embd=32)
    large = make({"bpe-trained": [1.9]}, trunk=4000, n_embd=64)
    ((_, (_, parameters, compute)),) = report.worths(report.group(small + large), "lex-v6")
    narrow, wide = (step.flops_per_token(checkpoint.trunk_of(r["config"]), r["vocab_size"]) for r in (small[0], *large))
    assert (parameters.mean, compute.mean) == pytest.approx((4, wide / narrow)) and wide > 2 * narrow


def test_a_killed_sweep_goes_on_and_a_finished_one_trains_nothing(flags, capsys, monkeypatch):
    argv = [*flags, "--arms=free,affine", "--seeds=1", "--paras", "300", "--jobs=2", "--out=real"]
    killed = subprocess.Popen([sys.executable, ROOT / "experiments/sweep.py", *argv])
    while killed.poll() is None and not list(Path("runs").glob("*/train.log")):
        time.sleep(0.02)
    killed.kill()
    assert killed.wait() != 0
    sweep.main(argv)
    printed = capsys.readouterr().out
    free, affine = (train.main([*flags, "--paras=300", f"--arm={arm}"])["bits_per_char"] for arm in ("free", "affine"))
    lines = printed.splitlines()
    assert lines[1] == "--- 300 paragraphs ---" and f"  seed 0 affine     bits/char {affine:.4f}" in lines
    assert lines[-3].split() == ["paragraphs", "free", "affine", "affine", "-", "free"] and set(lines[-4]) == {"="}
    assert lines[-1].split() == ["300", f"{free:.4f}", f"{affine:.4f}", f"{affine - free:+.4f}"]
    capsys.readouterr()
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: pytest.fail("trained again"))
    sweep.main(argv)
    assert capsys.readouterr().out == printed
    write_lines(Path("other.json"), ['{"parent": {}}'])
    with pytest.raises(cli.InputError, match="another dictionary"):
        sweep.main([*argv, "--dictionary=other.json"])
    other = "bf16" if list(Path("real").glob("*-fp32.json")) else "fp32"
    with pytest.raises(pytest.fail.Exception, match="trained again"):  # the finished runs would not pair with these
        sweep.main([*argv, f"--dtype={other}"])


def test_jobs_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert [job["CUDA_VISIBLE_DEVICES"] for job in sweep.job_environments(3)] == ["2", "5", "2"]


def test_the_audit_ends_at_our_own_figures_and_labels_the_others_lossy(flags, gpt2, capsys):
    published.main([*flags, "--seeds=1", "--out=audit"])
    *steps, last = capsys.readouterr().out.partition("---|\n")[2].splitlines()
    words, bpe = (train.main([*flags, f"--arm={arm}"])["bits_per_char"] for arm in ("free", "bpe-trained"))
    assert f"| {words:.4f} | {bpe:.4f} |" in last and all("lossy" in step for step in steps[:-1])
    assert len({step.split(" | ")[3] for step in [*steps, last]}) == len(published.STEPS)


@pytest.mark.skipif(not (SHARED / "wiki").exists(), reason="needs the wiki corpus")
@pytest.mark.parametrize(("stream", "count"), [("folded-words", 1_981_164), ("split-bpe", 2_160_020)])
def test_the_audits_streams_are_as_long_as_the_studys(gpt2, stream, count):
    cfg = train.configure([f"--data={SHARED / 'wiki'}"])
    text = corpus.load(cfg.data, 10000)["train"]
    assert len(published.fit(stream, cfg, text).stream(text)) == pytest.approx(count, abs=50)  # ties at the cut
