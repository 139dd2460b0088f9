"""The study over many languages: which runs it asks for, and the figures that it makes of them."""

import copy
import json
import math
import random
from contextlib import suppress
from pathlib import Path

import ladder
import plan
import plots
import pytest
import questions
import report
import seen_once
import sweep
from conftest import SHARED, each_sweep
from PIL import Image
from questions import Language

from lexicon import cli, corpus, hardware, train
from lexicon.comparison import stats
from lexicon.flags import split_flags
from lexicon.forest import analysers

SETTING, STEP = ("testaments", 3), ("portable-best", "bpe-trained")
(ROW,) = questions.rows_of("testaments", "fi")


@pytest.fixture
def make(run):
    """Runs on a New Testament, from seed 1 up. A score is one figure, or one for each block of the text."""
    real = json.loads((run / "result.json").read_text())

    def results(code, arm, scores, dtype="fp32", more=""):
        source = questions.corpus_of(ROW, code).source
        flags = f"--data=parallel/{code} --language={code} --source={source} --preset=small --tflops=3 --arm={arm}"
        config, found = vars(train.configure(f"{flags} {more}".split())), []
        for seed, score in enumerate(scores, 1):
            blocks = score if isinstance(score, list) else [score] * 4
            result = copy.deepcopy(real) | {"arm": arm, "seed": seed, "bits_per_char": sum(blocks) / len(blocks)}
            result |= {"config": config | {"seed": seed}, "paragraphs": questions.VERSES, "grammar": {}}
            result["test_parts"] = {"block_bits": [10 * own for own in blocks], "block_chars": [10] * len(blocks)}
            result["hardware"]["dtype"], result["dictionary_sha256"] = dtype, "hash" if "morph" in arm else None
            found.append(result)
        report.name_arms(found)
        return found

    return results


def gain(family, share, name=""):
    return ladder.Gain(Language(name, name, 0, "", family=family), STEP, 2.0, [share], 0.01, 0.0)


# ---- The plan ----


def test_the_plan_takes_every_language_on_one_seed_before_the_next():
    wanted = list(plan.missing(ROW, ROW.languages.split(","), [], [("cpu", "bf16"), ("cpu", "fp32")]))
    assert [own.seed for own in wanted] == [1] * 40 + [2] * 40 and {own.place[1] for own in wanted} == {"bf16"}
    assert sum("morph-best" in own.arms for own in wanted) == 2 * 24


def test_a_seed_goes_on_in_its_own_precision_or_starts_again(make):
    stored = make("ta", "bpe-trained", [2]) + make("ko", "bpe-trained", [2], "bf16")
    for arm in questions.LADDER.split(","):
        stored += make("fi", arm, [2], "bf16")

    def first_seed(fastest):
        wanted = plan.missing(ROW, ["fi", "ta", "ko"], stored, [("cpu", fastest), ("cpu", "fp32")])
        return [(own.code, own.place[1], len(own.arms)) for own in wanted if own.seed == 1]

    assert first_seed("bf16") == [("ta", "fp32", 2), ("ko", "bf16", 2)]
    assert first_seed("fp32") == [("ta", "fp32", 2), ("ko", "fp32", 3)]


def test_a_finished_question_reads_no_text(monkeypatch, capsys):
    each_sweep(monkeypatch, lambda flags: pytest.fail(f"asked for {flags}"))
    plan.main(["--corpora=nowhere", "--questions=testaments,morphology,claims"])
    assert capsys.readouterr().out == "0 runs are missing\n"
    with pytest.raises(cli.InputError, match="--languages takes some of"):
        plan.main(["--corpora=nowhere", "--languages=xx"])


def test_a_question_for_a_gpu_is_left_out_or_refused_without_one(monkeypatch, capsys):
    monkeypatch.setattr(plan, "PLAN", questions.rows_of("auto-large", "en"))
    monkeypatch.setattr(hardware, "count_gpus", lambda: 0)
    plan.main(["--corpora=.", "--out=out"])
    assert capsys.readouterr().out == "0 runs are missing\n"
    with pytest.raises(cli.InputError, match="large needs a GPU"):
        plan.main(["--corpora=.", "--out=out", "--questions=auto-large"])


def test_the_runs_that_the_plan_makes_on_a_gpu_are_those_that_it_looks_for(run, monkeypatch, capsys):
    real, (row,) = json.loads((run / "result.json").read_text()), questions.rows_of("auto-large", "en")

    def pretend(flags):
        own, rest = split_flags(flags, sweep.NOT_PASSED_ON)
        given = dict(flag[2:].split("=") for flag in own)
        for arm in given["arms"].split(","):
            config = vars(train.configure([*rest, f"--arm={arm}", f"--seed={given['first_seed']}"]))
            result = real | {"config": config, "paragraphs": int(given["paras"]), "dictionary_sha256": None}
            result |= {key: config[key] for key in ("arm", "seed")}
            result["hardware"] = {key: config[key] for key in ("device", "dtype")}
            Path(given["out"]).mkdir(parents=True, exist_ok=True)
            Path(given["out"], "{arm}-{seed}.json".format_map(config)).write_text(json.dumps(result))

    each_sweep(monkeypatch, pretend)
    monkeypatch.setattr(plan, "PLAN", [row])
    monkeypatch.setattr(hardware, "count_gpus", lambda: 1)
    monkeypatch.setattr(plan, "places_here", lambda: [("cuda", "bf16"), ("cuda", "fp32"), ("cpu", "fp32")])
    for _ in range(2):
        plan.main(["--corpora=.", "--out=out"])
    assert capsys.readouterr().out == "4 runs are missing\n0 runs are missing\n"
    runs = plan.results_in(Path("out"))
    assert {(own["config"]["preset"], *own["hardware"].values()) for own in runs} == {("auto", "cuda", "bf16")}
    assert len(ladder.gain_of(runs, row, "en", STEP).shares) == 2


def test_no_language_that_the_plan_leaves_without_an_analyser_has_one():
    def has_one(code):
        with suppress(cli.InputError):
            return bool(analysers.simplemma_for(code, {}))

    without = {*questions.TEXTS["parallel"], *questions.MODERN} - {*questions.ANALYSED.split(",")}
    assert len(without) == 19 and set(filter(has_one, {*without, "tl", "hi"})) == {"tl", "hi"}


@pytest.mark.skipif(not (SHARED / "modern").exists(), reason="needs the corpora")
def test_the_plan_reads_all_of_a_text():
    for row in [row for row in questions.OF_AUTO if row.folder]:
        language = questions.corpus_of(row, row.languages.split(",")[-1])
        assert corpus.load(str(SHARED / language.folder), None)["train"].paragraphs == language.paras


# ---- One language ----


def test_a_gain_is_a_share_of_the_baseline_and_never_mixes_precisions(make):
    runs = make("fi", "bpe-trained", [2.0, 2.0]) + make("fi", "portable-best", [1.9])
    runs += make("fi", "portable-best", [1.0, 1.0], "bf16")
    assert [own.shares for own in ladder.gains_of(runs, SETTING, STEP)] == [[pytest.approx(0.05)]]
    runs += make("fi", "bpe-trained", [2.0, 2.0], "bf16")
    assert [own.shares for own in ladder.gains_of(runs, SETTING, STEP)] == [pytest.approx([0.05, 0.5])]


def test_morphology_is_measured_from_the_portable_tokenizer(make):
    runs = make("fi", "bpe-trained", [2.0]) + make("fi", "portable-best", [1.9]) + make("fi", "morph-best", [1.88])
    *_, (_, header, rows) = ladder.tables(runs, Path("none"))
    assert header.split(", ")[4] == "`morph-best` over `portable-best`"
    gains = [
        f"{gain} ± 0.0% over the text alone (1)" for gain in ("+0.1000; +5.0%", "+0.0200; +1.0%", "+0.1200; +6.0%")
    ]
    assert rows == [["Finnish", "Uralic", "2.0000", *gains]]


def test_a_gain_is_also_given_without_the_copy_head_and_on_the_validation_split(make):
    runs = make("fi", "bpe-trained", [2.0]) + make("fi", "portable-best", [1.9])
    for run, stock, valid in zip(runs, [2.5, 2.0], [1.0, 1.01], strict=True):
        run["stock_bits_per_char"], run["valid"]["bits_per_char"] = stock, valid
    (row,) = ladder.copy_head_rows("", ladder.gains_of(runs, SETTING, STEP), [])
    assert row[3:6] == ["+5.00%", "+20.00%", "-1.00%"]


def test_a_language_has_its_row_whichever_steps_it_lacks(make):
    rng, arms = random.Random(0), questions.LADDER.split(",")[1:]
    for _ in range(10):
        has = {code: rng.sample(arms, rng.randint(1, 3)) for code in ("fi", "tr", "ru")}
        runs = [run for code, own in has.items() for arm in ["bpe-trained", *own] for run in make(code, arm, [2.0])]
        *_, (_, _, rows) = ladder.tables(runs, Path("none"))
        with_a_step = [code for code, own in has.items() if own != ["portable-cuts"]]  # cuts need portable-best
        assert sorted(row[0] for row in rows) == sorted(questions.corpus_of(ROW, code).name for code in with_a_step)


def test_an_interval_covers_the_text_and_the_seeds_whose_spread_all_languages_pool(make):
    runs = make("fi", "bpe-trained", [2.0] * 3) + make("fi", "portable-best", [1.9, 1.8, 1.7])
    runs += make("tr", "bpe-trained", [2.0]) + make("tr", "portable-best", [[1.6, 1.8, 2.0, 2.2]])
    finnish, turkish = ladder.gains_of(runs, SETTING, STEP)
    seeds, text = stats.estimate([0.05, 0.1, 0.15]).margin, stats.estimate([0.2, 0.1, 0, -0.1]).margin
    assert finnish.margin == pytest.approx(seeds)
    assert turkish.margin == pytest.approx(math.hypot(seeds * 3**0.5, text))


def test_the_intervals_hold_the_true_gain_at_least_nineteen_times_in_twenty():
    rng, held = random.Random(0), []
    for _ in range(100):
        gains = []
        for _ in range(10):
            blocks = stats.estimate(rng.gauss(0.03, 0.04) for _ in range(40))
            shares = [blocks.mean + rng.gauss(0, 0.01) for _ in range(2)]
            gains.append(gain("", 0)._replace(shares=shares, over_text=blocks.margin))
        held += [abs(own.share - 0.03) < own.margin for own in ladder.with_seed_noise(gains)]
    assert 0.94 < sum(held) / len(held) < 0.99


# ---- Over languages ----


def test_more_languages_of_the_same_families_do_not_narrow_the_interval():
    gains = [gain(str(family), family / 100) for family in range(8)]
    low, high = ladder.interval_over_families(gains)
    assert 0.015 < low < 0.035 < high < 0.055
    assert ladder.interval_over_families(gains * 5) == pytest.approx((low, high))
    assert ladder.interval_over_families(gains[:4] * 5) is None


def test_the_languages_that_shaped_the_design_are_given_apart():
    gains = [gain("a", 0.08, "Finnish"), gain("a", 0.005, "Estonian"), gain("b", -0.025, "Basque")]
    assert [row[2:] for row in ladder.mean_rows("", gains)] == [
        ["all", "3", "+2.00%", "", "2", "1", "1"],
        ["shaped the design", "1", "+8.00%", "", "1", "1", "0"],
        ["the others", "2", "-1.00%", "", "1", "0", "1"],
    ]
    (row,) = ladder.mean_rows("", [gains[0]._replace(over_seeds=math.nan)])
    assert row[-3:] == ["1", "", ""]  # one seed says nothing of what is clear


def test_a_gain_on_one_seed_has_the_interval_of_its_text_and_says_so():
    one = gain("a", 0.02)._replace(baseline=1.5, shares=[0.02], over_text=0.003, over_seeds=math.nan)
    assert ladder.cell(one) == "+0.0300; +2.0% ± 0.3% over the text alone (1)"
    assert ladder.cell(one._replace(shares=[0.01, 0.03], over_seeds=0.004)) == "+0.0300; +2.0% ± 0.5% (2)"


def test_a_number_gets_no_credit_for_telling_a_family_that_it_was_fitted_on():
    names = [f"{family}{i}" for family in "abcdef" for i in range(3)]
    number = {name: "abcdef".index(name[0]) ** 4 / 625 for name in names}
    assert ladder.explained([gain(name[0], number[name] / 10, name) for name in names], number) == pytest.approx(1)
    one_family = [gain(name[0], {"f": 0.1, "a": 0.01}.get(name[0], 0), name) for name in names]
    assert ladder.explained(one_family, number) < 0


def test_the_picture_has_a_row_for_each_language_beside_its_family(monkeypatch):
    drawn = []
    monkeypatch.setattr(plots, "save", lambda axes, path: drawn.append(axes))
    plots.ladder({"short": [gain("a", 0.08, "fi"), gain("b", 0.02, "eu"), gain("a", 0.01, "et")]}, Path("ladder.png"))
    assert [label.get_text() for label in drawn[0].get_yticklabels()] == ["fi", "et", "eu"]
    assert drawn[0].containers[0][0].get_xydata().tolist() == [[8, 0], [2, 2], [1, 1]]


def test_a_setting_with_one_seed_is_drawn_with_its_interval_over_the_text_and_says_so(monkeypatch):
    drawn, one_seed = [], gain("a", 0.02, "fi")._replace(over_seeds=float("nan"))
    monkeypatch.setattr(plots, "save", lambda axes, path: drawn.append(axes))
    plots.ladder({"short": [gain("a", 0.08, "fi")], "long": [one_seed]}, Path("ladder.png"))
    short, long = drawn[0].containers
    assert short.get_label() == "short" and "one seed" in long.get_label()
    assert long[2][0].get_segments()[0][:, 0].tolist() == [1, 3]


def test_a_plot_is_rewritten_only_when_its_picture_differs(tmp_path):
    path = tmp_path / "ladder.png"

    def draw(share):
        plots.ladder({"short": [gain("a", share, "fi")]}, path)
        return path.read_bytes()

    first = draw(0.08)
    Image.open(path).copy().save(path, compress_level=1)
    repacked = path.read_bytes()
    assert draw(0.08) == repacked != first
    assert draw(0.02) not in (first, repacked)
    for damaged in first[: len(first) // 2], b"no picture":
        path.write_bytes(damaged)
        assert draw(0.08) == first


def test_a_word_is_seen_once_whatever_its_case_and_punctuation():
    assert seen_once.share_seen_once(["The cat, the dog.", "A cat - ran"]) == 3 / 7
    with pytest.raises(cli.InputError, match="no words"):
        seen_once.share_seen_once(["- ."])
