import json
import math
import shutil
from contextlib import nullcontext
from pathlib import Path

import constriction
import numpy as np
import pytest
import torch
from conftest import AWKWARD, CPU, result_in, write_lines

from lexicon import cli, corpus, evaluate, sample, tokenize_words, train
from lexicon.corpus import readers
from lexicon.run import checkpoint, finished
from lexicon.training import scoring
from lexicon.training.word_bits import WordBits, bare


@torch.no_grad()
def next_token(model, separator, before):
    """The distribution of a token from those before it alone. When the window is full, its older half is dropped."""
    window, size = [separator, *before], model.config.block_size
    while len(window) > size:
        window = window[size // 2 :]
    return model(torch.tensor([window]))[0, -1].double().softmax(0).numpy()


def coding_model(p):
    return constriction.stream.model.Categorical(p, perfect=False)


def test_a_range_coder_needs_the_reported_bits_and_gives_back_the_text(kind, flags, data):
    result = train.main([*flags, f"--arm={'affine' if kind == 'word' else kind}", "--steps=40", "--out=run"])
    model, tokenizer, _ = finished.load_model("run")
    text = (data / "test.txt").read_bytes().decode()
    ids = [i for line in text.split("\n")[:-1] for i in tokenizer.encode_paragraph(line)]
    encoder, ideal = constriction.stream.queue.RangeEncoder(), 0
    for n, token in enumerate(ids):
        p = next_token(model, tokenizer.separator, ids[:n])
        encoder.encode(token, coding_model(p))
        ideal -= math.log2(p[token])
    compressed = encoder.get_compressed().tobytes()

    decoder, decoded = constriction.stream.queue.RangeDecoder(np.frombuffer(compressed, np.uint32).copy()), []
    while decoded.count(tokenizer.separator) < text.count("\n"):
        decoded.append(decoder.decode(coding_model(next_token(model, tokenizer.separator, decoded))))
    assert tokenizer.decode(decoded) == text
    reported = result["bits_per_char"] * len(text)
    assert -2 < 8 * len(compressed) - reported < 65  # the coder ends with up to two words of 32 bits
    assert reported == pytest.approx(ideal, abs=0.01)  # since that overhead could hide a token


@pytest.mark.parametrize("context", [1, 2, 7, 8])
def test_every_token_is_scored_once_the_first_included(context):
    for n_tokens in range(1, 40):
        windows = list(scoring.windows(n_tokens, context))
        assert [i for _, first, stop in windows for i in range(first, stop)] == list(range(n_tokens))
        assert all(stop - start <= context for start, _, stop in windows)
        assert all(first - start >= context // 2 for start, first, _ in windows[1:])


@pytest.mark.parametrize("arm", ["free", "bpe-trained"])
def test_the_denominator_is_the_text_so_a_byte_fallback_cannot_miscount(arm, flags, data):
    result, raw = train.main([*flags, f"--arm={arm}", "--steps=1"]), (data / "test.txt").read_bytes()
    assert len(raw) > len(raw.decode())
    assert result["bits_per_byte"] == result["test"]["bits"] / len(raw)
    assert result["bits_per_char"] == result["test"]["bits"] / len(raw.decode())


def test_evaluate_needs_only_the_runs_folder(flags, data, tmp_path, capsys):
    shutil.copytree(data, "text")
    result = train.main([*flags, "--data=text", "--cache=cache", "--out=run"])
    for folder in "text", "cache":
        shutil.rmtree(folder)
    shutil.move("run", "moved")
    capsys.readouterr()
    evaluate.main(["moved", f"--data={data / 'test.txt'}", "--device=cpu"])
    assert f"bits/char {result['bits_per_char']:.4f}" in capsys.readouterr().out
    evaluate.main(["moved", f"--data={write_lines(tmp_path / 'one.txt', ['é'])}"])
    assert "1 paragraphs  2 characters  3 tokens" in capsys.readouterr().out
    with pytest.raises(cli.InputError, match="empty"):
        evaluate.main(["moved", f"--data={write_lines(tmp_path / 'none.txt', [])}"])


def score_of(capsys, *argv):
    capsys.readouterr()
    evaluate.main(list(map(str, argv)))
    return float(capsys.readouterr().out.split()[-3])


def test_evaluate_never_takes_training_text_or_changed_text_for_held_out_text(flags, prose, tmp_path, capsys):
    book = write_lines(tmp_path / "book.txt", prose)
    result = train.main([*flags, "--data=book.txt", "--paras=300", "--out=run"])
    assert score_of(capsys, "run") == score_of(capsys, "run", f"--data={book}") == round(result["bits_per_char"], 4)
    evaluate.main(["run", "--split=train"])
    assert capsys.readouterr().out.startswith("300 paragraphs")
    for lines in prose[:400], [f"{i}. {line}" for i, line in enumerate(prose[:200])], prose[100:200]:
        with pytest.raises(cli.InputError, match=r"training text.*--split=all"):
            evaluate.main(["run", f"--data={write_lines(tmp_path / 'part.txt', lines)}"])
    assert score_of(capsys, "run", "--data=part.txt", "--split=all") < result["bits_per_char"]
    write_lines(book, [line + " More." for line in prose])
    with pytest.raises(cli.InputError, match="has changed"):
        evaluate.main(["run"])


def test_adapting_scores_each_stretch_before_it_learns_from_it(run):
    def bits(tokens, lr):
        return scoring.adaptive_bits(finished.load_model(run)[0], tokens, 799, lr, CPU)

    tokens = np.tile(np.random.default_rng(0).integers(799, size=64), 30)
    fixed = [scoring.total_bits(finished.load_model(run)[0], own, 799, CPU) for own in (tokens, tokens[:250])]
    assert [bits(tokens, 0), bits(tokens[:250], 0.01)] == pytest.approx(fixed, rel=1e-5)  # the second is one stretch
    assert bits(tokens, 0.01) < 0.8 * fixed[0]


@pytest.mark.parametrize("kind", ["word", "bpe-trained", "lex-v6", "portable"])
def test_each_tokens_bits_go_to_its_own_word(kind):
    seen = corpus.measure(lambda: iter(["the cat walked."] * 2 + ["the"] * 98))
    text, tokenizer = (
        corpus.measure(lambda: iter(["the quokka walked,", "cat the"])),
        tokenize_words.fit(kind, seen, 999),
    )
    ids = np.concatenate([tokenizer.encode_paragraph(paragraph) for paragraph in text])
    parts = WordBits(text, ids, tokenizer, seen)
    by_kind = [tokenizer.decode(ids[parts.seen == i].tolist()).lstrip(" ") for i in range(3)]
    assert by_kind == ["quokka", "walked,\ncat", "the the\n"]
    assert tokenizer.decode(ids[parts.block == 1].tolist()) == "cat the\n" and parts.chars == [19, 8]


def test_the_space_after_a_capitals_operator_starts_no_word():
    seen, text = (corpus.measure(lambda own=own: iter(own)) for own in (["The cat"] * 100, ["The Quokka (Emu) cat"]))
    tokenizer = tokenize_words.fit("morph", seen, 999)
    ids = np.array(tokenizer.encode_paragraph("The Quokka (Emu) cat"))
    parts = WordBits(text, ids, tokenizer, seen)
    assert [tokenizer.decode(ids[parts.seen == i].tolist()) for i in range(3)] == [" Quokka (Emu)", "", "The cat\n"]


def test_the_parts_add_up_to_the_score(run):
    result = result_in(run)
    parts, test = result["test_parts"], result["test"]
    assert [sum(parts["seen"].values()), sum(parts["block_bits"])] == pytest.approx([test["bits"]] * 2, abs=0.05)
    assert sum(parts["block_chars"]) == test["chars"]


def test_a_prompt_that_ends_in_a_space_goes_on_with_a_word(run, capsys):
    for prompt in "If the", "If the ":
        sample.main([str(run), f"--prompt={prompt}", "--temperature=0", "--tokens=5"])
    without, with_space = capsys.readouterr().out.split("If the")[1:]
    assert with_space == without and without[0] == " " != without[1]


def test_the_checkpoint_is_not_chosen_on_the_text_that_is_reported(flags, data, tmp_path, capsys):
    shutil.copytree(data, "text")
    write_lines(tmp_path / "text/valid.txt", ["\x01\x02" * 20])  # training soon makes this text less likely
    result = train.main([*flags, "--data=text", "--schedule=constant", "--steps=99", "--eval_every=5", "--patience=2"])
    best_step, _ = min(result["history"], key=lambda entry: entry[1])
    assert result["best_step"] == best_step == result["steps"] - 10
    assert result["valid"]["chars"] == result["valid"]["tokens"] == 41  # the score that chose is of valid.txt
    last = f"  seed 0 affine     best bits/char {result['bits_per_char']:.4f} @ step {best_step}\n"
    assert capsys.readouterr().out.endswith(last)
    stopped_there = train.main([*flags, "--schedule=constant", f"--steps={best_step}"])
    assert stopped_there["test"] == result["test"]


def test_a_sample_starts_with_its_prompt_and_follows_its_seed(run, capsys):
    prompt, texts = "\n".join(AWKWARD), []  # longer than the context
    for seed in 0, 0, 1:
        sample.main([str(run), f"--prompt={prompt}", f"--seed={seed}", "--tokens=20"])
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith(prompt)


def test_the_result_says_how_it_was_made(run):
    result = json.loads((run / "result.json").read_bytes())
    assert result["config"].keys() == vars(train.configure([])).keys()
    assert result["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert len(set(result["corpus_sha256"].values())) == 3 and result["hardware"]["device"] == "cpu"


@pytest.mark.parametrize("how", ["as it is", "without its corpus", "from 0.2.0"])
def test_training_text_is_refused_from_any_folder(how, flags, prose, monkeypatch, capsys):
    write_lines(Path("book.txt"), prose)
    result = train.main([*flags, "--data=book.txt", "--steps=1", "--out=runs/run"])
    if how == "from 0.2.0":
        meta, (folded,) = checkpoint.load(Path("runs/run"), "folded")
        del meta["began_in"], meta["links"]
        checkpoint.save(Path("runs/run"), meta, folded=folded)
        Path("runs/run", finished.TRAINED_ON).unlink()
    monkeypatch.chdir(write_lines(Path("other/part.txt"), prose[100:200]).parent)
    assert score_of(capsys, "../runs/run") == round(result["bits_per_char"], 4)
    if how == "without its corpus":
        Path("../book.txt").unlink()
    with pytest.raises(cli.InputError, match="stand in the run's training text"):
        evaluate.main(["../runs/run", "--data=part.txt"])


def test_a_rate_at_which_adapting_diverges_is_an_error(run):
    with pytest.raises(cli.InputError, match="--adapt_lr"):
        evaluate.main([str(run), "--adapt", "--adapt_lr=1e12"])


def test_a_word_loses_only_the_punctuation_at_its_edges_however_much_it_has():
    dashes = "-" * (readers.MAX_PARAGRAPH // 2 - 9)  # in quadratic time this would never end
    assert [bare(word) for word in (f"(a{dashes}b),", dashes, f"{dashes}a{dashes}")] == [f"a{dashes}b", "", "a"]


@pytest.mark.parametrize(
    ("of_the_run", "given", "language"),
    [([], [], None), ([], ["--language=fi"], "fi"), (["--language=ru"], [], "ru"), (["--language=en"], [], "en")],
)
def test_wikipedia_is_never_read_in_a_language_that_nobody_named(of_the_run, given, language, flags, monkeypatch):
    train.main([*flags, "--arm=free", "--steps=1", "--out=run", *of_the_run])
    asked = []
    monkeypatch.setattr(corpus, "wikipedia", lambda code, rule: asked.append(code) or {"test": lambda: iter(["Uusi."])})
    with nullcontext() if language else pytest.raises(cli.InputError, match="--language"):
        evaluate.main(["run", "--data=wikipedia", *given])
    assert asked == ([language] if language else [])
