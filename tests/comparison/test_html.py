"""compare.html, and the bits of each word that it shows."""

import random
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, write_lines
from lexicon.portable import JOIN

from lexicon import compare
from lexicon.comparison import html

HOSTILE = '<script>alert("x")</script> <img src=//a.invalid/b> &amp; "quoted" {braces} and so on, at some length'


class Page(HTMLParser):
    def __init__(self, path="runs/compare/compare.html"):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [own[attribute] for _, own in self.tags if attribute in own]


@pytest.fixture
def gathered(monkeypatch):
    found, gather = [], html.gather
    monkeypatch.setattr(html, "gather", lambda planned: found.append(gather(planned)) or found[-1])
    return found


@pytest.mark.plots
def test_the_words_bits_add_up_to_the_scores_whatever_the_tokens(flags, in_process, gathered):
    names = ["bpe-trained", "portable-best", "morph", "unigram", f"{ROOT}/examples/capitals.py"]
    rows = compare.main([*flags, "--steps=3", f"--arms={','.join(names)}", "--seeds=2"])["arms"]
    (found,), page = gathered, Page()
    chars = sum(len(" ".join(words)) + 1 for words in found.paragraphs)
    for name, row in rows.items():
        assert found.arms[name].bits.sum() / chars == pytest.approx(np.mean(row["bits_per_char"]))
        for totals in found.by_word(name), found.by_times_seen(name):
            assert sum(total.saved for total in totals) / chars == pytest.approx(-row["difference"], abs=1e-6)
            assert sum(total.times for total in totals) == len(found.words)
    never = found.by_times_seen("morph")[0]
    assert -never.saved / chars == pytest.approx(rows["morph"]["by_word_seen"]["never"], abs=1e-5)

    words = [word for paragraph in found.paragraphs for word in paragraph]
    for place, word in enumerate(words):  # each word has its own tokens, and no other's
        if word.isalpha() and word.islower():
            for name in "bpe-trained", "portable-best", "unigram":
                assert "".join(token for token, _ in found.arms[name].tokens_of(place)).strip(f" {JOIN}") == word
    place = next(iter(found.passages()[0]))
    bits = [found.arms[name].bits[place] for name in ("morph", "bpe-trained")]
    assert any("{:.1f} bits, against {:.1f}.".format(*bits) in figures for figures in page.values("data-figures"))
    gain = next(total for total in found.by_word("morph") if total.name)
    assert f"{gain.name}{gain.times}{-gain.saved:+.1f}" in page.text
    assert f"{-never.saved / chars:+.4f}" in page.text  # with the sign that the printed answer gives it
    assert page.text.count("Both are untuned.") == len(names) - 1


@pytest.mark.plots
def test_the_text_stays_text_and_the_page_loads_nothing(flags, prose, in_process):
    for split, lines in {"train": prose[:200], "valid": prose[200:210], "test": [HOSTILE]}.items():
        write_lines(Path("<b>text", f"{split}.txt"), lines)
    compare.main([*flags, "--data=<b>text", "--steps=1", "--seeds=1"])
    page = Page()
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    assert [source[:22] for source in page.values("src")] == ["data:image/png;base64,"] * 2
    assert re.sub("space|join", "", page.text).count(HOSTILE) == 2
    assert "--data=<b>text" in page.text and "url(" not in page.text
    assert page.values("dir") == ["ltr"] * 2


def test_a_script_that_runs_right_to_left_is_set_so(flags, in_process):
    rng = random.Random(0)
    words = ["".join(rng.choices("ابتثجحدرسعلمنهوي", k=4)) for _ in range(50)]
    write_lines(Path("text.txt"), ["OK " + " ".join(rng.choices(words, k=20)) for _ in range(100)])
    compare.main([*flags, "--data=text.txt", "--steps=1", "--seeds=1"])
    assert set(Page().values("dir")) == {"rtl"}


@pytest.mark.parametrize(
    ("verdict", "difference", "words"),
    [
        ("better", -0.1, "a is better than b, by 0.1000 bits per character (5.0%)."),
        ("worse", 0.1, "a is worse than b, by 0.1000 bits per character (5.0%)."),
        ("identical", 0, "a is identical to b."),
        ("unclear: why", -0.1, "a scored 0.1000 bits per character (5.0%) under b, but that is unclear: why."),
        ("no verdict from one seed", 0.1, "over b, but there is no verdict from one seed."),
    ],
)
def test_the_verdict_is_a_sentence(verdict, difference, words):
    assert re.sub("<.*?>", "", html.sentence("a", {"verdict": verdict, "difference": difference}, "b", 2)).endswith(
        words
    )
