"""compare.py, and arms of the user's own."""

import csv
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import tokenizers
from conftest import AWKWARD, CPU, ROOT, build, data_of, interrupted, result_in, write_lines

import lexicon
from lexicon import cli, compare, evaluate, files, probe, sample, train
from lexicon.comparison import jobs, stats, verdict
from lexicon.files import atomic
from lexicon.run import arms, finished, prepare, runs
from lexicon.training import arm_file, flops, optim
from lexicon.training.arm_file import digest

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


def write_arm(code, name="mine.py"):
    return str(write_lines(Path(name), [code]))


def test_a_file_that_restates_the_baseline_differs_by_exactly_zero_and_only_what_is_missing_is_trained(
    flags, capsys, request
):
    argv = [*flags, f"--arms=bpe-trained,{write_arm(BASELINE)}", "--seeds=2", "--jobs=2", "--out=out"]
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
    write_arm(BASELINE + "# edited")
    compare.main(argv)
    assert [(cfg.arm, cfg.seed) for cfg in started] == [("mine.py", 0), ("mine.py", 1)]


@pytest.mark.plots
def test_the_table_has_paired_intervals_at_equal_flops_and_the_parts_add_up(flags, in_process):
    write_lines(Path("pairs.txt"), ["True\tThe class is called.", "False\tclass The called is."])
    names = ["bpe-trained", "best:rank=2", f"{ROOT}/examples/ngrams.py:longest=3", f"{ROOT}/examples/capitals.py"]
    rows = compare.main([*flags, f"--arms={','.join(names)}", "--seeds=2", "--worth", "--pairs=pairs.txt"])["arms"]
    budget = rows["bpe-trained"]["flops"]
    assert sorted(round(cfg.budget * 1e12 / budget, 3) for cfg in in_process) == [1] * 8 + [2, 2, 4, 4]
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


@pytest.mark.parametrize(
    ("seeds", "text", "words"),
    [
        ([-1, -1.1], [-1, -1.1], "better"),
        ([1, 1.1], [1, 1.1], "worse"),
        ([-1, -1.1], [-3, 1], "unclear: the interval over the text"),
        ([1, 1.1], [3, -1], "unclear: the interval over the text"),
        ([-1, -1.1], [-1], "unclear: the interval over the text"),
        ([-1, -3, 1], [-1, -1.1], "about 18 seeds"),
        ([-1, 1], [-1, -1.1], "would not settle"),
    ],
)
def test_a_verdict_holds_over_the_seeds_and_over_the_text(seeds, text, words):
    assert words in verdict.verdict(stats.estimate(seeds), stats.estimate(text))


@pytest.mark.parametrize("freedom", [*range(1, 12), 39, 40, 999])
def test_the_t_quantile_is_scipys(freedom):
    assert stats.t_quantile(freedom) == pytest.approx(scipy.stats.t.ppf(0.975, freedom), rel=1e-10)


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
        ("x = 1", "mine.py defines none of"),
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
        compare.main([*flags, f"--arms=bpe-trained,{write_arm(code)}"])
    assert not in_process


def test_a_run_that_fails_stops_the_comparison_with_its_cause(flags):
    with pytest.raises(cli.InputError, match=r"stopped in .*: the loss turned NaN"):
        compare.main([*flags, "--arms=free:lr=1e12,bpe-trained", "--seeds=1", "--jobs=1"])


def test_a_run_with_a_python_tokenizer_needs_its_file_named_again(flags, monkeypatch, capsys):
    argv = [*flags, f"--arm={write_arm(BYTES)}:size=300"]
    whole = train.main([*argv, "--out=whole"])
    interrupted(monkeypatch, 5, [*argv, "--out=run"])
    write_lines(Path("pairs.txt"), ["True\ta", "False\taaaa"])
    uses = [(train.main, ["--resume", "--out=run"]), (evaluate.main, ["run"]), (sample.main, ["run", "--tokens=3"])]
    for main, argv in [*uses, (probe.main, ["run", "--pairs=pairs.txt"])]:
        with monkeypatch.context() as patch, pytest.raises(cli.InputError, match=r"add --arm=mine\.py:size=300"):
            patch.setattr(arm_file, "run_file", lambda *args: pytest.fail("ran a file that only the run names"))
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
    cfg = train.configure([*flags, f"--arm={write_arm(code)}"])
    model = arms.build_model(arms.resolve(cfg.arm), cfg, data_of(cfg))
    assert flops.table_flops(model.embedding) == 3 * 2 * 800 * 4 * 32
    assert [p.shape for p in optim.make_optimizers(model, cfg, CPU)["optimizer"].param_groups[0]["params"]] == [
        (800, 4)
    ]
    result = train.main([*flags, "--arm=mine.py", "--out=run"])
    Path("mine.py").unlink()
    evaluate.main(["run"])
    assert capsys.readouterr().out.split()[-3] == f"{result['bits_per_char']:.4f}"


def test_an_arms_identity_has_its_settings_and_the_files_that_it_imports():
    write_arm("import helper\nrank = 1")
    seen = {digest("mine.py")}
    for text in "x = 1", "x = 2":
        write_arm(text, "helper.py")
        seen |= {digest("mine.py"), digest("mine.py:rank=2")}
    Path("mine.py").write_bytes(b"\xef\xbb\xbfimport helper\r\nrank = 1\r\n")
    assert len(seen | {digest("mine.py")}) == 5


def test_a_vocabulary_of_250000_trains(flags, data):
    shutil.copytree(data, "text")
    for name in "valid", "test":
        write_lines(Path(f"text/{name}.txt"), [name])
    argv = [f"--arm={write_arm(BYTES)}:size=250000", "--data=text", "--paras=20", "--n_embd=4", "--batch_size=1"]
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
    tokenizer = finished.load_model("run")[1]
    assert tokenizer.decode(tokenizer.encode_paragraph(AWKWARD[1])) == AWKWARD[1] + "\n"


def quick(flags, names="bpe-trained,free"):
    return [*flags, f"--arms={names}", "--seeds=1", "--steps=2", "--jobs=1"]


def edit_source(monkeypatch, module, everywhere=True):
    sources = files.read_sources()
    edited = sources | {module: sources[module] + "# edited"}
    monkeypatch.setattr(files, "read_sources", lambda: edited)
    if everywhere:  # as for a process that starts after the edit
        monkeypatch.setattr(train, "CODE", runs.Code(train.__file__))


def test_a_result_is_not_reused_once_the_code_that_trained_it_has_changed(flags, in_process, monkeypatch):
    compare.main(quick(flags))
    for module, n_runs in ("comparison/tables", 2), ("model", 4), ("training/optim", 6):
        edit_source(monkeypatch, module)
        compare.main(quick(flags))
        assert len(in_process) == n_runs


def test_a_runs_code_is_what_it_imports():
    check = "import sys, lexicon.train; print(*[name[8:] for name in sys.modules if name.startswith('lexicon.')])"
    imported = set(subprocess.check_output([sys.executable, "-c", check], cwd=ROOT, text=True).split())
    assert {name.partition(".")[0] for name in imported} == {"train", *runs.TRAINS.split()}


@pytest.mark.parametrize("what", ["file", "helper", "text", "dictionary", "code"])
def test_an_edit_during_a_comparison_stops_it_and_leaves_no_mixture(what, flags, data, in_process, monkeypatch):
    def originals():
        shutil.copytree(data, "text", dirs_exist_ok=True)
        write_arm("import helper" + BASELINE), write_arm("", "helper.py"), write_arm('{"parent": {}}', "forest.json")

    def edit_and_start(job, environment, start=jobs.start):
        if len(in_process) == 3:
            edits[what]()
        start(job, environment)

    originals()
    argv = [*quick(flags, "affine:dictionary=forest.json,mine.py"), "--data=text", "--seeds=3"]
    with monkeypatch.context() as patch:
        edits = {
            "file": lambda: write_arm(BASELINE + "# edited"),
            "helper": lambda: write_arm("# edited", "helper.py"),
            "text": lambda: write_lines(Path("text/test.txt"), ["Other text."]),
            "dictionary": lambda: write_arm('{"parent": {"objects": ["plural", "object"]}}', "forest.json"),
            "code": lambda: edit_source(patch, "model", everywhere=False),
        }
        patch.setattr(jobs, "start", edit_and_start)
        with pytest.raises(cli.InputError, match=f"the {what.replace('helper', 'file')} of .* changed"):
            compare.main(argv)
    assert not Path("runs/compare/compare.json").exists()
    originals()
    rows = compare.main(argv)["arms"].values()
    assert len(in_process) == 7  # only the run that read something else is trained again
    for row in rows:
        read = [{k: v for k, v in result_in(folder).items() if k.endswith("sha256")} for folder in row["runs"]]
        assert read == read[:1] * 3


def test_two_arms_each_get_the_helper_beside_them():
    for size in 300, 400:
        write_arm(f"size = {size}", f"{size}/helper.py")
        write_arm("import helper\ndef embedding(tokens, dim): return helper.size", f"{size}/arm.py")
    assert [arm_file.load(f"{size}/arm.py").embedding([], 0) for size in (300, 400, 300)] == [300, 400, 300]


def test_the_table_shows_each_arms_tokens_vocabulary_and_passes(flags, in_process, capsys):
    compare.main(quick(flags, f"morph,{ROOT}/examples/ngrams.py:vocab=500"))
    header, *rows = (re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[-5:-2])
    assert header[-8:-5] == ["tokens", "vocab", "passes"]
    row = json.loads(Path("runs/compare/compare.json").read_text())["arms"]["morph"]
    n_tokens = lexicon.load(row["runs"][0])[1].vocab_size
    assert [row[-8:-6] for row in rows] == [["morph", str(n_tokens)], ["bpe-trained", "500"]]
    assert row["passes"] == 2 * 16 * 32 / row["train_tokens"]


def test_the_answer_for_other_data_is_kept(flags, in_process, capsys):
    compare.main(quick(flags))
    compare.main(quick(flags))
    first = Path("runs/compare/compare.json").read_text()
    assert not Path("runs/compare/earlier-1").exists()
    compare.main([*quick(flags), "--paras=300"])
    assert Path("runs/compare/earlier-1/compare.json").read_text() == first and "earlier-1" in capsys.readouterr().err


def test_two_writers_of_one_file_do_not_collide():
    with atomic(Path("file")) as first, atomic(Path("file")) as second:
        first.write(b"the first"), second.write(b"second")
    assert [path.read_bytes() for path in Path().iterdir()] == [b"the first"]


@pytest.mark.parametrize("arm", ["morph:rank=8", "translate:rank=8", "best-nodict:source=voikko", "a.json:vocab=999"])
def test_a_setting_that_does_nothing_is_refused(arm, flags, in_process):
    with pytest.raises(cli.InputError, match="has no effect"):
        compare.main(quick(flags, f"bpe-trained,{arm}"))
    assert not in_process


@pytest.mark.parametrize("arm", [arm for arm in arms.ARMS if not arm.startswith("proto")])
def test_the_rank_is_said_to_do_nothing_just_where_it_does_nothing(arm, forest_v3):
    models = [build(arm, [" walk", " walked"], forest_v3, f"--rank={rank}") for rank in (1, 2)]
    assert (train.size(models[0]) == train.size(models[1])) == ("rank" in arms.unused_flags(arm))


def planned(monkeypatch, *argv):
    """The jobs that a comparison would train."""
    found = []

    def stop(runner, planned):
        found.extend(planned)
        raise KeyboardInterrupt

    monkeypatch.setattr(compare, "estimate_time", lambda *args: None)
    monkeypatch.setattr(jobs.Runner, "finish", stop)
    with pytest.raises(KeyboardInterrupt):
        compare.main([*argv, "--seeds=1"])
    return found


@pytest.mark.parametrize(
    "length", [["--steps=5000", "--vocab=18000"], ["--steps=9"], ["--passes=900"], ["--tflops=400"]]
)
def test_the_baseline_is_the_run_that_train_makes_of_the_same_flags_and_all_arms_spend_as_much(
    length, data, monkeypatch
):
    def steps_and_flops(cfg, data):
        cost = flops.step_flops(arms.build_model(arms.resolve(cfg.arm), cfg, data), cfg)
        n_steps = flops.count_steps(cfg, len(data.streams["train"]), cost)
        return n_steps, n_steps * cost, cost

    argv = [f"--data={data}", "--preset=small", *length]
    baseline, *others = planned(monkeypatch, *argv, "--arms=bpe-trained,best-nodict,free:n_layer=1")
    alone, its_data = prepare.load_data(train.configure([*argv, "--arm=bpe-trained"]))
    assert (baseline.cfg.n_layer, baseline.cfg.n_embd, baseline.cfg.vocab) == (4, 64, alone.vocab)
    n_steps, total, cost = steps_and_flops(baseline.cfg, baseline.data)
    assert n_steps == steps_and_flops(alone, its_data)[0]
    for job in others:
        assert job.cfg.n_embd == 64 and steps_and_flops(job.cfg, job.data)[1] == pytest.approx(total, abs=2 * cost)


@pytest.mark.parametrize("more", ["", "--paras=300", "--steps=9", "--hold_out=end", "--lr=0.1", "--preset=cpu"])
def test_an_arm_is_tuned_only_for_the_text_and_the_settings_of_its_trials(more):
    runner = jobs.Runner(train, Path("runs"), 1)
    found = [runner.plan(["--data=demo", f"--arm={arm}", *more.split()]) for arm in ("bpe-trained", "free")]
    assert [compare.had_trials(job) for job in found] == [not more, False]


@pytest.mark.plots
def test_a_curve_ends_at_the_validation_score_and_no_name_is_a_formula(flags, in_process):
    names = ["bpe-trained", *(write_arm('BASE = "free"', f"{start}1+1.py") for start in "=+@")]
    for row in compare.main(quick(flags, ",".join(names)))["arms"].values():
        assert row["curve"][-1][1] == pytest.approx(result_in(row["runs"][0])["valid"]["bits_per_char"])
    with open("runs/compare/compare.csv") as file:
        assert [row["arm"] for row in csv.DictReader(file)] == ["bpe-trained", "'=1+1.py", "'+1+1.py", "'@1+1.py"]


FROM_MODEL = """
from model import FactoredEmbedding
def embedding(tokens, dim):
    return FactoredEmbedding.from_vocab(tokens, {}, dim, rank=8)
"""


@pytest.mark.parametrize("beside", [False, True])
def test_an_arm_may_import_model_py_from_a_clone_or_from_a_copy_beside_it(beside, flags, monkeypatch):
    monkeypatch.delitem(sys.modules, "model", raising=False)
    monkeypatch.syspath_prepend(ROOT)
    if beside:
        shutil.copy(ROOT / "model.py", "model.py")
    ours, theirs = (
        train.main([*flags, "--table_lr=0.01", "--lr=0.01", f"--arm={arm}"])
        for arm in ("best-nodict", write_arm(FROM_MODEL))
    )
    assert theirs["test"] == ours["test"]
    write_arm((ROOT / "model.py").read_text(encoding="utf-8") + "edited = True", "model.py")
    with pytest.raises(cli.InputError, match=r"a model\.py that differs from ours"):
        train.main([*flags, "--arm=mine.py"])
