"""The sweep, the statistics, the report and the audit."""

import copy
import json
import lzma
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import auto_tables
import bench_morph
import claims
import plan
import published
import pytest
import questions
import report
import store
import sweep
from conftest import ROOT, SHARED, each_sweep, write_lines

from lexicon import cli, corpus, presets, probe, settings, train
from lexicon.comparison import jobs, pairing, stats
from lexicon.flags import split_flags
from lexicon.forest import english
from lexicon.forest import format as forests
from lexicon.run import origins
from lexicon.run.runs import is_alive
from lexicon.training import flops

STUDY = {"free": [2.0220, 2.0314, 2.0211], "affine": [2.0143, 2.0163, 2.0114], "shufroot": [2.0222, 2.0186, 2.0227]}


@pytest.fixture
def make(run):
    """Results like a real one, with these scores by arm and seed."""
    real = json.loads((run / "result.json").read_text())

    def results(scores, paragraphs=100, trunk=1000, **config):
        for arm, figures in scores.items():
            for seed, figure in enumerate(figures):
                result = copy.deepcopy(real) | {"arm": arm, "seed": seed, "bits_per_char": figure}
                departures = [*real["config"]["departures"], *config]
                result["config"] |= {"departures": departures} | config | {"arm": arm, "seed": seed}
                result["paragraphs"] = result["corpus_sha256"]["train"] = paragraphs
                result["parameters"]["trunk"] = trunk
                result["flops"] = flops.flops_per_token(
                    flops.trunk_of(origins.config_of(result["config"])), result["vocab_size"]
                )
                yield result

    return lambda *args, **kwargs: list(results(*args, **kwargs))


@pytest.mark.parametrize(("other", "mean", "sd"), [("free", -0.0108, 0.0038), ("shufroot", -0.0071, 0.0045)])
def test_the_studys_differences_come_from_its_seeds(make, other, mean, sd):
    found = stats.estimate(pairing.differences(make(STUDY), "affine", other).values())
    assert found == pytest.approx((mean, sd, 3), abs=7e-5)  # it rounds its seeds' figures, and then these
    assert found.margin == pytest.approx(4.303 * found.sd / 3**0.5, rel=1e-3)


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
        pairing.differences(results, "affine", "shufroot")


def test_an_arms_tuned_values_are_part_of_it_and_other_values_are_not(make):
    def runs(arm, *flags):
        return make({arm: [2.0, 2.1]}, **vars(train.configure(["--preset=cpu", f"--arm={arm}", *flags])))

    best, baseline, free = runs("best"), runs("bpe-trained"), runs("free")
    assert len(pairing.differences(best + baseline, "best", "bpe-trained")) == 2
    for key, value in ("table_lr", 0.02), ("passes", 2):
        with pytest.raises(cli.InputError, match=f"differ in {key}"):
            pairing.differences(best + runs("bpe-trained", f"--{key}={value}"), "best", "bpe-trained")
    untuned = runs("bpe-trained", "--vocab=16000", "--passes=1")  # as `free` has them
    assert list(report.group(best + baseline + free + untuned).values()) == [best + baseline + free, free + untuned]


def test_a_verdict_needs_an_interval_on_one_side(make):
    def verdict(says, *gaps):
        return claims.verdict(stats.estimate(gaps), says)

    assert verdict(claims.LOWER, -0.010, -0.011) == verdict(claims.NO_LOWER, 0.001, 0.0011) == "holds"
    assert verdict(claims.HIGHER, -0.010, -0.011) == verdict(claims.NO_LOWER, -0.010, -0.011) == "does not hold"
    assert verdict(claims.LOWER, -0.5) == verdict(claims.NO_LOWER, 0.02, -0.02) == "not resolved at this size"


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
    assert text.startswith("Mine.\n") and "stale" not in text
    assert "| `affine` - `free` | -0.0108 ± 0.0095 | 3 |" in text


@pytest.mark.parametrize(("best_step", "expected"), [(100, 4), (50, 2 * 2**0.5)])
def test_a_larger_baseline_that_stops_early_costs_less_as_the_arm_does(make, best_step, expected):
    arm, small = make({"lex-v6": [1.9], "bpe-trained": [2.0]})
    (large,) = make({"bpe-trained": [1.8]}, trunk=4000, n_layer=4)
    for result, cost, best in (arm, 100, 50), (small, 100, 100), (large, 400, best_step):
        result |= {"flops": cost, "steps": 100, "best_step": best}
    ((_, (_, _, compute)),) = claims.worths(report.group([arm, small, large]), "lex-v6")
    assert compute.mean == pytest.approx(expected)


@pytest.mark.parametrize("best_step", [25, 10])
def test_a_larger_baseline_that_cost_no_more_gives_no_multiple_of_compute(make, best_step):
    arm, small = make({"lex-v6": [1.9], "bpe-trained": [2.0]})
    (large,) = make({"bpe-trained": [1.8]}, trunk=4000, n_layer=4)
    for result, cost, best in (arm, 100, 100), (small, 100, 100), (large, 400, best_step):
        result |= {"flops": cost, "steps": 100, "best_step": best}
    ((_, found),) = claims.worths(report.group([arm, small, large]), "lex-v6")
    assert found.compute is None and found.parameters.mean == pytest.approx(2)


@pytest.mark.parametrize(
    ("low", "high", "verdict"), [(1.01, 13, claims.OPEN), (1.6, 2.5, claims.HOLDS), (1.2, 1.9, claims.FAILS)]
)
def test_twice_the_compute_holds_only_if_the_interval_is_near_two(low, high, verdict):
    assert claims.verdict_on_twice(SimpleNamespace(bounds=(low, high))) == verdict


def test_corpora_with_one_name_are_kept_apart(make):
    first, second = make(STUDY, data="a/wiki"), make(STUDY, data="b/wiki")
    for result in second:
        result["corpus_sha256"]["test"] = "other"
    assert list(report.group(first + second).values()) == [first, second]


def test_an_own_arm_is_set_against_the_baseline_and_each_version_of_it_stands_alone(make):
    results = make({"bpe-trained": [2.0, 2.1]})
    for version in "ab":
        results += [result | {"arm_sha256": version} for result in make({"mine.py": [1.9, 2.0]})]
    report.name_arms(results)
    rows = report.gap_rows(results)
    assert [(row[0][:10], row[1]) for row in rows] == [("`mine.py [", "-0.1000 ± 0.0000")] * 2


def test_a_result_with_any_needed_key_missing_or_not_finite_gets_one_line(make):
    (whole,) = make({"free": [2.0]})
    cuts = [{key: value for key, value in whole.items() if key != lost} for lost in whole]
    cuts += [whole | {"config": {k: v for k, v in whole["config"].items() if k != lost}} for lost in whole["config"]]
    cuts += [whole | {key: bad} for key in pairing.NUMBERS for bad in (float("nan"), float("inf"), None, "1")]
    refused = 0
    for result in cuts:
        write_lines(Path("real/a.json"), [json.dumps(result)])
        try:
            report.main(["--results=real", "--out=page.md"])
        except cli.InputError as error:
            refused += "a.json is not a run's result" in str(error)
    assert refused > 4 * len(pairing.NUMBERS) and "nan" not in Path("page.md").read_text(encoding="utf-8")


def test_the_committed_tables_are_those_of_the_committed_results():
    report.main(["--out=page.md"])
    ours, committed = (path.read_text(encoding="utf-8") for path in (Path("page.md"), ROOT / "docs/study/TABLES.md"))
    assert committed.endswith(ours)
    assert report.page_of_auto(plan.results_in(store.REAL)) == report.AUTO.read_text(encoding="utf-8")


def test_the_saving_over_ppmd_is_a_mean_of_each_texts_share():
    runs = [
        {"bits_per_char": ours, "stock_bits_per_char": 1.0, "ppmd_bits_per_char": ppmd}
        for ours, ppmd in [(0.9, 1), (1, 2)]
    ]
    (row,) = auto_tables.ppmd_rows({("auto-modern", 50): runs})
    assert row[1:] == ["50", "2", "30.0%", "10.0% to 50.0%", "25.0%"]


def test_a_run_of_todays_rule_replaces_an_earlier_one_of_its_text_and_budget(make):
    earlier, other, today = make({"free": [2.0, 1.8, 1.9]})
    earlier["flops"], other["flops"], today["flops"] = 24.99e12, 100e12, 24.98e12
    for path, runs in ("auto/earlier/languages.jsonl", [other, earlier]), ("auto/languages.jsonl", [today]):
        write_lines(Path(path), [json.dumps(run | {"name": str(run["seed"])}) for run in runs])
    found = auto_tables.read(Path("auto"), "languages")
    assert [(run["bits_per_char"], run["mark"]) for run in found] == [(1.9, ""), (1.8, " †")]


@pytest.mark.skipif(not (SHARED / "wiki").exists(), reason="needs the wiki corpus")
def test_a_sweep_finds_the_released_runs(whole_forest, capsys, monkeypatch):
    monkeypatch.setattr(jobs, "start", lambda *args: pytest.fail("trained again"))
    flags = "--preset=cpu --paras=1000 --n_embd=32 --patience=2 --arms=bpe-trained,lex-v6 --dtype=fp32 --device=cpu"
    sweep.main([f"--data={SHARED / 'wiki'}", *flags.split()])
    assert capsys.readouterr().out.splitlines()[-1].split() == ["1,000", "2.5770", "2.5944", "+0.0174"]


def test_the_report_gives_the_studys_multiples_from_the_studys_figures(make):
    arm, small = make({"lex-v6": [1.5009], "bpe-trained": [1.5564]}, trunk=1000)
    (large,) = make({"bpe-trained": [1.5564 - 2 * 0.0540]}, trunk=4000, n_layer=4)
    for result, cost in (arm, 1021), (small, 1000), (large, 4000):
        result |= {"flops": cost, "steps": 100, "best_step": 100}
    ((_, (_, *multiples)),) = claims.worths(report.group([arm, small, large]), "lex-v6")
    assert [multiple.mean for multiple in multiples] == pytest.approx([2.04, 2.00], abs=0.005)


def test_a_multiple_has_its_interval_in_doublings():
    found, margin = stats.multiple([1, 2, 4]), 4.303 / 3**0.5
    assert (found.mean, *found.bounds) == pytest.approx((2, 2 ** (1 - margin), 2 ** (1 + margin)), rel=1e-3)


@pytest.mark.parametrize("wider", [[2.0, 2.0], [1.99, 1.9]], ids=["flat", "not told from flat"])
def test_a_claim_has_one_row_for_a_setting_and_a_verdict_without_a_slope(make, wider):
    many = make(STUDY | {"bpe-trained": [2.0, 2.0], "lex-v6": [1.9, 1.8]})
    many += make({"bpe-trained": wider}, trunk=4000, n_layer=4)
    few = make({"free": [2.0], "affine": [2.5]})
    for result in few:
        result["hardware"]["dtype"] = "other"
    rows = claims.rows(report.group(many + few))
    assert [row[4] for row in rows if row[1] == "`affine` - `free`"] == ["3"]
    (compute,) = (row for row in rows if row[1].startswith("x compute"))
    assert (compute[3], compute[6]) == ("no slope", "not resolved at this size")
    assert compute[5].endswith(") against --n_layer=4")


def test_runs_that_stand_in_two_settings_give_a_claim_one_row(make):
    usual = make(STUDY)
    groups = {"plain": usual, "spelled out": usual + make({"linear": [2.1] * 3})}
    rows = [(row.measure, row.setting) for row in claims.rows(groups) if row.verdict != "not run"]
    assert rows == [
        ("`affine` - `free`", "plain"),
        ("`affine` - `shufroot`", "plain"),
        ("`linear` - `free`", "spelled out"),
    ]


def test_one_seed_is_listed_only_where_nothing_else_answers(make):
    one = make({"free": [2.0], "affine": [2.5], "linear": [2.1]}, table_lr=0.5)
    seeds = [(row[1], row[4]) for row in claims.rows(report.group(make(STUDY) + one))]
    assert ("`linear` - `free`", "1") in seeds and ("`affine` - `free`", "1") not in seeds


def test_an_arm_that_matches_a_wider_baseline_is_worth_its_flops_head_and_all(make):
    small = make({"bpe-trained": [2.0], "lex-v6": [1.9]}, n_embd=32)
    large = make({"bpe-trained": [1.9]}, trunk=4000, n_embd=64)
    ((_, (_, parameters, compute)),) = claims.worths(report.group(small + large), "lex-v6")
    narrow, wide = (
        flops.flops_per_token(flops.trunk_of(origins.config_of(r["config"])), r["vocab_size"])
        for r in (small[0], *large)
    )
    assert (parameters.mean, compute.mean) == pytest.approx((4, wide / narrow)) and wide > 2 * narrow


def test_a_killed_sweep_goes_on_and_a_finished_one_trains_nothing(flags, whole_forest, capsys, monkeypatch):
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
    monkeypatch.setattr(jobs, "start", lambda *args, **kwargs: pytest.fail("trained again"))
    sweep.main(argv)
    assert capsys.readouterr().out == printed
    write_lines(Path("other.json"), ['{"parent": {"objects": ["noun.plural", "object"]}}'])
    with pytest.raises(pytest.fail.Exception, match="trained again"):
        sweep.main([*argv, "--dictionary=other.json"])
    other = "bf16" if list(Path("real").glob("*-fp32.json")) else "fp32"
    with pytest.raises(pytest.fail.Exception, match="trained again"):  # the finished runs would not pair with these
        sweep.main([*argv, f"--dtype={other}"])


def test_a_sweep_that_is_told_to_stop_stops_its_runs(flags):
    argv = [*flags, "--arms=free", "--seeds=1", "--paras=300", "--steps=5000", "--out=real"]
    stopped = subprocess.Popen([sys.executable, ROOT / "experiments/sweep.py", *argv])
    while stopped.poll() is None and not list(Path("runs").glob("*/train.log")):
        time.sleep(0.02)
    (log,) = Path("runs").glob("*/train.log")
    assert is_alive(log.parent)
    stopped.terminate()
    assert stopped.wait() != 0 and not is_alive(log.parent)


def test_a_sweep_probes_a_stored_run_whose_weights_are_gone_and_keeps_its_result(flags, in_process, monkeypatch):
    argv = [*flags, "--arms=free", "--seeds=1", "--paras=300", "--out=real"]
    sweep.main([*argv, "--runs=elsewhere"])
    (result,) = Path("real").glob("*.json")
    result.write_text(kept := result.read_text() + " ")
    write_lines(Path("pairs/easy.txt"), ["True\tThe class.", "False\tThe class zq xv qj."])
    write_lines(Path("pairs/swapped.txt"), ["True\tThe class zq xv qj.", "False\tThe class.", "False\tThe."])
    sweep.main([*argv, "--pairs=pairs"])
    files = {"easy.txt": {"pairs": 1, "accuracy": 1}, "swapped.txt": {"pairs": 2, "accuracy": 0}}
    (record,) = store.read(Path("real"))[0].result["grammar"].values()
    assert record["files"] == files and result.read_text() == kept
    sweep.main([*argv, "--pairs=pairs/easy.txt"])
    assert len(store.read(Path("real"))[0].result["grammar"]) == 2
    monkeypatch.setattr(probe, "accuracies", lambda *args: pytest.fail("probed again"))
    monkeypatch.setattr(jobs, "start", lambda *args: pytest.fail("trained again"))
    sweep.main([*argv, "--pairs=pairs", "--runs=new"])


def test_gathering_loses_nothing_and_a_sweep_still_finds_its_runs(flags, in_process, capsys):
    write_lines(Path("pairs.txt"), ["True\tThe class.", "False\tThe class zq."])
    argv = [*flags, "--arms=free,affine", "--seeds=2", "--paras=300", "--out=real", "--pairs=pairs.txt"]
    sweep.main(argv)
    before, printed = [(run.result, run.log()) for run in store.read(Path("real"))], capsys.readouterr().out
    shutil.rmtree("runs")
    for _ in range(2):
        store.gather(store.read(Path("real")), Path("real"), lambda result: "setting")
        assert sorted(path.name for path in Path("real").rglob("*.*")) == ["setting.jsonl", "setting.log"]
        assert [(run.result, run.log()) for run in store.read(Path("real"))] == before
    sweep.main(argv)
    assert len(in_process) == 4 and printed.endswith(capsys.readouterr().out)


def test_a_runs_folder_is_found_by_its_content_whatever_the_hash_in_its_name(flags, in_process):
    argv = [*flags, "--arms=free", "--seeds=1", "--paras=300"]
    sweep.main([*argv, "--out=first"])
    (folder,) = Path("runs").iterdir()
    folder.rename(re.sub("seed0-.{6}", "seed0-000000", str(folder)))
    sweep.main([*argv, "--out=second"])
    assert len(in_process) == 1
    sweep.main([*argv, "--out=second", "--lr=0.001"])
    assert len(in_process) == 2
    report.main(["--results=runs", "--out=page.md"])  # and the report reads a folder of runs
    assert Path("page.md").read_text(encoding="utf-8").count("| `free` | ") == 2


def test_jobs_take_the_gpus_in_turn_unless_one_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert [job["CUDA_VISIBLE_DEVICES"] for job in jobs.job_environments(3, {"auto"})] == ["2", "5", "2"]
    assert not any("CUDA_VISIBLE_DEVICES" in job for job in jobs.job_environments(2, {"cuda:1"}))


def test_the_audit_ends_at_our_own_figures_and_labels_the_others_lossy(flags, gpt2, capsys):
    flags = [*flags, "--lr=5e-3", "--table_lr=0.02"]  # the audit gives every stream the values of `free`
    published.main([*flags, "--seeds=1", "--out=audit"])
    *steps, last = capsys.readouterr().out.partition("---|\n")[2].splitlines()
    words, bpe = (train.main([*flags, f"--arm={arm}"])["bits_per_char"] for arm in ("free", "bpe-trained"))
    assert f"| {words:.4f} | {bpe:.4f} |" in last and all("lossy" in step for step in steps[:-1])
    scores = {path.name.split("-tiny")[0]: json.loads(path.read_text())["scores"] for path in Path("audit").iterdir()}
    for line, (_, words, bpe, kind) in zip([*steps, last], published.STEPS, strict=True):
        assert line.split(" | ")[3] == f"{scores[words][kind] - scores[bpe][kind]:+.4f}"
    text = corpus.load(train.configure(flags).data)["test"]
    padded = sum(len(" ".join(re.findall(r"[a-zA-Z']+|\S", paragraph))) for paragraph in text)
    assert scores["word"]["all_tokens"] / scores["word"]["exact"] == pytest.approx(text.chars / padded)


@pytest.mark.skipif(not (SHARED / "wiki").exists(), reason="needs the wiki corpus")
@pytest.mark.parametrize(("stream", "count"), [("folded-words", 1_981_164), ("split-bpe", 2_160_020)])
def test_the_audits_streams_are_as_long_as_the_studys(gpt2, stream, count):
    cfg = train.configure([f"--data={SHARED / 'wiki'}"])
    text = corpus.load(cfg.data, 10000)["train"]
    assert len(published.fit(stream, cfg, text).stream(text)) == pytest.approx(count, abs=50)  # ties at the cut


# ---- Other languages ----


def test_a_morph_run_of_0_2_0_stands_apart_once_todays_code_has_other_tokens(make):
    baseline, old, new = make({"bpe-trained": [2.0]}) + make({"morph": [1.9]}) + make({"morph": [1.8]})
    del old["code_sha256"], baseline["code_sha256"]
    baseline["dictionary_sha256"], new["tokens_sha256"] = None, "other"
    report.name_arms([baseline, old, new])
    rows = [row[:2] for row in report.gap_rows([baseline, old, new])]
    assert rows == [["`morph` - `bpe-trained`", "-0.2000"], ["`morph [0.2.0]` - `bpe-trained`", "-0.1000"]]
    old["arm"], new["config"]["negatives"] = "morph", 1024  # which is another setting
    report.name_arms([old, new])
    assert old["arm"] == "morph"


@pytest.mark.parametrize(("text", "arm"), [key for key in questions.VOCABULARIES if key[1] != "best"])
def test_the_tuned_values_are_those_of_the_best_stored_trial(text, arm, trials):
    language = "en" if text == "wiki" else text.removeprefix("languages/")
    name = rf"{language}-{arm}-small-v\d+(-rate[\d.]+)?"
    if (language, arm) == ("en", "bpe-trained"):
        name = "bpe-trained-small-.*"
    best = min((trial for trial in trials if re.fullmatch(name, trial["name"])), key=lambda t: t["valid"]["bits"])
    tuned = vars(train.configure(["--preset=small", f"--arm={arm}"]))
    tuned |= questions.tuned_flags(language, arm)
    for key in "vocab", "lr", "table_lr":
        assert tuned[key] == best["config"][key], key


@pytest.fixture(scope="module")
def trials():
    return [trial.result for trial in store.read(store.REAL / "tuning", store.as_json)]


@pytest.mark.parametrize("preset", presets.PRESETS)
def test_two_arms_of_a_contrast_that_had_no_trials_apart_get_the_same_method(preset):
    def method(arm):
        return settings.method_of(vars(train.configure([f"--preset={preset}", f"--arm={arm}"]))) | {"arm": ""}

    contrasts = [pair for pair in report.CONTRASTS if pair[0].startswith(("deriv", "proto"))]
    assert len(contrasts) == 7 and all(method(first) == method(second) for first, second in contrasts)


def test_an_arm_has_its_contrasts_from_each_source_and_two_sources_are_not_mixed():
    names = ["bpe-trained", "morph:source=voikko", "morph:source=simplemma", "morph-shuf:source=voikko", "mine.py"]
    assert report.pairs_among(names) == [
        ("morph:source=voikko", "bpe-trained"),
        ("morph:source=simplemma", "bpe-trained"),
        ("morph:source=voikko", "morph-shuf:source=voikko"),
        ("mine.py", "bpe-trained"),
    ]


def test_the_plan_builds_its_forest_from_the_corpora_and_refuses_another_before_any_run(tmp_path, monkeypatch):
    monkeypatch.setattr(forests, "BUNDLED", Path(shutil.copy(forests.BUNDLED, tmp_path)))
    monkeypatch.setattr(english, "MIN_EDGES", 1)
    asked = []
    each_sweep(monkeypatch, asked.append)
    edges = tmp_path / plan.MORPHYNET
    edges.parent.mkdir()
    edges.write_bytes(lzma.compress(b"happy\tunhappy\tJ\tJ\tun\tprefix\n"))
    flags = [f"--corpora={tmp_path}", "--questions=morphology,claims", "--languages=en", "--out=none"]
    plan.main(flags)
    assert forests.load_forest(tmp_path / "forest_v3.json")["parent"]["unhappy"] == ["pre.un", "happy"]
    plan.main(flags)
    assert len(asked) == 2 * 3 * (5 + 7)  # a sweep for each seed and arm

    edges.write_bytes(lzma.compress(b"kind\tunkind\tJ\tJ\tun\tprefix\n"))
    with pytest.raises(cli.InputError, match="was not built from"):
        plan.main(flags)
    assert len(asked) == 72 and "unhappy" in forests.load_forest(tmp_path / "forest_v3.json")["parent"]


def test_the_plan_passes_its_tuned_values_as_flags_and_its_runs_are_the_stored_ones(monkeypatch):
    asked = []
    each_sweep(monkeypatch, asked.append)
    plan.main(["--corpora=.", "--questions=morphology", "--languages=ru", "--out=none"])
    stored, new = questions.runs_of(plan.results_in(store.REAL), "ru", questions.rows_of("morphology", "ru")[0]), []
    stored = [run for run in stored if run["hardware"]["dtype"] == "fp32"]
    for flags in asked:
        own, rest = split_flags(flags, sweep.NOT_PASSED_ON)
        given = dict(flag[2:].split("=") for flag in own)
        for arm in given["arms"].split(","):
            old = pairing.by_seed(stored, arm)[int(given["first_seed"])]
            config = vars(train.configure([*rest, f"--arm={arm}", f"--seed={old['seed']}", "--decay_gains=true"]))
            assert settings.method_of(config) == settings.method_of(old["config"])
            new.append(questions.with_tuned_values(old | {"config": config}))
    assert len(new) == 15 and len(pairing.differences(new, "portable-best", "bpe-trained")) == 3


def test_the_morph_benchmark_gives_megabytes_of_held_out_text_a_second(data, capsys, monkeypatch):
    done = []
    monkeypatch.setattr(bench_morph, "seconds", lambda work: done.append(work()) or 1e-6)
    bench_morph.main([f"--data={data}", "--rounds=1"])
    held_out = list(corpus.held_out(corpus.load(str(data))))
    assert done[-1] == held_out != done[-2]  # what `join` and `split` gave
    assert re.findall(r"([\d.]+) MB/s", capsys.readouterr().out) == [f"{len(''.join(held_out).encode()):.1f}"] * 2
