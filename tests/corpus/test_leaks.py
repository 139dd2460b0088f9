"""Held-out text that copies the training text."""

import random
from pathlib import Path

import pytest
from conftest import SHARED, write_lines

from lexicon import cli, corpus, train
from lexicon.corpus import leaks


def sentences(seed, count, letters="abcdefghijklmnopqrstuvwxyzä"):
    rng = random.Random(seed)
    words = ["".join(random.Random(i).choices(letters, k=2 + i % 7)) for i in range(500)]
    return [" ".join(rng.choices(words, k=rng.randint(35, 50))) + "." for _ in range(count)]


def counted(train, test):
    splits = {"train": train, "valid": ["Something else altogether."], "test": test}
    return corpus.count_leaks({name: corpus.measure(lambda own=own: iter(own)) for name, own in splits.items()})["test"]


def with_another_word(line):
    words = line.split()
    return " ".join([*words[:9], "zebra", *words[10:]])


CHANGES = {
    "none": lambda line: line,
    "a number in front": lambda line: f"{len(line)}\t{line}",
    "a label and a time": lambda line: f"doc_{len(line)} {line} [12:30]",
    "capitals": str.upper,
    "punctuation and spacing": lambda line: line.replace(" ", " , "),
    "accents written apart": lambda line: line.replace("ä", "a\u0308"),
    "a word": with_another_word,
    "its end is cut off": lambda line: line[:-20],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("seed", range(3))
def test_near_copies_are_counted_and_refused_if_they_are_most(change, seed, capsys):
    trained, new = sentences(seed, 200), sentences(seed + 100, 20)
    copies = list(map(CHANGES[change], trained[::20]))
    assert counted(trained, new) == 0 and not capsys.readouterr().err
    assert counted(trained, new + copies) == 10
    assert "warning: 10 of the 30 paragraphs of the test split" in capsys.readouterr().err
    with pytest.raises(cli.InputError, match="remove the duplicates"):
        counted(trained, new[:3] + copies)


def test_short_lines_joined_lines_and_a_script_without_spaces_are_found(monkeypatch):
    monkeypatch.setattr(leaks, "BATCH", 500)
    trained, chinese = (
        sentences(0, 50),
        [line.replace(" ", "") for line in sentences(1, 50, "的一是不了人我在有他这中大来")],
    )
    copies = ["7. yes, sir", " ".join(trained[3:5]), "第" + chinese[9]]
    assert counted(["12. Yes sir!", *trained, *chinese], [*copies, "Yes, madam.", "Sir.", *sentences(2, 9)]) == 3


def test_rows_of_figures_are_copies_only_if_the_figures_are_the_same():
    assert (
        counted([f"x = {i} + {i * i}" for i in range(100, 200)], [f"x = {i} + {i * i}" for i in range(199, 209)]) == 1
    )


@pytest.mark.parametrize("line", ["{}", "{}\tNOUN"])
def test_a_word_a_line_is_refused_with_its_real_cause(line, flags, prose):
    words = write_lines(Path("words.txt"), map(line.format, " ".join(prose).split()))
    with pytest.raises(cli.InputError, match="a word or two long") as refusal:
        train.main([*flags, f"--data={words}"])
    assert "duplicates" not in str(refusal.value)


@pytest.mark.skipif(not (SHARED / "parallel").exists(), reason="needs the corpora")
@pytest.mark.parametrize("code", ["mg", "mni", "ta", "en"])
def test_the_gospels_repeat_each_other_and_still_run(code):
    splits = corpus.load(str(SHARED / "parallel" / code))
    assert 0 < corpus.count_leaks(splits)["valid"] < 0.1 * splits["valid"].paragraphs
