"""compare.html: the verdict, and where the bits go. It is one file with no script, and it loads nothing."""

import base64
import io
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lexicon.comparison import tables
from lexicon.comparison.jobs import Job
from lexicon.run.runs import WORD_BITS
from lexicon.tokenizer import display
from lexicon.tokenizer.display import CLOSE, OPEN, Splitter
from lexicon.training.word_bits import WordBits

STYLE = Path(__file__).with_name("html.css")
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
FULL_COLOUR = 6  # bits saved or lost
TOP_WORDS, MOST_TOKENS = 10, 200  # in a list; shown of one word, which in a script without spaces is a paragraph

METHOD = """<p>Each arm had {tflops:.4g} TFLOPs and {seeds}, with {flags}. Scores are bits per character of {chars:,}
held-out characters, and lower is better. An arm is better or worse only if both of its intervals leave out zero. An
untuned arm has had no trials of its own on this text.</p>"""
ABOUT_PASSAGES = """<h2>Passages</h2>
<p>Test text as each arm splits it. Against {baseline}, a word <span class="word saves">saves bits</span> or
<span class="word loses">loses them</span>. Point at a word, or tap it, for its figures. A small label is a token that
spells no text, and a raised number counts the tokens of one character.</p>"""
DIFFERENCES = "<p>As above, each figure is this arm's less the baseline's, so a negative one is a gain.</p>"

PASSAGES, PASSAGE_WORDS, PASSAGE_CHARS = 3, 30, 300
TIMES_SEEN = {0: "never", 1: "once", 2: "2 to 9 times", 10: "10 to 99", 100: "100 to 999", 1000: "1,000 or more"}


# ---- Where an arm saves bits, word by word. Words are the text's, so any two tokenizers compare. ----


class Total(NamedTuple):
    name: str  # a word, or a kind of word
    times: int  # in the test split
    saved: float  # bits


@dataclass
class ArmBits:
    bits: np.ndarray  # of each word of the test split, as a mean over the seeds
    ids: np.ndarray  # the split's tokens, without the separators
    word: np.ndarray  # of each of those
    splitter: Splitter

    def tokens_of(self, word: int) -> list[tuple[str, int]]:
        return self.splitter.tokens(self.ids[self.word == word].tolist())


@dataclass
class Savings:
    paragraphs: list[list[str]]  # their words, with any punctuation
    words: list[str]  # all in a row, without it
    times_seen: np.ndarray  # of each, in the training text
    arms: dict[str, ArmBits]  # the baseline first

    def saved(self, name: str) -> np.ndarray:
        return next(iter(self.arms.values())).bits - self.arms[name].bits

    def by_word(self, name: str) -> list[Total]:
        """The largest gain first, and the largest loss last."""
        found = defaultdict(list)
        for word, saved in zip(self.words, self.saved(name).tolist(), strict=True):
            found[word].append(saved)
        return sorted(
            (Total(word, len(savings), sum(savings)) for word, savings in found.items()), key=lambda total: -total.saved
        )

    def by_times_seen(self, name: str) -> list[Total]:
        kinds, saved = np.digitize(self.times_seen, list(TIMES_SEEN)) - 1, self.saved(name)
        kinds[[not word for word in self.words]] = len(TIMES_SEEN)  # punctuation or spaces alone
        by_kind = {kind: saved[kinds == i] for i, kind in enumerate([*TIMES_SEEN.values(), "not a word"])}
        return [Total(kind, len(bits), float(bits.sum())) for kind, bits in by_kind.items() if len(bits)]

    def passages(self) -> list[dict[int, str]]:
        """The first words of a few paragraphs, by their places. They are evenly spaced, and not chosen by score."""
        firsts = list(accumulate(map(len, self.paragraphs), initial=0))
        long_enough = [i for i, words in enumerate(self.paragraphs) if len(" ".join(words)) >= 60]
        numbers = long_enough or list(range(len(self.paragraphs)))
        found = []
        for i in sorted({numbers[(2 * n + 1) * len(numbers) // (2 * PASSAGES)] for n in range(PASSAGES)}):
            words = self.paragraphs[i][:PASSAGE_WORDS]
            starts = accumulate(map(len, words), initial=0)
            found.append({firsts[i] + j: word for j, word in enumerate(words) if next(starts) < PASSAGE_CHARS})
        return found


def gather(planned: dict[str, list[Job]]) -> Savings:
    """From the finished runs of each arm."""
    arms = {}
    for name, jobs in planned.items():
        data = jobs[0].data
        parts = WordBits(data.splits["test"], data.streams["test"], data.tokenizer, data.splits["train"])
        bits = np.mean([np.load(job.folder / WORD_BITS, allow_pickle=False) for job in jobs], 0, dtype=float)
        ids = data.streams["test"][:]
        of_text = ids != data.tokenizer.separator
        arms[name] = ArmBits(bits, ids[of_text], parts.word[of_text], display.of_tokenizer(data.tokenizer))
    return Savings([paragraph.split(" ") for paragraph in data.splits["test"]], parts.words, parts.counts, arms)


# ---- The verdict ----


def code(name: str) -> str:
    return f"<code>{escape(name)}</code>"


def table(header: Iterable[str], rows: Iterable[Iterable[str]], kind: str = "") -> str:
    """The cells are HTML already."""
    lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return f'<div class="table {kind}"><table>' + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def sentence(name: str, row: dict[str, Any], baseline: str, score: float) -> str:
    size = f"{abs(row['difference']):.4f} bits per character ({abs(row['difference']) / score:.1%})"
    if row["verdict"] in ("better", "worse"):
        return f"{code(name)} is <b>{row['verdict']}</b> than {code(baseline)}, by {size}."
    if row["verdict"] == "identical":
        return f"{code(name)} is <b>identical</b> to {code(baseline)}."
    verdict, _, reason = row["verdict"].partition(":")
    measured = f"{code(name)} scored {size} {'under' if row['difference'] < 0 else 'over'} {code(baseline)}"
    return f"{measured}, but " + (f"that is <b>{verdict}</b>:{reason}." if reason else f"there is <b>{verdict}</b>.")


def caveat(row: dict[str, Any], baseline: dict[str, Any]) -> str:
    if row["tuned"] and baseline["tuned"]:
        return ""
    who = "The baseline is" if row["tuned"] else "It is" if baseline["tuned"] else "Both are"
    return f" {who} <b>untuned</b>."


def plots(rows: dict[str, dict[str, Any]]) -> str:
    from matplotlib.figure import Figure

    figures = [Figure((5, 3.4), layout="constrained") for _ in range(2)]
    tables.draw(rows, *(figure.subplots() for figure in figures))
    images = []
    for figure, about in zip(figures, ("Each arm's difference from the baseline", "Learning curves"), strict=True):
        figure.savefig(file := io.BytesIO(), format="png", dpi=200)
        images.append(f'<img alt="{about}" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">')
    return f'<div class="columns">{"".join(images)}</div>'


# ---- Passages ----


def split_word(arm: ArmBits, place: int, word: str) -> str:
    tokens = arm.tokens_of(place)
    if any("\ufffd" in token for token, _ in tokens):  # a user's tokenizer need not say what its tokens' bytes are
        tokens = [(word[:MOST_TOKENS], len(tokens))]
    shown = []
    for token, count in tokens[:MOST_TOKENS]:
        name = arm.splitter.name(token.removeprefix(" "))
        is_label = name.startswith(OPEN) and name.endswith(CLOSE) and name != token.removeprefix(" ")
        shown.append(f"<bdi>{escape(name[1:-1])}</bdi>" if is_label else f"<span>{escape(name)}</span>")
        shown += [f"<sup>{count}</sup>"] if count > 1 else []
    return "".join(shown) or escape(word[:MOST_TOKENS])  # with no token of its own, it is part of the next word's


def passage(words: dict[int, str], savings: Savings) -> str:
    strong = [kind for kind in map(unicodedata.bidirectional, "".join(words.values())) if kind in ("L", "R", "AL")]
    direction = "rtl" if 2 * strong.count("L") < len(strong) else "ltr"
    baseline, lines = next(iter(savings.arms.values())), []
    for name, arm in savings.arms.items():
        shown, saved = [], savings.saved(name)
        for place, word in words.items():
            figures = f"\u2068{word[:40]}\u2069: {arm.bits[place]:.1f} bits"  # isolated, in case it runs right to left
            if arm is not baseline:
                figures += f", against {baseline.bits[place]:.1f}. It {'saves' if saved[place] >= 0 else 'loses'}"
                figures += f" {abs(saved[place]):.1f}"
            figures += f". Times seen in training: {savings.times_seen[place]:,}"
            shade = f'class="word {"saves" if saved[place] >= 0 else "loses"}"'
            shade += f' style="--share:{min(abs(saved[place]) / FULL_COLOUR, 1):.2f}"'
            shown.append(
                f'<span {shade} tabindex="0" data-figures="{escape(figures)}">{split_word(arm, place, word)}</span>'
            )
        total = f"{arm.bits[list(words)].sum():.0f} bits"
        lines.append(f'<dt>{code(name)} <small>{total}</small></dt><dd dir="{direction}">{" ".join(shown)}</dd>')
    return '<dl class="passage">' + "\n".join(lines) + "</dl>"


# ---- Words ----


def word_table(title: str, totals: Sequence[Total]) -> str:
    rows = [[f"<bdi>{escape(total.name[:40])}</bdi>", f"{total.times:,}", f"{-total.saved:+.1f}"] for total in totals]
    return table([title, "times", "bits"], rows, "figures")


def words_of(name: str, savings: Savings, chars: int) -> str:
    by_word = [total for total in savings.by_word(name) if total.name]  # punctuation alone has no name
    gains = [total for total in by_word[:TOP_WORDS] if total.saved > 0]
    losses = [total for total in by_word[::-1][:TOP_WORDS] if total.saved < 0]
    rows = []
    for kind, times, saved in savings.by_times_seen(name):
        rows.append([kind, f"{times:,}", f"{-saved / times:+.2f}", f"{-saved / chars:+.4f}"])
    by_seen = table(["in training", "words", "bits each", "bits/char"], rows, "figures")
    columns = by_seen + word_table("largest gain", gains) + word_table("largest loss", losses)
    return f'<h2>Where {code(name)} saves bits</h2>\n{DIFFERENCES}\n<div class="columns">{columns}</div>'


def render(answer: dict[str, Any], savings: Savings) -> str:
    rows, (baseline, *others) = answer["arms"], answer["arms"]
    cells = [tables.cells_of(name, row) for name, row in rows.items()]
    columns = ["arm", "verdict", *(key for key in cells[0] if key not in ("arm", "verdict"))]
    chars = sum(len(word) + 1 for words in savings.paragraphs for word in words)
    score, title = fmean(rows[baseline]["bits_per_char"]), f"{', '.join(others)} against {baseline}"
    flags, n_seeds = code(" ".join(answer["flags"])), len(answer["seeds"])
    verdicts = [sentence(name, rows[name], baseline, score) + caveat(rows[name], rows[baseline]) for name in others]
    body = [
        "<h1>Does it help?</h1>",
        *(f'<p class="verdict">{verdict}</p>' for verdict in verdicts),
        METHOD.format(tflops=answer["tflops"], seeds=f"{n_seeds} seed{'s' * (n_seeds > 1)}", flags=flags, chars=chars),
        table(columns, [[escape(row[key]) for key in columns] for row in cells]),
        plots(rows),
        ABOUT_PASSAGES.format(baseline=code(baseline)),
        *(passage(words, savings) for words in savings.passages()),
        *(words_of(name, savings, chars) for name in others),
    ]
    head = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title>\n<style>\n{STYLE.read_text(encoding='utf-8')}</style>",
    ]
    return "\n".join([*head, *body, "</html>\n"])
