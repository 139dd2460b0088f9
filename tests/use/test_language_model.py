import io
import json
import math
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import regex
import torch
from conftest import AWKWARD, CPU, ROOT, result_in, write_lines

import lexicon
from lexicon import cli, evaluate, export, sample, train
from lexicon.training import scoring
from lexicon.use import search

SMEAR = str(ROOT / "examples/smear.py")
TYPED = ["", "The", "The cl", "If the ", "a (Obj", "If the T", "IF TH", 'the "', "two\nlines, and att", "x = 12"]


@pytest.fixture(scope="module")
def lm(auto_run):
    return lexicon.LanguageModel(auto_run)


@pytest.fixture(scope="module")
def exported(auto_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "model"
    export.main([str(auto_run), f"--out={folder}"])
    return folder


def alone(lm, line):
    ids = np.array(lm.tokenizer.encode_paragraph(line))
    return scoring.total_bits(lm.model, ids, lm.tokenizer.separator, CPU)


def test_a_lines_score_is_that_of_a_text_of_this_line_alone(lm, prose):
    lines = [*prose[:60], "", *AWKWARD, " ".join(prose[:30]), ""]
    random.Random(0).shuffle(lines)
    assert max(len(lm.tokenizer.encode(line)) for line in lines) > 3 * lm.model.copy_head.memory
    assert lm.score(iter(lines)) == pytest.approx([alone(lm, line) for line in lines], rel=1e-5)
    assert lm.score([]) == [] and lm.score(["\ufeffA class \r\n"]) == lm.score(["A class"])


def test_a_repeated_name_is_cheaper_only_with_the_copy_head(lm, auto_run):
    stock = lexicon.LanguageModel(auto_run)
    stock.model.copy_head = None
    twice, once = "The Zorblatt and the Zorblatt", "The Quuxfeig and the Zorblatt"
    second = [np.subtract(*model.score([twice, twice[:20]])) for model in (lm, stock)]
    first = [np.subtract(*model.score([once, once[:20]])) for model in (lm, stock)]
    assert second[0] < 0.7 * first[0] and second[1] > 0.9 * first[1]


def lines_of(capsys, *argv):
    capsys.readouterr()
    evaluate.main([*map(str, argv), "--lines"])
    return [json.loads(line) for line in capsys.readouterr().out.split("\n")[:-1]]


def test_lines_out_line_up_with_lines_in_however_the_file_was_saved(lm, auto_run, capsys, monkeypatch):
    lines = ["A class", "", *AWKWARD, "", "=1+1"]
    monkeypatch.setattr(evaluate, "LINES_CHARS", 60)
    clean = lines_of(capsys, auto_run, f"--data={write_lines(Path('a.txt'), lines)}")
    assert [row["text"] for row in clean] == lines
    assert [row["bits"] for row in clean] == pytest.approx(lm.score(lines), abs=1e-3)
    assert clean[0]["bits_per_char"] == pytest.approx(clean[0]["bits"] / 8, abs=1e-3)
    Path("b.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert lines_of(capsys, auto_run, "--data=b.txt") == clean


def test_lines_come_from_stdin_too(lm, exported):
    command = [sys.executable, ROOT / "evaluate.py", exported, "--lines"]
    done = subprocess.run(command, input="é b\n\nA class".encode(), capture_output=True, check=True)
    bits = [json.loads(line)["bits"] for line in io.BytesIO(done.stdout)]
    assert bits == pytest.approx(lm.score(["é b", "", "A class"]), abs=1e-3)


@pytest.mark.parametrize("more", [["--copy=40"], ["--trunk=gpt2", "--copy=0"], [f"--arm={SMEAR}", "--block_size=7"]])
def test_a_token_at_a_time_gives_the_scores_probabilities(auto_flags, more, prose):
    train.main([*auto_flags, "--steps=30", "--out=run", *more])
    lm, line = lexicon.LanguageModel("run", arm=SMEAR), " ".join(prose[:7])
    ids = [lm.tokenizer.separator, *lm.tokenizer.encode_paragraph(line)]
    with torch.no_grad():
        reader, bits = lm.reader(ids[:1]), 0
        for n, token in enumerate(ids[1:], 1):
            p = reader.probabilities()[-1]
            bits -= math.log2(p[token])
            if n % 13 == 0:
                assert lm.reader(ids[:n]).probabilities()[0] == pytest.approx(p, abs=1e-5)
            reader.advance([0, token], rows=[int(n > 1)] * 2)
    assert len(ids) > 80 and bits == pytest.approx(alone(lm, line), rel=1e-5)


@torch.no_grad()
def exhaustively(lm, line, fragment):
    """Try every token after every path, from the start of the last word on, and judge each by its text alone."""
    tokenizer, found, mass = lm.tokenizer, Counter(), 0
    stem = line.rpartition(" ")[0]
    context, typed = [tokenizer.separator, *tokenizer.encode(stem)], line[len(stem) :]
    paths = [([], 1.0, "")]
    while paths:
        ids, p, before = paths.pop()
        after = lm.model.probabilities(torch.tensor([context + ids]))[0, -1].double() * p
        for token, text in enumerate(tokenizer.decode([*ids, token]) for token in range(len(after))):
            q = after[token].item()
            mass += q * (text.startswith(typed) and not before.startswith(typed))
            if ended := regex.match(rf"{regex.escape(typed)}([\p{{L}}\d]*)[^\p{{L}}\d]", text):
                found[fragment + ended[1]] += q
            elif (text.startswith(typed) or typed.startswith(text)) and q > 2e-6 and len(ids) < 12:
                paths.append(([*ids, token], q, text))
    return [(word, p / mass) for word, p in found.most_common() if word]


@pytest.mark.parametrize("arm", ["bpe-trained", "portable-best"])
def test_suggestions_are_those_of_an_exhaustive_search(auto_flags, arm, monkeypatch):
    rng, words = random.Random(0), ["ab", "aba", "abba", "abbab", "ba", "bab", "Abab", "Baab", "aab"]
    lines = [" ".join(rng.choices(words, range(9, 0, -1), k=12)) + "." for _ in range(400)]
    text = write_lines(Path("text.txt"), lines)
    train.main([*auto_flags, f"--arm={arm}", f"--data={text}", "--vocab=266", "--steps=120", "--out=run"])
    lm = lexicon.LanguageModel("run")
    for line in "ba ab a", "ab abb", "ab aba ", "aba B":
        expected = exhaustively(lm, line, line.rpartition(" ")[2])[:3]
        suggested = lm.suggest(line)
        assert suggested[0][0] == expected[0][0] and suggested[0][1] == pytest.approx(expected[0][1], rel=0.02)
        with monkeypatch.context() as patch:
            patch.setattr(search, "SLIGHT", 1e-3), patch.setattr(search, "BEAM", 300)
            clear = {word: p for word, p in expected if p > 0.01}
            assert dict(lm.suggest(line)[: len(clear)]) == pytest.approx(clear, rel=0.02)


def test_a_word_that_training_never_saw_is_spelled(lm):
    assert lm.suggest("The Zorblatt is a Zorblatt, and each Zorblatt is the Zorb", n=1)[0][0] == "Zorblatt"


def test_every_kind_of_tokens_finishes_words_and_keeps_a_prompt(kind, auto_flags):
    train.main([*auto_flags, f"--arm={'affine' if kind == 'word' else kind}", "--steps=60", "--out=run"])
    lm = lexicon.LanguageModel("run")
    for seed, typed in enumerate([*TYPED, "naïve caf", "안녕"]):
        suggested, fragment = lm.suggest(typed, n=4), regex.search(r"\w*$", typed)[0]
        words, chances = zip(*suggested, strict=True)
        assert all(regex.fullmatch(rf"{fragment}\w*", word) for word in words) and len(set(words)) == len(words)
        assert list(chances) == sorted(chances, reverse=True) and 0 < sum(chances) <= 1.0001
        assert lm.generate(typed, tokens=4, seed=seed, temperature=2).startswith(typed)
    assert "the" in dict(lm.suggest("One of th"))
    if kind in ("morph", "portable", "bpe-trained", "word", "gguf"):
        export.main(["run", "--out=model"])
        theirs = lexicon.LanguageModel("model")
        assert theirs.score(AWKWARD) == pytest.approx(lm.score(AWKWARD), rel=1e-5)
        assert dict(theirs.suggest("If the Obj")) == pytest.approx(dict(lm.suggest("If the Obj")), rel=1e-3)
        assert theirs.generate("If the obj", 30) == lm.generate("If the obj", 30)


def test_any_prompt_is_kept_and_each_suggestion_finishes_its_last_word(lm):
    rng = random.Random(0)
    parts = ["the", " ", "  ", "Cla", "SS", "(", "'", "\n", "\t", "7", "é", "e\u0301", "안", "\ue3ff", "👩", "x" * 30]
    for _ in range(60):
        prompt = "".join(rng.choices(parts, k=rng.randrange(7)))
        opening = lm.speller.opening(prompt)
        assert lm.tokenizer.decode(opening.context[1:]) + opening.typed == prompt
        assert lm.generate(prompt, tokens=3, temperature=1e-3).startswith(prompt)
        words = dict(lm.suggest(prompt))
        assert all(word.startswith(opening.fragment) and word for word in words) and sum(words.values()) < 1.0001
        assert words or not opening.fragment, prompt


def test_an_inflected_word_is_found_from_letters_that_its_lemma_lacks(auto_flags, whole_forest):
    rng = random.Random(0)
    lines = [f"The {' '.join(rng.choices(['mice', 'mouse', 'cats', 'cat', 'ran', 'run'], k=15))}" for _ in range(300)]
    train.main([*auto_flags, "--arm=lex-v6", f"--data={write_lines(Path('a.txt'), lines)}", "--steps=60", "--out=run"])
    lm = lexicon.LanguageModel("run")
    assert lm.tokenizer.encode(" mice")[-1] in lm.tokenizer.operators
    assert lm.suggest("The cat mi")[0][0] == "mice" and lm.generate("The mi", 2, temperature=0).startswith("The mice")


def test_text_goes_on_from_inside_a_word(lm, auto_run, capsys):
    assert lm.generate("The value of the attrib", tokens=3, temperature=0).startswith("The value of the attribute")
    sample.main([str(auto_run), "--prompt=The value of the attrib", "--suggest=2"])
    assert [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()] == ["attribute", "attributes"]


def test_an_export_has_a_card_and_a_copy_head_that_transformers_ignores(lm, auto_run, exported, prose, data, capsys):
    result, card = result_in(auto_run), (exported / "README.md").read_text(encoding="utf-8")
    for fact in f"{result['bits_per_char']:.4f}", f"{result['stock_bits_per_char']:.4f}", f"{result['train_chars']:,}":
        assert fact in card
    assert "--preset=auto" in card and str(data.parent) not in card and "language: " not in card
    assert not [line for line in prose if len(line) > 20 and line in card]
    shutil.copytree(exported, "model")
    exec(regex.search(r"(?s)```python\n(.*?)```", card)[1], {})
    assert capsys.readouterr().out.startswith("\n")
    evaluate.main(["model", f"--data={data / 'test.txt'}"])
    assert float(capsys.readouterr().out.split()[-3]) == pytest.approx(result["stock_bits_per_char"], abs=2e-4)
    assert lexicon.LanguageModel("model").score(prose[:9]) == pytest.approx(lm.score(prose[:9]), rel=1e-5)


def test_an_export_that_trainer_has_tuned_still_samples(exported, capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    model, tokenizer = AutoModelForCausalLM.from_pretrained(exported), AutoTokenizer.from_pretrained(exported)
    ids = tokenizer("\nA class of quokkas\n").input_ids
    arguments = TrainingArguments("tuned", max_steps=40, learning_rate=0.01, use_cpu=True, report_to=[])
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}], processing_class=tokenizer)
    trainer.train(), trainer.save_model()
    capsys.readouterr()
    sample.main(["tuned", "--prompt=A class of qu", "--temperature=0", "--tokens=9"])
    assert capsys.readouterr().out.startswith("A class of quokkas")


def test_using_a_model_imports_nothing_of_training(auto_run, exported):
    use = f"[lexicon.LanguageModel(path).suggest('a') for path in {[str(auto_run), str(exported)]}]"
    code = f"import sys, lexicon; {use}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    of_training = "optim step batches flops arm_file runs arms prepare dataset fitting forest train rustbpe pyppmd"
    ours = {part for name in loaded if name.startswith("lexicon") for part in name.split(".")}
    assert "reader" in ours and not (ours | set(loaded)) & {*of_training.split(), "transformers", "torch._dynamo"}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "copy_head.safetensors"])
def test_a_damaged_or_missing_file_is_named(exported, name):
    path = Path(shutil.copytree(exported, "model"), name)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(cli.InputError, match=name):
        lexicon.LanguageModel("model")
    path.unlink()
    if name != "copy_head.safetensors":
        with pytest.raises(cli.InputError, match=f"has no {name}"):
            lexicon.LanguageModel("model")


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("score", ["one line"], "list of lines"),
        ("score", [[None]], "NoneType"),
        ("score", [["a\nb"]], "newline"),
        ("suggest", ["a", 0], "from 1"),
        ("suggest", ["a", 1.5], "whole number"),
        ("suggest", ["a\ud800"], "half of a character"),
        ("generate", ["a", -1], "tokens"),
        ("generate", ["a", 1, math.nan], "temperature"),
    ],
)
def test_a_bad_argument_is_named(lm, method, arguments, cause):
    with pytest.raises(cli.InputError, match=cause):
        getattr(lm, method)(*arguments)
