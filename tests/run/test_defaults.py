"""The vocabulary and the decay that follow the text, and --tune."""

import math
import random
from pathlib import Path

import pytest
import report
import store
from conftest import ROOT, SHARED, data_of, interrupted, result_in, write_lines

from lexicon import compare, corpus, presets, settings, train
from lexicon.comparison import pairing, tuning
from lexicon.run import arms, config, origins, prepare
from lexicon.tokenizer import baselines, fitting
from lexicon.training import flops

QUICK = ["--preset=small", "--device=cpu", "--dtype=fp32", "--n_layer=1", "--steps=3"]
FEW_WORDS = "mi", "vi"  # the New Testaments that cannot fill the rule's vocabulary


def settled(data, *flags):
    return prepare.load_data(train.configure(["--preset=small", f"--data={data}", *flags]))[0]


def for_size(chars, *flags):
    """The config for a text of so many characters, before it has tokens."""
    text = corpus.measure(lambda: iter(["a" * (chars - 1)]))
    return config.for_text(train.configure(["--preset=small", "--arm=bpe-trained", *flags]), text)


@pytest.mark.parametrize("preset", ["small", "large"])
def test_more_text_gets_more_tokens_and_a_shared_table_more_than_a_free_one(preset):
    def vocab(arm, chars):
        return for_size(chars, f"--preset={preset}", f"--arm={arm}", "--passes=2").vocab

    assert vocab("bpe-trained", 20_000) < vocab("bpe-trained", 100_000) < vocab("best-nodict", 100_000) < 3000


def test_a_small_text_has_room_for_its_alphabet_among_its_tokens():
    cfg = train.configure(["--preset=small", "--arm=bpe-trained"])
    syllables = corpus.measure(lambda: (chr(0xAC00 + i) * 19 for i in range(500)))
    assert config.for_text(cfg, syllables).vocab == for_size(10_000).vocab + 500


@pytest.mark.parametrize("chars", [10_000, 40_000, 100_000, 400_000])
def test_a_small_text_gets_the_same_run_from_any_budget_that_it_cannot_use_and_so_do_all_arms(chars):
    usual, *others = (settings.method_of(vars(for_size(chars, f"--tflops={n}"))) for n in (25, 100, 400, 9000))
    assert usual["spend"] < 25 and all(other | {"tflops": 25} == usual for other in others)
    assert {for_size(chars, f"--arm={arm}").spend for arm in arms.ARMS} == {usual["spend"]}
    assert for_size(chars, "--n_embd=128", "--tflops=900").spend > 2 * usual["spend"]
    for flag in "--tflops=0.05", "--steps=99999", "--passes=500", "--preset=cpu", "--schedule=constant":
        assert for_size(chars, flag).spend is None
    assert for_size(chars, "--spend=25").budget == 25


def test_a_small_text_gets_small_batches_at_large_too():
    assert [for_size(chars, "--preset=large").batch_tokens for chars in (100_000, 1_000_000)] == [1024, 16384]


def test_a_run_that_stops_short_says_so_and_resumes_to_the_same_end(prose, monkeypatch, capsys):
    argv = [f"--data={write_lines(Path('a.txt'), prose[:50])}", "--preset=small", "--arm=bpe-trained", "--dtype=fp32"]
    result = train.main([*argv, "--out=whole"])
    spend = result["config"]["spend"]
    assert f"this text gets {spend} of the 25 TFLOPs" in capsys.readouterr().out
    assert 0.9 * spend < result["flops"] / 1e12 <= spend < 0.1
    interrupted(monkeypatch, 5, argv)
    assert train.main([*argv, "--resume"])["test"] == result["test"]


@pytest.mark.parametrize(("chars", "tflops"), [(372_442, 3), (1_000_000, 25), (7_000_000, 100)])
def test_a_larger_text_gets_its_whole_budget_and_batch(chars, tflops):
    cfg = for_size(chars, f"--tflops={tflops}")
    assert (cfg.budget, cfg.batch_tokens) == (tflops, 2048)


def test_a_flag_beats_the_text_and_other_presets_keep_their_values(data):
    cfg = settled(data, "--arm=bpe-trained", "--vocab=700", "--weight_decay=0.01")
    assert (cfg.vocab, cfg.weight_decay, cfg.repeat_decay) == (700, 0.01, 0.013)
    cfg = settled(data, "--arm=bpe-trained", "--preset=cpu")
    assert (cfg.vocab, cfg.weight_decay, cfg.repeat_decay) == (12000, 0.1, 0)


def test_many_passes_get_fewer_tokens_however_the_length_is_given():
    def vocab(length):
        return for_size(1_000_000, length).vocab

    assert vocab("--passes=2") == vocab("--tflops=3") == vocab("--steps=500") == 5000
    assert 5000 > vocab("--tflops=12") > vocab("--tflops=25") > vocab("--passes=50") == vocab("--steps=99999") > 1000


@pytest.mark.parametrize("seed", range(5))
def test_a_bpe_stops_before_the_merges_of_words_that_are_too_rare(seed):
    rng = random.Random(seed)
    counts = {letter: rng.randint(1, 9) for letter in "abcdefghijklmnopqrstuvwxyz"}
    paragraphs = [letter * 2 for letter, n in counts.items() for _ in range(n)]  # each word is one merge
    rng.shuffle(paragraphs)
    fitted = fitting.fit("bpe-trained", paragraphs, 1000)
    for fewest in seed + 1, seed + 6:
        assert baselines.size_without_rare(fitted, paragraphs, fewest) == 257 + sum(
            n >= fewest for n in counts.values()
        )


def test_a_text_with_few_words_gets_no_tokens_for_its_rare_ones_unless_they_are_asked_for():
    words = ["aa"] * 400 + ["bb"] * 4 + ["cc"] * 3 + ["dd"] * 2 + ["ee"]
    Path("few").mkdir()
    for name, lines in ("train", words), ("valid", ["ab"]), ("test", ["ba"]):
        write_lines(Path(f"few/{name}.txt"), lines)

    def merges(*flags):
        data = data_of(train.configure(["--preset=small", "--data=few", *flags]))
        return b" ".join(data.tokenizer.pieces[256:])

    assert merges("--arm=bpe-trained") == b"aa bb" and merges("--arm=best-nodict") == b"aa bb cc dd"
    assert merges("--arm=bpe-trained", "--vocab=500") == b"aa bb cc dd ee"


@pytest.mark.skipif(not (SHARED / "parallel").exists(), reason="needs the corpora")
def test_the_stored_baselines_of_the_texts_with_few_words_have_todays_vocabulary():
    stored = [run.result for run in store.read(store.REAL) + store.read(store.REAL / "tuning", store.as_json)]
    for code in FEW_WORDS:
        names = f"{code}-bpe-trained-small-6708-tf3-", f"check-{code}-3-bpe-trained-default"
        sizes = {run["vocab_size"] for run in stored if run["name"].startswith(names)}
        assert sizes == {settled(SHARED / "parallel" / code, "--arm=bpe-trained", "--tflops=3").vocab}


def test_more_passes_and_less_text_get_more_decay(data):
    def decay(*flags):
        return settled(data, "--arm=bpe-trained", "--vocab=700", "--batch_size=2", *flags).weight_decay

    assert 0 < decay("--passes=2") < decay("--passes=40") < decay("--passes=40", "--paras=400") <= 6


def test_such_a_run_is_found_and_resumed_and_one_with_a_given_vocabulary_is_not(data, monkeypatch):
    argv = [*QUICK, f"--data={data}", "--arm=best-nodict"]
    interrupted(monkeypatch, 1, argv)
    interrupted(monkeypatch, 1, [*argv, "--vocab=400"])
    assert train.main([*argv, "--resume"])["test"] == train.main([*argv, "--out=whole"])["test"]


def test_values_from_the_text_are_part_of_an_arm_and_those_of_0_2_0_are_another_setting(data):
    for arm in "bpe-trained", "best-nodict":
        train.main([*QUICK, f"--data={data}", f"--arm={arm}", f"--out={arm}"])
    new, old = ([result_in(arm) for arm in ("bpe-trained", "best-nodict")] for _ in range(2))
    for result, vocab in zip(old, (18000, 30000), strict=True):
        result["config"] |= {"vocab": vocab, "weight_decay": 0.0, "repeat_decay": 0.013, "batch_size": 16}
        del result["config"]["chosen_by"], result["config"]["departures"]
    assert new[0]["vocab_size"] != new[1]["vocab_size"]
    assert list(report.group(new + old).values()) == [new, old]
    assert all(len(pairing.differences(runs, "best-nodict", "bpe-trained")) == 1 for runs in (new, old))


def test_todays_default_sizes_are_near_the_best_of_each_stored_grid():
    grids = {}
    for trial in (stored.result for stored in store.read(store.REAL / "tuning", store.as_json)):
        if trial["name"].startswith("check-"):
            grids.setdefault(trial["name"].rpartition("-")[0], []).append(trial)
    assert len(grids) >= 9
    for name, trials in grids.items():
        (default,) = (trial for trial in trials if trial["name"].endswith("-default"))
        cfg, sizes = origins.config_of(default["config"]), arms.sizes_of(default["arm"])
        today = for_size(default["train_chars"], f"--arm={cfg.arm}", f"--tflops={cfg.tflops}")
        passes = flops.rough_passes(cfg, default["vocab_size"], default["train_tokens"])
        if passes > presets.MANY_PASSES:  # these grids decayed the gains, and so wanted less decay than today's rule
            continue
        assert today.vocab == cfg.vocab or cfg.language in FEW_WORDS, name
        assert presets.decay_for(sizes, default["train_tokens"] / 2048, passes) == cfg.weight_decay, name
        scores = [trial["valid"]["bits_per_char"] for trial in trials]
        assert len(scores) >= 3 and default["valid"]["bits_per_char"] < min(scores) + 0.02, name


def test_the_stored_check_of_small_texts_has_todays_budgets_batches_and_decays():
    trials = [stored.result for stored in store.read(store.REAL / "tuning", store.as_json)]
    defaults = [trial for trial in trials if trial["name"].startswith("small-") and trial["name"].endswith("-default")]
    assert len(defaults) == 16
    for trial in defaults:
        cfg = origins.config_of(trial["config"])
        today = for_size(1000 * int(trial["name"].split("-")[2]), f"--arm={cfg.arm}")
        assert today.batch_size == cfg.batch_size and today.spend == pytest.approx(cfg.spend, rel=0.1), trial["name"]
        assert config.for_tokens(cfg, trial["vocab_size"], trial["train_tokens"]).weight_decay == cfg.weight_decay


def test_retuning_a_preset_regroups_no_stored_run(flags, monkeypatch):
    results = [train.main([*flags, "--steps=1", f"--arm={arm}"]) for arm in ("bpe-trained", "best-nodict")]
    results += [run.result for run in store.read(ROOT / "tests/release/0.2.0/results")]
    before = report.group(results)
    for preset in presets.TINY, presets.SMALL:
        monkeypatch.setitem(preset, "n_layer", 3)
    monkeypatch.setattr(presets, "TUNED", {})
    assert report.group(results) == before and len(before) == 2
    retuned = train.main([*flags, "--steps=1", "--arm=best-nodict"])
    assert "n_layer" in pairing.differing(results[0], retuned)


def walk(start, best):
    """--tune over a bowl whose lowest point is `best`."""
    trials, points = [], [start]
    while points:
        trials += [(point, sum(math.log2(point[key] / best[key]) ** 2 for key in best)) for point in points]
        points = tuning.next_points(trials)
    return trials


@pytest.mark.parametrize("seed", range(20))
def test_tuning_walks_on_from_an_edge_until_the_best_is_inside_or_its_trials_are_spent(seed):
    rng, start = random.Random(seed), {"table_lr": 0.03, "vocab": 16000, "weight_decay": 0.1}
    steps = {key: rng.randint(-3, 3) for key in start}
    best = {key: value * 2 ** steps[key] for key, value in start.items()}
    trials, needed = walk(start, best), 7 + sum(map(abs, steps.values()))
    assert len(trials) == min(needed, tuning.TRIALS)
    assert all(len({point[key] for point, _ in trials}) >= 3 for key in start)  # no value starves another
    assert tuning.best_of(trials) == best or needed > tuning.TRIALS


def test_tuning_stays_within_the_sizes_that_a_vocabulary_may_have():
    assert min(point["vocab"] for point, _ in walk({"vocab": 600}, {"vocab": 10})) == 257


@pytest.mark.parametrize(("steps", "tries_decay"), [(2, False), (12, True)])
def test_tuning_chooses_on_the_validation_split_and_tries_the_decay_at_many_passes(
    steps, tries_decay, flags, prose, in_process, monkeypatch, capsys
):
    monkeypatch.setattr(tuning, "TRIALS", 7)
    write_lines(Path("text.txt"), prose[:60])
    edges = 0
    argv = [*flags, "--data=text.txt", "--arms=bpe-trained,best-nodict", "--seeds=1", "--tune", f"--steps={steps}"]
    for name, row in compare.main([*argv, "--table_lr=0.0001"])["arms"].items():
        *trials, final = (cfg for cfg in in_process if cfg.arm == name)
        assert len(trials) == 7 and {cfg.seed for cfg in trials} == {tuning.TUNING_SEED} != {final.seed}
        assert (len({cfg.weight_decay for cfg in trials}) > 1) == tries_decay
        rates = [cfg.table_lr for cfg in trials]
        best = min(row["tuning"]["trials"], key=lambda trial: trial["valid"])
        assert all(vars(final)[key] == value for key, value in best.items() if key != "valid")
        assert ("table_lr" in row["tuning"]["at_edge"]) == (final.table_lr in (min(rates), max(rates)))
        edges += len(row["tuning"]["at_edge"])
    assert capsys.readouterr().err.count("is still at the search's edge") == edges
