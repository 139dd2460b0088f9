"""Our English: inflection from lemminflect's tables and derivation from MorphyNet, with wordfreq as evidence.

A form often has several readings: `evening` is a noun, or `even` + verb.ger. Each reading predicts the form's frequency
from the other forms of its own paradigm (`evenings` against `evened`, `evens`), and the one that accounts for most of
the form's use wins. Nothing here looks at spelling.
"""

import tempfile
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from http.client import HTTPException
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, quantiles
from typing import Any, NamedTuple

from lexicon import cli
from lexicon.forest.format import FORMAT, MAX_DEPTH, ancestors
from lexicon.forest.wordlists import Edge, read_morphynet

SLOTS = {  # part of speech -> Penn tag -> slot
    "NOUN": {"NNS": "noun.plural"},
    "VERB": {"VBD": "verb.past", "VBN": "verb.ptcp", "VBG": "verb.ger", "VBZ": "verb.3sg"},
    "ADJ": {"JJR": "adj.comp", "JJS": "adj.sup"},
    "ADV": {"RBR": "adj.comp", "RBS": "adj.sup"},
}
BASE = ""  # the slot of a lemma's own form
UNSEEN = 1e-9  # the frequency of a form that wordfreq lacks: a tenth of the rarest that it lists
COMMON = 1e-5  # paradigms this frequent set the typical share of each slot
ROUNDS = 20
MORPHYNET = (
    "https://raw.githubusercontent.com/kbatsuren/MorphyNet/378144f64df58c78db5245af19d16a511ccecf3a"
    "/eng/eng.derivational.v1.tsv"
)
MORPHYNET_POS = {"N": "NOUN", "V": "VERB", "J": "ADJ", "R": "ADV"}
MIN_EDGES = 30  # of an affix
USUAL = 0.1  # the share of an affix's edges that makes a pair of parts of speech usual for it
MAX_RATIO = 2  # a word that is used more than this many times as often as its source has a life of its own


class Inflection(NamedTuple):
    form: str
    lemma: str
    pos: str
    slot: str


# ---- Inflection ----


def read_paradigms(words: Sequence[str]) -> list[list[Inflection]]:
    """The paradigm of every lemma that lemminflect's tables give for these words. Its guesser is never called."""
    import lemminflect

    lemmas = {(lemma, pos) for w in words for pos, found in lemminflect.getAllLemmas(w).items() for lemma in found}
    paradigms: dict[tuple[str, str], dict[Inflection, None]] = defaultdict(dict)
    for lemma, pos in sorted(lemmas):
        if pos not in SLOTS or not (lemma.isalpha() and lemma.islower()):
            continue
        table = lemminflect.getAllInflections(lemma, pos)
        if pos == "VERB" and "VBG" not in table:
            table = {}  # a defective paradigm is a modal's, whose forms are words of their own
        if "VBD" in table:
            table.setdefault("VBN", table["VBD"])  # the tables leave out a participle that equals the past
        forms = [(form, slot) for tag, slot in SLOTS[pos].items() for form in table.get(tag, ())]
        forms = [(form, slot) for form, slot in forms if form != lemma and form.isalpha() and form.islower()]
        pos = "ADJ" if pos == "ADV" else pos  # they share their slots, and `well` must not vote twice for `better`
        paradigms[lemma, pos].update(
            {Inflection(form, lemma, pos, slot): None for form, slot in [(lemma, BASE), *forms]}
        )
    return [list(paradigm) for paradigm in paradigms.values()]


def typical_shares(paradigms: list[list[Inflection]], use: dict[Inflection, float]) -> dict[tuple[str, str], float]:
    """The mean share of a paradigm's use that each slot takes, over the common paradigms that inflect."""
    shares = defaultdict(list)
    for paradigm in paradigms:
        total = sum(use[r] for r in paradigm)
        if total > COMMON and len({r.form for r in paradigm}) > 1:
            for slot in {r.slot for r in paradigm}:
                shares[paradigm[0].pos, slot].append(sum(use[r] for r in paradigm if r.slot == slot) / total)
    return {key: fmean(values) for key, values in shares.items()}


def predict(paradigms: list[list[Inflection]], use: dict[Inflection, float]) -> dict[Inflection, float]:
    """Each reading's use as the other forms of its paradigm predict it. One with no other form has no prediction."""
    share, predicted = typical_shares(paradigms, use), {}
    for paradigm in paradigms:
        for r in paradigm:
            if others := [o for o in paradigm if o.form != r.form and o.slot != r.slot]:
                seen = sum(share[r.pos, slot] for slot in sorted({o.slot for o in others}))
                predicted[r] = sum(use[o] for o in others) / seen * share[r.pos, r.slot]
    return predicted


def apportion(paradigms: list[list[Inflection]], frequency: dict[str, float]) -> dict[str, dict[Inflection, float]]:
    """Split each form's frequency among its readings, in proportion to what their other forms predict.

    Use beyond the predictions goes first to the readings that have room for it, and then to those with no prediction
    (`news`, the adjective `amazing`). A slot's room is how far 95% of its unambiguous forms stay within.
    """
    readings = defaultdict(list)
    for paradigm in paradigms:
        for reading in paradigm:
            readings[reading.form].append(reading)
    use = {r: frequency.get(form, UNSEEN) / len(rivals) for form, rivals in readings.items() for r in rivals}
    for _ in range(ROUNDS):
        predicted, ratios = predict(paradigms, use), defaultdict(list)
        for paradigm in paradigms:
            if sum(use[r] for r in paradigm) > COMMON:
                for r in paradigm:
                    if r in predicted and len(readings[r.form]) == 1:
                        ratios[r.pos, r.slot].append(use[r] / predicted[r])
        ceiling = {key: quantiles(values, n=20)[-1] for key, values in ratios.items()}
        for form, rivals in readings.items():
            total = frequency.get(form, UNSEEN)
            room = {r: predicted[r] * (ceiling[r.pos, r.slot] - 1) for r in rivals if r in predicted}
            excess, spare = max(total - sum(predicted[r] for r in room), 0), sum(room.values())
            weights = {r: predicted[r] + room[r] * min(excess / spare, 1) for r in room}
            weights |= {r: max(excess - spare, 0) / (len(rivals) - len(room)) for r in rivals if r not in room}
            for r in rivals:
                use[r] = total * weights[r] / sum(weights.values())
    return {form: {r: use[r] for r in rivals} for form, rivals in readings.items()}


def commonest(use: dict[Inflection, float], field: str) -> str:
    """The value of a reading's field that has the most use. Rounded, so that every machine breaks ties alike."""
    totals: dict[str, float] = defaultdict(float)
    for reading, amount in use.items():
        totals[getattr(reading, field)] += amount
    return max(sorted(totals), key=lambda value: float(f"{totals[value]:.6g}"))


def choose_slot(use: dict[Inflection, float], predicted: dict[Inflection, float]) -> str:
    """The commonest slot. No word list tells a past from a participle that is spelled alike, so such a form counts
    as a past, unless it is commoner than its paradigm predicts, as passives make it (`published`).
    """
    slot, both = commonest(use, "slot"), [r for r in use if r.slot in ("verb.past", "verb.ptcp")]
    if len(both) == 2 and slot in ("verb.past", "verb.ptcp"):
        return "verb.ptcp" if sum(use[r] - predicted[r] for r in both) > 0 else "verb.past"
    return slot


def build() -> dict[str, Any]:
    import wordfreq

    frequency = wordfreq.get_frequency_dict("en", "large")
    paradigms = read_paradigms([word for word in frequency if word.isalpha()])
    use = apportion(paradigms, frequency)
    predicted = predict(paradigms, {r: n for rivals in use.values() for r, n in rivals.items()})
    parent: dict[str, list[str]] = {}
    for form in sorted(use):
        lemma = commonest(use[form], "lemma")
        if lemma != form and form not in ancestors(lemma, parent):
            parent[form] = [choose_slot({r: n for r, n in use[form].items() if r.lemma == lemma}, predicted), lemma]
    sources = {name: version(name) for name in ("lemminflect", "wordfreq")}
    return {"format": FORMAT, "sources": sources, "roots": sorted(use.keys() - parent.keys()), "parent": parent}


# ---- Derivation ----


def download_morphynet() -> list[Edge]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "eng.derivational.v1.tsv")
        try:
            with urllib.request.urlopen(MORPHYNET, timeout=10) as response:
                path.write_bytes(response.read())
        except (OSError, HTTPException) as error:
            advice = "run build_dictionary.py --forest=v3 --morphynet=PATH on a copy"
            raise cli.InputError(f"cannot download {MORPHYNET} ({error}); {advice}") from error
        return read_morphynet(path)


def credible(edges: Iterable[Edge], use: dict[str, float]) -> list[Edge]:
    """The edges between known words that have the parts of speech usual for their affix, and a plausible frequency.

    MorphyNet's own tags are too noisy for one edge (`teach` as a noun), so they only vote on what is usual.
    """
    import lemminflect

    edges = [e for e in edges if e.source in use and e.target in use]  # all in lower case, so names are out
    tags: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for e in edges:
        tags[e.slot][e.source_pos, e.target_pos] += 1

    def usual(e: Edge) -> bool:
        source, target = (lemminflect.getAllLemmas(word) for word in (e.source, e.target))
        patterns = [pattern for pattern, n in tags[e.slot].items() if n >= USUAL * tags[e.slot].total()]
        return any(MORPHYNET_POS.get(s) in source and MORPHYNET_POS.get(t) in target for s, t in patterns)

    return [e for e in edges if use[e.target] <= MAX_RATIO * use[e.source] and usual(e)]


def add_derivation(inflection: dict[str, Any], edges: Iterable[Edge]) -> dict[str, Any]:
    """Forest v3. No link of inflection changes, and a root with several credible sources takes the commonest."""
    import wordfreq

    parent = dict(inflection["parent"])
    use: dict[str, float] = defaultdict(float)  # of a word together with its inflected forms
    height: Counter[str] = Counter()  # the longest chain that ends at a word

    def grow(word: str) -> None:
        for steps, ancestor in enumerate(ancestors(word, parent), 1):
            height[ancestor] = max(height[ancestor], height[word] + steps)

    for word, frequency in wordfreq.get_frequency_dict("en", "large").items():
        if word.isalpha():
            grow(word)
            for owner in word, *ancestors(word, parent):
                use[owner] += frequency
    edges = credible((e for e in edges if e.target not in parent), dict(use))
    offered = Counter(slot for _, slot in {(e.target, e.slot) for e in edges})
    for e in sorted((e for e in edges if offered[e.slot] >= MIN_EDGES), key=lambda e: (-use[e.source], e)):
        line = [e.source, *ancestors(e.source, parent)]
        if e.target not in parent and e.target not in line and len(line) + height[e.target] <= MAX_DEPTH:
            parent[e.target] = [e.slot, e.source]
            grow(e.target)
    taken = Counter(slot for slot, _ in parent.values())
    parent = {w: link for w, link in sorted(parent.items()) if w in inflection["parent"] or taken[link[0]] >= MIN_EDGES}
    roots = {*inflection["roots"], *(source for _, source in parent.values())} - parent.keys()
    sources = inflection["sources"] | {"morphynet": "eng.derivational.v1"}
    return inflection | {"sources": sources, "roots": sorted(roots), "parent": parent}
