"""compare.py, and arms of the user's own."""

import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import tokenizers
from conftest import AWKWARD, CPU, ROOT, interrupted, write_lines

from lexicon import (
    arms,
    cli,
    compare,
    evaluate,
    optim,
    own,
    probe,
    runs,
    sample,
    stats,
    train,
    tuning,
    verdict,
)
from lexicon.own import digest

BASELINE = """
import torch
from lexicon import tokenize_words

class Wrapped:
    def __init__(self, bpe):
        self.encode, self.decode, self.tokens = bpe.encode, bpe.decode, bpe.tokens

def tokenizer(paragraphs, vocab_size):
    return Wrapped(tokenize_words.fit("bpe-trained", paragraphs, vocab_size))

def embedding(tokens, dim):
    return torch.nn.Embedding(len(tokens), dim)
"""
BYTES = """
size = 256
open("ran", "w").close()

class Bytes:
    tokens = [f"<{i}>" for i in range(size)]

    def encode(self, text):
        return [size - 1 - byte for byte in text.encode()]

    def decode(self, ids):
        return bytes(size - 1 - i for i in ids).decode(errors="replace")

def tokenizer(paragraphs, vocab_size):
    return Bytes()
"""


def arm_file(code, name="mine.py"):
    return str(write_lines(Path(name), [code]))


def test_a_file_that_restates_the_baseline_differs_by_exactly_zero_and_only_what_is_missing_is_trained(
    flags, capsys, request
):
    argv = [*flags, f"--arms=bpe-trained,{arm_file(BASELINE)}", "--seeds=2", "--jobs=2", "--out=out"]
    compare.main(argv)
    table, said = capsys.readouterr()
    answer = json.loads(Path("out/compare.json").read_text())
    mine, baseline = answer["arms"]["mine.py"], answer["arms"]["bpe-trained"]
    assert (answer["format"], answer["baseline"], mine["difference"], mine["interval"]) == (1, "bpe-trained", 0, [0, 0])
    assert mine["bits_per_char"] == baseline["bits_per_char"] and mine["flops"] == baseline["flops"]
    assert "identical (untuned)" in table and "4 runs to train, 2 at a time: about" in said
    assert Path("out/compare.pdf").read_bytes().startswith(b"%PDF") and Path("out/compare.png").stat().st_size > 9999

    started = request.getfixturevalue("in_process")
    compare.main(argv)
    assert not started and capsys.readouterr().out == table
    arm_file(BASELINE + "# edited")
    compare.main(argv)
    assert [(cfg.arm, cfg.seed) for cfg in started] == [("mine.py", 0), ("mine.py", 1)]


def test_the_table_has_paired_intervals_at_equal_flops_and_the_parts_add_up(flags, in_process):
    write_lines(Path("pairs.txt"), ["True\tThe class is called.", "False\tclass The called is."])
    names = ["bpe-trained", "best:rank=2", f"{ROOT}/examples/ngrams.py:longest=3", f"{ROOT}/examples/capitals.py"]
    rows = compare.main([*flags, f"--arms={','.join(names)}", "--seeds=2", "--worth", "--pairs=pairs.txt"])["arms"]
    budget = rows["bpe-trained"]["flops"]
    assert sorted(round(cfg.tflops * 1e12 / budget, 3) for cfg in in_process) == [1] * 8 + [2, 2, 4, 4]
    assert {cfg.rank for cfg in in_process if cfg.arm == "best"} == {2}
    for name in names[1:]:
        row = rows[name]
        paired = scipy.stats.ttest_rel(row["bits_per_char"], rows["bpe-trained"]["bits_per_char"])
        assert row["interval"] == pytest.approx(paired.confidence_interval())
        assert sum(row["by_word_seen"].values()) == pytest.approx(row["difference"], abs=1e-4)
        assert np.mean(row["text_interval"]) == pytest.approx(row["difference"], abs=1e-4)
        assert 0.9 * budget < row["flops"] <= budget and len(row["accuracy"]) == 2
    with open("runs/compare/compare.csv") as file:
        assert [(row["arm"], float(row["difference"])) for row in csv.DictReader(file)] == [
            (name, rows[name]["difference"]) for name in names
        ]


def test_tuning_gives_each_arm_the_same_trials_and_chooses_on_the_validation_split(flags, in_process, capsys):
    argv = [*flags, "--arms=bpe-trained,best", "--seeds=1", "--tune", "--steps=5", "--table_lr=0.001"]
    for name, row in compare.main(argv)["arms"].items():
        trials = [cfg for cfg in in_process if cfg.arm == name and cfg.seed == tuning.TUNING_SEED]
        assert [(cfg.table_lr, cfg.vocab) for cfg in trials] == [
            *[(0.001, 800), (0.0005, 800), (0.002, 800)],
            *[(0.002, 400), (0.002, 1600)],
        ]
        best = min(row["tuning"]["trials"], key=lambda trial: trial["valid"])
        (final,) = (cfg for cfg in in_process if cfg.arm == name and cfg.seed == 0)
        assert (final.table_lr, final.vocab) == (best["table_lr"], best["vocab"])
    out, err = capsys.readouterr()
    assert "the best table_lr of best is at the search's edge" in err and "no verdict from one seed\n" in out


@pytest.mark.parametrize(
    ("gaps", "words"),
    [([-1, -1.1], "better"), ([1, 1.1], "worse"), ([-1, -3, 1], "about 18 seeds"), ([-1, 1], "would not settle")],
)
def test_a_verdict_is_in_words(gaps, words):
    assert words in verdict.verdict(stats.estimate(gaps))


def test_worth_is_read_only_between_measured_points():
    curve = {1: 2.0, 2: 1.9, 4: 1.85}
    found = [verdict.worth_of(score, curve)["worth_in_words"] for score in (2.01, 2.0, 1.95, 1.875, 1.8)]
    assert found == ["under 1x", "1.00x", "1.41x", "2.83x", "over 4x"]


def test_the_interval_over_the_text_covers_the_truth_19_times_in_20():
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        chars = [rng.randint(500, 1500) for _ in range(40)]
        low, high = stats.over_text([n * rng.gauss(-0.03, 0.02) for n in chars], chars).bounds
        covered += low < -0.03 < high
    assert 925 < covered < 970


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("x = 1", "mine.py defines neither"),
        ("def embedding(", "mine.py: SyntaxError"),
        ("import nothing_here", "mine.py, line 1: ModuleNotFoundError"),
        ("def embedding(tokens, dim):\n    return 1 / 0", "mine.py, line 2: ZeroDivisionError"),
        ("def embedding(tokens, dim):\n    return None", "mine.py: embedding.. returned NoneType"),
        (BASELINE.replace("len(tokens)", "5"), r"mine.py: the table's shape is \[5, 32\], not \[800, 32\]"),
        ("def tokenizer(paragraphs, vocab_size):\n    return 5", "mine.py: .* lacks encode, decode, tokens"),
        (BYTES.replace("text.encode()", "text.lower().encode()"), "mine.py loses text.* comes back as"),
        (BYTES.replace("range(size)", "range(9)"), "mine.py gives an id outside"),
    ],
)
def test_a_faulty_file_gets_a_message_that_names_it_before_anything_trains(code, cause, flags, in_process):
    with pytest.raises(cli.InputError, match=cause):
        compare.main([*flags, f"--arms=bpe-trained,{arm_file(code)}"])
    assert not in_process


def test_a_run_that_fails_stops_the_comparison_with_its_cause(flags):
    with pytest.raises(cli.InputError, match=r"stopped in .*: the loss turned NaN"):
        compare.main([*flags, "--arms=free:lr=1e12,bpe-trained", "--seeds=1", "--jobs=1"])


def test_a_run_with_a_python_tokenizer_needs_its_file_named_again(flags, monkeypatch, capsys):
    argv = [*flags, f"--arm={arm_file(BYTES)}:size=300"]
    whole = train.main([*argv, "--out=whole"])
    interrupted(monkeypatch, 5, [*argv, "--out=run"])
    write_lines(Path("pairs.txt"), ["True\ta", "False\taaaa"])
    uses = [(train.main, ["--resume", "--out=run"]), (evaluate.main, ["run"]), (sample.main, ["run", "--tokens=3"])]
    for main, argv in [*uses, (probe.main, ["run", "--pairs=pairs.txt"])]:
        with monkeypatch.context() as patch, pytest.raises(cli.InputError, match=r"add --arm=mine\.py:size=300"):
            patch.setattr(own, "run_file", lambda *args: pytest.fail("ran a file that only the run names"))
            main(argv)
        main([*argv, "--arm=mine.py:size=300"])
    assert capsys.readouterr().out.count(f"bits/char {whole['bits_per_char']:.4f}\n") > 1 and whole["vocab_size"] == 301
    with pytest.raises(cli.InputError, match="not what the run began with"):
        evaluate.main(["run", "--arm=mine.py:size=301"])


def test_an_own_table_gets_the_ids_is_counted_by_torch_and_needs_no_file_afterwards(flags, capsys):
    code = """
import torch, lexicon
class LowRank(lexicon.ComputedEmbedding):
    def __init__(self, size, dim):
        super().__init__()
        self.a = torch.nn.Parameter(torch.randn(size, 4) / 10)
        self.weight = torch.nn.Parameter(torch.randn(4, dim) / 10)
    def table(self):
        return self.a @ self.weight
    def vector_parameters(self):
        return [self.a]
def embedding(tokens, dim, ids):
    assert tokens[ids[-1]] == "\\n" and len(ids) > 9999
    return LowRank(len(tokens), dim)
"""
    cfg = train.configure([*flags, f"--arm={arm_file(code)}"])
    model = arms.build_model(arms.resolve(cfg.arm), cfg, train.load_data(cfg))
    assert optim.table_flops(model.embedding) == 3 * 2 * 800 * 4 * 32
    assert [p.shape for p in optim.make_optimizers(model, cfg, CPU)[0].param_groups[0]["params"]] == [(800, 4)]
    result = train.main([*flags, "--arm=mine.py", "--out=run"])
    Path("mine.py").unlink()
    evaluate.main(["run"])
    assert capsys.readouterr().out.split()[-3] == f"{result['bits_per_char']:.4f}"


def test_an_arms_identity_has_its_settings_and_the_files_that_it_imports():
    arm_file("import helper\nrank = 1")
    seen = {digest("mine.py")}
    for text in "x = 1", "x = 2":
        arm_file(text, "helper.py")
        seen |= {digest("mine.py"), digest("mine.py:rank=2")}
    Path("mine.py").write_bytes(b"\xef\xbb\xbfimport helper\r\nrank = 1\r\n")
    assert len(seen | {digest("mine.py")}) == 5


def test_a_vocabulary_of_250000_trains(flags, data):
    shutil.copytree(data, "text")
    for name in "valid", "test":
        write_lines(Path(f"text/{name}.txt"), [name])
    argv = [f"--arm={arm_file(BYTES)}:size=250000", "--data=text", "--paras=20", "--n_embd=4", "--batch_size=1"]
    assert train.main([*flags, *argv, "--steps=1", "--cache=cache"])["vocab_size"] == 250001
    assert np.fromfile(next(Path("cache").glob("*/test_000000.bin")), "<u4", offset=1024)[0] == 249999 - ord("t")


@pytest.mark.parametrize("fault", ["", "Lowercase", "NFC", "unk"])
def test_a_tokenizer_json_is_an_arm_only_if_it_loses_nothing(fault, flags, prose, capsys):
    made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    if fault in ("Lowercase", "NFC"):
        made.normalizer = getattr(tokenizers.normalizers, fault)()
    alphabet = [] if fault == "unk" else made.pre_tokenizer.alphabet()
    special = ["<unk>", "<|endoftext|>"]
    made.train_from_iterator(
        prose, tokenizers.trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, special_tokens=special)
    )
    made.enable_truncation(4)
    made.save("tokenizer.json")
    if fault:
        with pytest.raises(cli.InputError, match=r"tokenizer\.json loses text"):
            train.main([*flags, "--arm=tokenizer.json"])
        return
    result = train.main([*flags, "--arm=tokenizer.json", "--out=run"])
    Path("tokenizer.json").unlink()
    evaluate.main(["run"])
    assert capsys.readouterr().out.split()[-3] == f"{result['bits_per_char']:.4f}"
    tokenizer = runs.load_model("run")[1]
    assert tokenizer.decode(tokenizer.encode_paragraph(AWKWARD[1])) == AWKWARD[1] + "\n"
