"""Slots from changes of spelling, for a source that gives lemmas and no features."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import regex

from lexicon import morph
from lexicon.forest.format import Spelling

MOST_SLOTS = 300  # that are made from changes of spelling
# A change's likeness to a slot is the cosine of their neighbours, and three more terms with these weights.
EDGE_WEIGHT = 0.4  # plus the cosine of their edges
SIZE_WEIGHT = 0.07  # plus the log of how much larger the slot is: a meaning in two slots costs more than the reverse
CLASH_WEIGHT = 0.7  # less the share of its lemmas that have a form in the slot already
ALIKE = 0.7  # the least likeness at which a change joins a slot
UNSEEN_COSINE = 0.55  # stands in for the cosine of the neighbours, where the text has none of a change's forms
CONTEXTS = 200  # kinds of neighbour on each side


def without_accents(word: str) -> str:
    return regex.sub(r"\p{Mn}", "", unicodedata.normalize("NFD", word))


def edges_of(form: str, change: morph.Change) -> list[str]:
    """A form's last letters if those changed, and its first if those did."""
    bare, sizes = without_accents(form), (1, 2, 3, 4)
    ends = [f"{bare[-n:]}>{n}" for n in sizes] if change.end_add or change.end_cut else []
    return ends + ([f"{n}<{bare[:n]}" for n in sizes] if change.start_add or change.start_cut else [])


def neighbours_of(row_of: dict[str, int], n_rows: int, text: Iterable[str], spelling: Spelling) -> np.ndarray:
    """How the words before and after each row's forms differ from those around any: [rows, 2 * CONTEXTS]."""
    words = regex.compile(spelling.pattern + r"|\S").findall
    paragraphs = [words(spelling.entry(paragraph)) for paragraph in islice(text, 50000)]
    counts = Counter(chain.from_iterable(paragraphs))
    common = dict(counts.most_common(100))
    kind = {word: word if word in common else without_accents(word)[-2:] for word in counts}  # or else its ending
    kinds = Counter(kind[word] for word in counts.elements())
    column = {name: i for i, (name, _) in enumerate(kinds.most_common(CONTEXTS))}
    seen: dict[tuple[int, int], float] = defaultdict(float)
    for (before, after), count in Counter(chain.from_iterable(map(pairwise, paragraphs))).items():
        for form, neighbour, side in (after, before, 0), (before, after, CONTEXTS):
            if form in row_of and kind[neighbour] in column:
                damping = counts[form] ** 0.6  # or the neighbours of one common form would drown the rest of its row
                seen[row_of[form], side + column[kind[neighbour]]] += count / damping
    table = np.zeros((n_rows, 2 * CONTEXTS), np.float32)
    for place, weight in seen.items():
        table[place] = weight
    usual = table.sum(0) / max(float(table.sum()), 1)
    return np.sqrt((table + 10 * usual) / (table.sum(1, keepdims=True) + 10)) - np.sqrt(usual)  # rare rows are near 0


class Group(NamedTuple):
    """The forms that one change of spelling makes."""

    forms: list[str]
    lemmas: list[str]
    edges: Counter[str]
    neighbours: np.ndarray
    use: float  # in the text, with a common form weighed down


class Slots:
    """For each slot, sums over the forms that are in it."""

    def __init__(self) -> None:
        self.sizes = np.zeros(MOST_SLOTS)
        self.edges: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(MOST_SLOTS))  # an edge's count in each slot
        self.edge_squares = np.zeros(MOST_SLOTS)  # the squared length of each slot's vector of edges
        self.neighbours = np.zeros((MOST_SLOTS, 2 * CONTEXTS), np.float32)
        self.of_lemma: dict[str, list[int]] = defaultdict(list)  # the slot of each of a lemma's forms

    def add(self, group: Group, slot: int, sign: int = 1) -> None:
        """With a `sign` of -1, take the forms out again."""
        self.sizes[slot] += sign * len(group.forms)
        self.neighbours[slot] += sign * group.use * group.neighbours
        for edge, count in group.edges.items():
            self.edge_squares[slot] += 2 * sign * count * self.edges[edge][slot] + count**2
            self.edges[edge][slot] += sign * count
        for lemma in group.lemmas:
            if sign > 0:
                self.of_lemma[lemma].append(slot)
            else:
                self.of_lemma[lemma].remove(slot)

    def likeness(self, group: Group) -> np.ndarray:
        products = np.sum([count * self.edges[edge] for edge, count in group.edges.items()], 0)
        edges = products / math.hypot(*group.edges.values()) / np.sqrt(self.edge_squares + 1e-9)
        neighbours = UNSEEN_COSINE
        if (length := np.linalg.norm(group.neighbours)) > 1e-4:
            lengths = np.sqrt(np.einsum("ij,ij->i", self.neighbours, self.neighbours))
            neighbours = self.neighbours @ group.neighbours / (lengths + 1e-9) / (length + 0.01)
        larger = np.log((self.sizes + 1) / len(group.forms)).clip(0)
        taken = [slot for lemma in group.lemmas for slot in set(self.of_lemma[lemma])]
        clashes = np.bincount(taken, minlength=MOST_SLOTS) / len(group.forms)
        return neighbours + EDGE_WEIGHT * edges + SIZE_WEIGHT * larger - CLASH_WEIGHT * clashes

    def choose(self, group: Group) -> int:
        """The most alike slot, or an empty one if none is alike enough."""
        likeness = np.where(self.sizes > 0, self.likeness(group), -np.inf)
        return int(self.sizes.argmin() if likeness.max() < ALIKE and self.sizes.min() == 0 else likeness.argmax())


def slots_from_spelling(
    lemma_of: dict[str, str], text: Iterable[str], counts: Counter[str], spelling: Spelling
) -> dict[str, str]:
    """A slot for each form, where the source gives no features: how its spelling differs from its lemma's.

    One meaning has several changes (-ssa, -ssä). So from the commonest down, a change joins the slot whose forms are
    most like its own. Then each chooses once more, now that the slots are full.
    """
    by_change = defaultdict(list)
    for form, lemma in sorted(lemma_of.items()):
        by_change[morph.change_of(lemma, form)].append(form)
    row_of = {form: row for row, forms in enumerate(by_change.values()) for form in forms}
    neighbours, changes = neighbours_of(row_of, len(by_change), text if by_change else [], spelling), {}
    for (change, forms), around in zip(by_change.items(), neighbours, strict=True):
        edges = Counter(edge for form in forms for edge in edges_of(form, change))
        use = sum(max(counts[form], 1) ** 0.7 for form in forms)
        changes[change] = Group(forms, [lemma_of[form] for form in forms], edges, around, use)
    order = sorted(changes, key=lambda change: -changes[change].use)

    slots, slot_of = Slots(), dict[morph.Change, int]()
    for change in order + order:
        if change in slot_of:
            slots.add(changes[change], slot_of[change], sign=-1)
        slot_of[change] = slots.choose(changes[change])
        slots.add(changes[change], slot_of[change])

    names: dict[int, str] = {}  # a slot is named after its commonest change
    for change, slot in slot_of.items():
        start = f"{change.start_cut}>{change.start_add}-" if change.start_cut or change.start_add else ""
        names.setdefault(slot, f"spelling.{start}{change.end_cut}>{change.end_add}")
    return {form: names[slot] for change, slot in slot_of.items() for form in changes[change].forms}
