"""Text <-> lemmas and operators: `talossa` is `talo` and one private-use character that stands for its slot.

This file needs only the package `regex`. To use it on its own:

    from morph import Morph
    forest = {"parent": {"walked": ["verb.past", "walk"], "jumped": ["verb.past", "jump"]}}
    morph = Morph.fit(["we walked, jumped and talk"], forest)
    assert morph.split("talked!") == "talk\\ue001!"  # a form that it has never seen
    assert morph.join("talk\\ue001!") == "talked!"

A capital is an operator too, so that `Talked` is spelled with the same ` talk` as in the middle of a sentence.

A word is split only if `join` spells it back, so join(split(text)) == text for every text. All that the two know comes
from the paragraphs that `fit` was given.
"""

import json
import math
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import regex

FORMAT = 2  # in format 1 an apostrophe ends a word, and there are no learned cases
ESCAPE, FIRST_OPERATOR, MAX_SLOTS = "\ue000", 0xE001, 1022
CAPITAL = "\ue3ff"  # `Talo` is written as this, a space and `talo`
RESERVED = r"\ue000-\ue3ff"  # the escape and the operators. Where a text has one itself, the escape is put before it
CURLY = "\u2019"  # the other apostrophe. A dictionary has the straight one
LETTERS = r"[\p{L}\p{M}][\p{L}\p{M}\u200c\u200d]*"  # with their marks and their zero-width joiners
WORD = rf"{LETTERS}(?:['{CURLY}]{LETTERS})*"
WORDS = regex.compile(WORD)
OPERATOR = regex.compile(rf"([{RESERVED}])")
LONGEST_WORD = 64
ENDING, START = 6, 3  # the letters of a lemma that a rule may look at
FORM_ENDING = 8  # the letters of a new word that an analogy may look at
SHORTEST_STEM = 3  # an analogy or a tail must leave at least this many letters of the word
TAIL_SIZES = 2, 3, 4, 5  # a tail is the letters that may follow any form, as `kin` does in `talossakin`
TAIL_SHARE = 0.35  # an ending is a tail if it follows a whole form in at least this share of its words
FOLDS = 4  # of the words that occur once: each part is hidden in turn, and read by rules from the rest
RARE = 20  # a word that the dictionary lacks is read like a new one, unless the text has it more often than this

Rules = dict[str, list[str]]  # a lemma's ending -> [the letters to cut from it, the letters to add]
Links = dict[str, tuple[str, str]]  # form -> (slot, lemma)
Cases = Mapping[str, str]  # a capital -> its small letter, where a text pairs them otherwise than Python does
USUAL: Cases = {}


class Change(NamedTuple):
    """How a lemma becomes a form: `katu` becomes `kadulla` by ("", "", "tu", "dulla")."""

    start_cut: str
    start_add: str
    end_cut: str
    end_add: str


def change_of(lemma: str, form: str) -> Change:
    """The change that keeps the longest run of the lemma's letters. One letter counts only if it is the first."""
    kept = shared_start(lemma, form)
    for size in range(min(len(lemma), len(form)), max(kept, 1), -1):
        for i in range(len(lemma) - size + 1):
            if (j := form.find(lemma[i : i + size])) >= 0:
                return Change(lemma[:i], form[:j], lemma[i + size :], form[j + size :])
    return Change("", "", lemma[kept:], form[kept:])


def shared_start(a: Sequence, b: Sequence) -> int:
    size, limit = 0, min(len(a), len(b))
    while size < limit and a[size] == b[size]:
        size += 1
    return size


def lower(word: str, cases: Cases = USUAL) -> str:
    """In lower case, a letter for a letter. Python's own makes two of `İ`."""
    for capital, small in cases.items():
        word = word.replace(capital, small)
    lowered = word.lower()
    return lowered if len(lowered) == len(word) else "".join(letter.lower()[0] for letter in word)


def upper(word: str, cases: Cases) -> str:
    for capital, small in cases.items():
        word = word.replace(small, capital)
    return word.upper()


def capitalised(word: str, cases: Cases) -> str:
    return upper(word[0], cases) + word[1:]


def recase(word: str, like: str, cases: Cases) -> str:
    """A word in the case of another. The letters that they share at the start are copied, whatever the script."""
    if lower(like, cases) == like:
        return word
    size = shared_start(word, lower(like, cases))
    rest = word[size:]
    if like.isupper() and len(like) > 1:
        rest = upper(rest, cases)
    elif size == 0 and like[0].isupper():
        rest = (capitalised(rest, cases) if cases else rest).capitalize()
    return like[:size] + rest


def learn_cases(words: Collection[str]) -> dict[str, str]:
    """Pair each capital with the small letter that starts the same words. In Turkish, that of `I` has no dot."""
    letters = set("".join(words))
    smalls = [letter for letter in letters if letter.islower()]
    options = {c: [s for s in smalls if s.upper() == c or s == lower(c)] for c in letters if c.isupper()}
    votes = Counter((word[0], s) for word in words for s in options.get(word[0], ()) if s + word[1:] in words)
    pairs = [(capital, small) for capital in options for small in options[capital]]
    usual = {(capital, small) for capital, small in pairs if (capital.lower(), small.upper()) == (small, capital)}
    chosen: dict[str, str] = {}
    for capital, small in sorted(
        pairs, key=lambda pair: (-votes[pair], len(options[pair[0]]), pair not in usual, pair)
    ):
        if capital not in chosen and small not in chosen.values():
            chosen[capital] = small
    return dict(sorted(chosen.items() - usual))


def learn_rules(examples: Iterable[tuple[str, str, str]], reach: int) -> Rules:
    """From (lemma, cut, add), the commonest change for each ending. A rule that a shorter ending implies is dropped."""
    votes: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for lemma, cut, add in examples:
        for size in range(len(cut), min(len(lemma), reach) + 1):
            votes[lemma[len(lemma) - size :]][cut, add] += 1
    rules: Rules = {}
    for ending in sorted(votes, key=len):
        implied = find_rule(rules, ending, reach)
        winner, count = votes[ending].most_common(1)[0]
        if not implied or count > votes[ending][implied[0], implied[1]]:
            rules[ending] = list(winner)
    return rules


def learn_analogies(words: Iterable[str], paradigms: Iterable[Mapping[str, str]]) -> Rules:
    """For each ending of a word, how most such words are split: `ssa` is cut, and the inessive's operator is added.

    `paradigms` has a {lemma: form} for each slot. A word that is in none of them votes to cut and add nothing.
    """
    examples = {word: (word, "", "") for word in words}
    for slot, forms in enumerate(paradigms):
        for lemma, form in forms.items():
            kept = shared_start(lemma, form)
            examples[form] = form, form[kept:], lemma[kept:] + chr(FIRST_OPERATOR + slot)
    return learn_rules(examples.values(), FORM_ENDING)


def learn_tails(words: Collection[str], forms: Collection[str]) -> list[str]:
    """The endings that often follow a whole form, in the words that are no form themselves: `kin` in `talossakin`."""
    ending_so: Counter[str] = Counter()
    after_a_form: Counter[str] = Counter()
    for word in words:
        for size in TAIL_SIZES:
            if word not in forms and len(word) - size >= SHORTEST_STEM:
                ending_so[word[-size:]] += 1
                after_a_form[word[-size:]] += word[:-size] in forms
    fewest = max(5, len(words) // 5000)
    return sorted(tail for tail, count in after_a_form.items() if count >= max(fewest, TAIL_SHARE * ending_so[tail]))


def find_rule(rules: Rules, lemma: str, reach: int) -> list[str] | None:
    """The rule for the lemma's longest known ending."""
    ending = lemma[-reach:]
    while ending and ending not in rules:
        ending = ending[1:]
    return rules.get(ending)


class Memo(dict[str, str]):
    """A function of a word, with its answers so far."""

    def __init__(self, function: Callable[[str], str], known: Mapping[str, str]) -> None:
        super().__init__(known)
        self.function = function

    def __missing__(self, word: str) -> str:
        answer = self.function(word)
        if len(self) < 2_000_000 and len(word) <= LONGEST_WORD:  # so that memory stays flat
            self[word] = answer
        return answer


@dataclass(eq=False, repr=False)
class Morph:
    """Lemmas and forms are in lower case here, and slots go by their number."""

    slots: list[str]
    end_rules: list[Rules]  # of each slot
    start_rules: list[Rules]  # the same, for lemmas that are written backwards
    irregular: list[dict[str, str]]  # of each slot: lemma -> form, where the rules would spell another
    readings: dict[str, str]  # each form of the training text -> what `split` writes for it
    lemmas: dict[str, int]  # each lemma of the training text -> how often its forms occur
    changes: list[list[Any]]  # [a change's four parts, its slot, the number of its lemmas]
    analogies: Rules  # a word's ending -> [the letters to cut, the lemma's ending and an operator to add]
    tails: list[str]
    shuffle_seed: int | None = None  # the null: each lemma has a permutation of the operators of its own
    cases: Cases = field(default_factory=dict)
    format: int = FORMAT

    def __post_init__(self) -> None:
        word = WORD if self.format > 1 else LETTERS
        self.to_split = regex.compile(rf"({word}|[{RESERVED}])")
        self.to_join = regex.compile(rf"((?:\ue3ff )?{word}[\ue001-\ue3fe]?|\ue000[{RESERVED}]|[{RESERVED}])")
        self.operators = [chr(FIRST_OPERATOR + i) for i in range(len(self.slots))]
        self.strides = [n for n in range(1, len(self.slots) + 1) if math.gcd(n, len(self.slots)) == 1]
        self.split_words = Memo(self.split_word, self.readings)
        self.joined_words = Memo(self.join_word, {written: form for form, written in self.readings.items()})

        # To run the changes backwards: what was added at the start -> cut there -> added at the end -> cut there.
        self.backwards: dict[str, Any] = {}
        for start_cut, start_add, end_cut, end_add, slot, count in self.changes:
            ends = self.backwards.setdefault(start_add, {}).setdefault(start_cut, {})
            ends.setdefault(end_add, {}).setdefault(end_cut, []).append((slot, count))
        self.longest_start = max(map(len, self.backwards), default=0)
        self.cuts_after: dict[str, list[str]] = defaultdict(list)  # a stem -> the endings that make it a lemma
        cuts = {change[2] for change in self.changes}
        for lemma in self.lemmas:
            for size in range(max(len(lemma) - ENDING, 2), len(lemma) + 1):
                if lemma[size:] in cuts:
                    self.cuts_after[lemma[:size]].append(lemma[size:])

    # ---- Splitting and joining ----

    def split(self, text: str) -> str:
        parts = self.to_split.split(text)
        parts[1::2] = map(self.split_words.__getitem__, parts[1::2])
        return "".join(parts)

    def join(self, text: str) -> str:
        """An operator that spells no word, as in a sample, is written out: `talo<verb.past>`."""
        parts = self.to_join.split(text)
        parts[1::2] = map(self.joined_words.__getitem__, parts[1::2])
        return "".join(parts)

    def split_word(self, word: str) -> str:
        if is_reserved(word):
            return ESCAPE + word
        form = lower(word, self.cases)
        if word == form:
            return self.guess(form)
        if word == capitalised(form, self.cases):
            return f"{CAPITAL} {self.split_words[form]}"
        if self.split_words[form] == form:
            return word
        # `TALOSSA`, or a capital that its small letter does not give back: the lemma keeps the word's case.
        lemma, operator, tail = OPERATOR.split(self.split_words[form])
        written = recase(lemma, word, self.cases) + operator + word[len(word) - len(tail) :]
        return written if self.join(written) == word else word

    def join_word(self, written: str) -> str:
        if written[0] == CAPITAL:
            return capitalised(self.joined_words[written[2:]], self.cases) if written[2:] else "<capital>"
        lemma, last = written[:-1], written[-1]
        if lemma == ESCAPE:
            return last
        if not 0 <= ord(last) - FIRST_OPERATOR < len(self.slots):
            return written
        lowered = lower(lemma, self.cases)
        slot = self.slot_of(lowered, last)
        form = self.spell(lowered, slot) if lemma else None
        return recase(form, lemma, self.cases) if form else f"{lemma}<{self.slots[slot]}>"

    def spell(self, lemma: str, slot: int) -> str | None:
        if lemma in self.irregular[slot]:
            return self.irregular[slot][lemma]
        end = find_rule(self.end_rules[slot], lemma, ENDING)
        start = find_rule(self.start_rules[slot], lemma[::-1], START)
        if not end or not start:
            return None
        return start[1][::-1] + lemma[len(start[0]) : len(lemma) - len(end[0])] + end[1]

    def guess(self, form: str) -> str:
        """How to write a form that the training text lacks."""
        if form in self.lemmas or len(form) > LONGEST_WORD:
            return form
        return self.from_known_lemma(form) or self.with_tail(form) or self.by_analogy(form) or form

    def from_known_lemma(self, form: str) -> str | None:
        """The likeliest known lemma and slot that spell it."""
        for _, lemma, slot in sorted(self.candidates(form), reverse=True):
            if self.spell(lemma, slot) == form:
                return lemma + self.operator_of(lemma, slot)
        return None

    def with_tail(self, word: str) -> str | None:
        """A known lemma, an operator, and a tail in plain letters."""
        for size in TAIL_SIZES:
            form, tail = word[:-size], word[-size:]
            if tail in self.tails and len(form) >= SHORTEST_STEM:
                written = self.readings.get(form) or self.from_known_lemma(form)
                if written and is_reserved(written[-1]):
                    return written + tail
        return None

    def by_analogy(self, form: str) -> str | None:
        """A new lemma, found as those of the training words with the same ending were."""
        cut, add = find_rule(self.analogies, form, FORM_ENDING) or ("", "")
        if add and len(form) - len(cut) >= SHORTEST_STEM:
            lemma, slot = form.removesuffix(cut) + add[:-1], ord(add[-1]) - FIRST_OPERATOR
            if self.spell(lemma, slot) == form and WORDS.fullmatch(lemma):  # a cut may end at an apostrophe
                return lemma + self.operator_of(lemma, slot)
        return None

    def candidates(self, form: str) -> Iterator[tuple[int, str, int]]:
        """(weight, lemma, slot) for each change that leads back from the form to a known lemma."""
        for start in range(min(self.longest_start, len(form)) + 1):
            for start_cut, ends in self.backwards.get(form[:start], {}).items():
                word = start_cut + form[start:]
                for size in range(2, len(word) + 1):
                    if cuts := ends.get(word[size:]):
                        stem = word[:size]
                        for cut in self.cuts_after.get(stem, ()):
                            for slot, count in cuts.get(cut, ()):
                                yield count * self.lemmas[stem + cut], stem + cut, slot

    def permutation(self, lemma: str) -> tuple[int, int]:
        """(stride, shift): the lemma writes slot i as operator (stride * i + shift), modulo the number of slots."""
        if self.shuffle_seed is None:
            return 1, 0
        number = zlib.crc32(f"{lemma} {self.shuffle_seed}".encode())
        return self.strides[number // len(self.slots) % len(self.strides)], number

    def operator_of(self, lemma: str, slot: int) -> str:
        stride, shift = self.permutation(lemma)
        return self.operators[(stride * slot + shift) % len(self.slots)]

    def slot_of(self, lemma: str, operator: str) -> int:
        stride, shift = self.permutation(lemma)
        return (ord(operator) - FIRST_OPERATOR - shift) * pow(stride, -1, len(self.slots)) % len(self.slots)

    # ---- Learning ----

    @classmethod
    def fit(
        cls,
        paragraphs: Iterable[str],
        forest: Mapping[str, Any],
        max_slots: int = 300,
        keep: int = 0,
        shuffle_seed: int | None = None,
        rehearse: bool = False,
    ) -> "Morph":
        """Learn how each of the commonest slots changes a lemma. The `keep` commonest words stay whole.

        With `rehearse`, a word that occurs once is split as if it were new. Else a model of the text would see the
        dictionary's reading of every rare word, and never learn to spell the new words that the rules cannot read.
        """
        if isinstance(paragraphs, str) or (forest and "parent" not in forest):
            raise ValueError('fit takes a list of paragraphs, and a forest {"parent": {"mice": ["plural", "mouse"]}}')
        words = Counter(chain.from_iterable(map(WORDS.findall, paragraphs)))
        cases = learn_cases(words)
        every_word, counts, links = read_words(words, forest, cases)
        paradigms = find_paradigms(counts, links, min(max_slots, MAX_SLOTS))
        whole = {form for form, _ in counts.most_common(keep)}

        def learn_without(hidden: set[str]) -> "Morph":
            seen = Counter({form: count for form, count in counts.items() if form not in hidden})
            of_slots = {
                slot: {lemma: form for lemma, form in forms.items() if form in seen}
                for slot, forms in paradigms.items()
            }
            its_words = [word for word in every_word if word not in hidden]
            morph = cls.from_paradigms(of_slots, seen, links, its_words, shuffle_seed, cases)
            morph.learn_readings(of_slots.values(), {form: links[form] for form in links if form in seen}, whole)
            return morph

        morph = learn_without(set())
        once = sorted(form for form, count in counts.items() if count == 1 and form not in whole)
        for fold in range(FOLDS if rehearse and paradigms else 0):
            guess = learn_without(set(once[fold::FOLDS])).guess
            for form in once[fold::FOLDS]:
                written = guess(form)
                morph.readings[form] = written if morph.join(written) == form else form
        return cls.from_json(morph.to_json())

    @classmethod
    def from_paradigms(
        cls,
        paradigms: Mapping[str, dict[str, str]],
        counts: Counter[str],
        links: Links,
        every_word: Collection[str],
        shuffle_seed: int | None,
        cases: Cases,
    ) -> "Morph":
        """With all its rules. No training form is split yet."""
        lemmas: Counter[str] = Counter()
        for form, count in counts.most_common():
            lemmas[links[form][1] if form in links else form] += count

        end_rules, start_rules, changes = [], [], []
        for slot, forms in enumerate(paradigms.values()):
            found = {lemma: change_of(lemma, form) for lemma, form in forms.items()}
            end_rules.append(learn_rules([(lemma, c.end_cut, c.end_add) for lemma, c in found.items()], ENDING))
            starts = [(lemma[::-1], c.start_cut[::-1], c.start_add[::-1]) for lemma, c in found.items()]
            start_rules.append(learn_rules(starts, START))
            for change, count in Counter(found.values()).items():
                if count > 1 or len(found) < 10:  # among many, a change of one lemma alone is an irregularity
                    changes.append([*change, slot, count])

        return cls(
            slots=list(paradigms),
            end_rules=end_rules,
            start_rules=start_rules,
            irregular=[{} for _ in paradigms],
            readings={form: form for form in counts},
            lemmas=dict(lemmas),
            changes=changes,
            analogies=learn_analogies(counts, paradigms.values()),
            tails=learn_tails(every_word, {form for forms in paradigms.values() for form in forms.values()}),
            shuffle_seed=shuffle_seed,
            cases=cases,
        )

    def learn_readings(self, paradigms: Iterable[dict[str, str]], links: Links, whole: set[str]) -> None:
        """Split the training forms, and remember those that the rules would spell otherwise."""
        for slot, forms in enumerate(paradigms):
            for lemma, form in forms.items():
                if self.spell(lemma, slot) != form:
                    self.irregular[slot][lemma] = form
                if form not in whole:
                    self.readings[form] = lemma + self.operator_of(lemma, slot)
        for form, (_, lemma) in links.items():
            if self.readings[form] == form and form not in whole:  # its slot is rare, or a commoner form has taken it
                written = self.with_tail(form)
                if written and written.startswith(lemma):
                    self.readings[form] = written

    # ---- Storing ----

    def to_json(self) -> dict[str, Any]:
        names = [stored_field.name for stored_field in fields(self) if stored_field.name != "cases" or self.format > 1]
        return {name: getattr(self, name) for name in names}

    def __reduce__(self) -> tuple:
        return Morph.from_json, (self.to_json(),)  # without the words that it has met, so that its pickle never changes

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Morph":
        if stored["format"] > FORMAT:
            raise ValueError(f"it has format {stored['format']}, from a newer release")
        return cls(
            **{
                stored_field.name: stored[stored_field.name]
                for stored_field in fields(cls)
                if stored_field.name in stored
            }
        )

    def save(self, path: str | Path) -> None:
        Path(path).write_text(json.dumps(self.to_json(), ensure_ascii=False), encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> "Morph":
        try:
            return cls.from_json(json.loads(Path(path).read_text(encoding="utf-8-sig")))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a file of Morph.save ({error!r})") from error


def is_reserved(word: str) -> bool:
    return ESCAPE <= word[0] <= CAPITAL


def find_paradigms(counts: Counter[str], links: Links, max_slots: int) -> dict[str, dict[str, str]]:
    """A {lemma: form} for each of the commonest slots. A lemma and a slot can spell only one form: the commonest."""
    slot_counts: Counter[str] = Counter()
    for form, (slot, _) in links.items():
        slot_counts[slot] += counts[form]
    paradigms: dict[str, dict[str, str]] = {slot: {} for slot, _ in slot_counts.most_common(max_slots)}
    for form, _ in counts.most_common():
        slot, lemma = links.get(form, ("", form))
        if slot in paradigms:
            paradigms[slot].setdefault(lemma, form)
    return paradigms


def read_words(words: Counter[str], forest: Mapping[str, Any], cases: Cases) -> tuple[list[str], Counter[str], Links]:
    """A text's words in lower case, the counts of those to learn from, and the dictionary's links for them.

    Where a dictionary lists its roots too, the rare words that it does not know are not learned from.
    """
    parent, roots = forest.get("parent", {}), set(forest.get("roots", ()))
    composed, decomposed = (sum(unicodedata.is_normalized(kind, word) for word in words) for kind in ("NFC", "NFD"))
    kind: Any = "NFD" if decomposed > composed else "NFC"  # a lemma is spelled as the text would spell it
    counts: Counter[str] = Counter()
    links, known = {}, set()
    for word, count in words.items():
        form = lower(word, cases)
        if len(form) > LONGEST_WORD or not is_word(form):
            continue
        counts[form] += count
        entry = unicodedata.normalize("NFC", form).replace(CURLY, "'")
        link = parent.get(entry) or parent.get(form)
        if link or not roots or entry in roots:
            known.add(form)
        if link:
            lemma = unicodedata.normalize(kind, lower(link[1], cases))
            lemma = lemma.replace("'", CURLY) if CURLY in form else lemma.replace(CURLY, "'")
            if lemma != form and len(lemma) <= LONGEST_WORD and is_word(lemma):
                links[form] = link[0], lemma
    return list(counts), Counter({form: n for form, n in counts.items() if form in known or n > RARE}), links


def is_word(text: str) -> bool:
    """Whether it is one word, in lower case."""
    return bool(WORDS.fullmatch(text)) and lower(text) == text
