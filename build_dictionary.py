"""Build a dictionary: for any language from an analyser or a file, or the bundled English one from its own sources.

    python build_dictionary.py --language=fi --data=PATH --source=voikko --out=fi.json
    python build_dictionary.py --forest=v3

An analyser reads the words of the training split only.
"""

import hashlib
import math
import tempfile
import unicodedata
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from http.client import HTTPException
from importlib.metadata import version
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import fmean, quantiles
from typing import Any, NamedTuple

import filelock
import numpy as np
import regex

import cli
import corpus
import forests
import morph
from forests import Forest, Readings, ancestors, entry

language = "en"  # an ISO 639-1 code
source = ""  # simplemma, voikko, pymorphy3, or a UniMorph, MorphyNet or CoNLL-U file; by default ours or simplemma
data = ""  # the corpus whose training words an analyser reads: wikipedia, a file or a folder
paras = None  # use the first N training paragraphs; by default all
forest = "v6"  # our English: v6 is inflection; v3 adds derivation to the bundled v6
morphynet = ""  # v3: the path of eng.derivational.v1.tsv, which may be .gz or .xz; by default it is downloaded
out = ""  # the file to write; by default dictionary/forest_v6.json, forest_v3.json or forest_LANGUAGE.json


# ---- Analysers. Each takes a word as the text most often writes it, and gives its readings. ----

Analyser = Callable[[str], list[forests.Reading]]
BETTER = {"fi": "voikko", "ru": "pymorphy3"}  # than simplemma, since they give features. Each knows one language
SIMPLEMMA_CODES = {"bs": "hbs", "hr": "hbs", "sh": "hbs", "sr": "hbs", "no": "nb"}  # where ISO 639-1 has another
VOIKKO_PARTICLES = "seikkasana", "sidesana", "suhdesana"  # adverbs, conjunctions and adpositions
VOIKKO_FEATURES = "SIJAMUOTO NUMBER PERSON MOOD TENSE NEGATIVE COMPARISON POSSESSIVE FOCUS KYSYMYSLIITE"


def simplemma_for(language: str, words: Counter[str]) -> Analyser:
    import simplemma

    code = SIMPLEMMA_CODES.get(language, language)
    try:
        simplemma.is_known("a", lang=code)
    except ValueError as error:
        advice = "give an ISO 639-1 code such as fi, or a UniMorph, MorphyNet or CoNLL-U file as --source"
        raise cli.InputError(f"simplemma has no --language={language}; {advice}") from error

    def analyse(word: str) -> list[forests.Reading]:
        known = simplemma.is_known(word, lang=code)  # an unknown word would come back as if it were a lemma
        return [forests.Reading(simplemma.lemmatize(word, lang=code), "")] if known else []

    return analyse


def voikko_for(language: str, words: Counter[str]) -> Analyser:
    try:
        import libvoikko

        voikko = libvoikko.Voikko(language)
    except Exception as error:  # the package, the library and the dictionary each fail in their own way
        advice = "run pip install '.[voikko]', and install Debian's voikko-fi and libvoikko1"
        raise cli.InputError(f"Voikko is not installed ({type(error).__name__}); {advice}") from error

    def analyse(word: str) -> list[forests.Reading]:
        readings: dict[forests.Reading, None] = {}
        for found in voikko.analyze(word):
            features = [found[name] for name in VOIKKO_FEATURES.split() if name in found]
            features = [feature for feature in features if feature not in ("positive", "false")]  # the unmarked ones
            lemma, kind = found.get("BASEFORM", word), "verb" if "MOOD" in found else "nominal"
            if found.get("CLASS") in VOIKKO_PARTICLES and entry(lemma) == entry(word):
                return [forests.Reading(lemma, "")]  # it is used far more often than the form that it once was
            bases = regex.findall(r"\((\w+)\)", found.get("WORDBASES", ""))
            if "PARTICIPLE" in found and len(bases) == 1:  # its base form is the participle, and its base is the verb
                lemma, kind = bases[0], f"verb.{found['PARTICIPLE']}"
            readings[forests.Reading(lemma, ".".join([kind, *features]))] = None
        return list(readings)

    return analyse


def pymorphy3_for(language: str, words: Counter[str]) -> Analyser:
    try:
        import pymorphy3
    except ImportError as error:
        raise cli.InputError("pymorphy3 is not installed; run pip install '.[pymorphy3]'") from error
    analyser = pymorphy3.MorphAnalyzer(lang=language)

    def analyse(word: str) -> list[forests.Reading]:
        readings = []
        for found in analyser.parse(word):
            if found.is_known:  # the others are its guesses
                tag, lemma = found.tag, found.normal_form
                plain = lemma.replace("\u0451", "\u0435")  # it restores the dots of yo, which most texts leave out
                if words[lemma] <= words[plain]:
                    lemma = plain
                gender = None if tag.POS == "NOUN" else tag.gender  # a noun's is no inflection
                features = tag.POS, tag.case, tag.number, gender, tag.person, tag.tense, tag.mood, tag.voice
                slot = ".".join(str(feature).lower() for feature in features if feature)
                readings.append(forests.Reading(word if found.word == found.normal_form else lemma, slot, found.score))
        return readings

    return analyse


ANALYSERS = {"simplemma": simplemma_for, "voikko": voikko_for, "pymorphy3": pymorphy3_for}


def analyse_words(language: str, source: str, words: Counter[str]) -> Readings:
    if source != "simplemma":
        cli.require(BETTER.get(language) == source, f"{source} does not know --language={language}; use simplemma")
    analyse, is_word = ANALYSERS[source](language, words), regex.compile(morph.WORD).fullmatch
    found: Readings = {}
    for word, _ in words.most_common():
        if not found.get(entry(word)) and len(word) <= morph.LONGEST_WORD:
            readings = [r._replace(lemma=entry(r.lemma)) for r in analyse(unicodedata.normalize("NFC", word))]
            if readings := [reading for reading in readings if is_word(reading.lemma)]:
                found[entry(word)] = readings
    return found


# ---- From readings to a forest ----

MOST_SLOTS = 300  # that are made from changes of spelling
# A change's likeness to a slot is the cosine of their neighbours, and three more terms with these weights.
EDGE_WEIGHT = 0.4  # plus the cosine of their edges
SIZE_WEIGHT = 0.07  # plus the log of how much larger the slot is: a meaning in two slots costs more than the reverse
CLASH_WEIGHT = 0.7  # less the share of its lemmas that have a form in the slot already
ALIKE = 0.7  # the least likeness at which a change joins a slot
UNSEEN_COSINE = 0.55  # stands in for the cosine of the neighbours, where the text has none of a change's forms
CONTEXTS = 200  # kinds of neighbour on each side


def choose_readings(readings: Readings, counts: Counter[str]) -> dict[str, forests.Reading]:
    """One for each form: the one that its source weighs most, or of equals, the one whose lemma is used most."""
    use: dict[str, float] = defaultdict(float)
    for form, rivals in readings.items():
        lemmas = {reading.lemma for reading in rivals}
        for lemma in lemmas:
            use[lemma] += (counts[form] + 0.01) / len(lemmas)
    chosen = {}
    for form, rivals in readings.items():
        if len(rivals) == 1:
            chosen[form] = rivals[0]
            continue
        by_lemma: dict[str, float] = defaultdict(float)
        by_reading: dict[forests.Reading, float] = defaultdict(float)
        for reading in rivals:
            by_lemma[reading.lemma] += reading.weight
            by_reading[reading] += reading.weight
        by_rows = all(reading.weight == 1 for reading in rivals)
        weights = {lemma: by_lemma[lemma] * (use[lemma] if by_rows else 1) for lemma in by_lemma}
        best = max(weights, key=weights.__getitem__)
        chosen[form] = max((reading for reading in by_reading if reading.lemma == best), key=by_reading.__getitem__)
    return chosen


def without_accents(word: str) -> str:
    return regex.sub(r"\p{Mn}", "", unicodedata.normalize("NFD", word))


def edges_of(form: str, change: morph.Change) -> list[str]:
    """A form's last letters if those changed, and its first if those did."""
    bare, sizes = without_accents(form), (1, 2, 3, 4)
    ends = [f"{bare[-n:]}>{n}" for n in sizes] if change.end_add or change.end_cut else []
    return ends + ([f"{n}<{bare[:n]}" for n in sizes] if change.start_add or change.start_cut else [])


def neighbours_of(row_of: dict[str, int], n_rows: int, text: Iterable[str]) -> np.ndarray:
    """How the words before and after each row's forms differ from those around any: [rows, 2 * CONTEXTS]."""
    words = regex.compile(morph.WORD + r"|\S").findall
    paragraphs = [words(entry(paragraph)) for paragraph in islice(text, 50000)]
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
    usual = table.sum(0) / max(table.sum(), 1)
    return np.sqrt((table + 10 * usual) / (table.sum(1, keepdims=True) + 10)) - np.sqrt(usual)  # rare rows are near 0


class Forms(NamedTuple):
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

    def add(self, own: Forms, slot: int, sign: int = 1) -> None:
        """With a `sign` of -1, take the forms out again."""
        self.sizes[slot] += sign * len(own.forms)
        self.neighbours[slot] += sign * own.use * own.neighbours
        for edge, count in own.edges.items():
            self.edge_squares[slot] += 2 * sign * count * self.edges[edge][slot] + count**2
            self.edges[edge][slot] += sign * count
        for lemma in own.lemmas:
            if sign > 0:
                self.of_lemma[lemma].append(slot)
            else:
                self.of_lemma[lemma].remove(slot)

    def likeness(self, own: Forms) -> np.ndarray:
        products = np.sum([count * self.edges[edge] for edge, count in own.edges.items()], 0)
        edges = products / math.hypot(*own.edges.values()) / np.sqrt(self.edge_squares + 1e-9)
        neighbours = UNSEEN_COSINE
        if (length := np.linalg.norm(own.neighbours)) > 1e-4:
            lengths = np.sqrt(np.einsum("ij,ij->i", self.neighbours, self.neighbours))
            neighbours = self.neighbours @ own.neighbours / (lengths + 1e-9) / (length + 0.01)
        larger = np.log((self.sizes + 1) / len(own.forms)).clip(0)
        taken = [slot for lemma in own.lemmas for slot in set(self.of_lemma[lemma])]
        clashes = np.bincount(taken, minlength=MOST_SLOTS) / len(own.forms)
        return neighbours + EDGE_WEIGHT * edges + SIZE_WEIGHT * larger - CLASH_WEIGHT * clashes

    def choose(self, own: Forms) -> int:
        """The most alike slot, or an empty one if none is alike enough."""
        likeness = np.where(self.sizes > 0, self.likeness(own), -np.inf)
        return int(self.sizes.argmin() if likeness.max() < ALIKE and self.sizes.min() == 0 else likeness.argmax())


def slots_from_spelling(lemma_of: dict[str, str], text: Iterable[str], counts: Counter[str]) -> dict[str, str]:
    """A slot for each form, where the source gives no features: how its spelling differs from its lemma's.

    One meaning has several changes (-ssa, -ssä). So from the commonest down, a change joins the slot whose forms are
    most like its own. Then each chooses once more, now that the slots are full.
    """
    by_change = defaultdict(list)
    for form, lemma in sorted(lemma_of.items()):
        by_change[morph.change_of(lemma, form)].append(form)
    row_of = {form: row for row, forms in enumerate(by_change.values()) for form in forms}
    neighbours, changes = neighbours_of(row_of, len(by_change), text if by_change else []), {}
    for (change, forms), around in zip(by_change.items(), neighbours, strict=True):
        edges = Counter(edge for form in forms for edge in edges_of(form, change))
        use = sum(max(counts[form], 1) ** 0.7 for form in forms)
        changes[change] = Forms(forms, [lemma_of[form] for form in forms], edges, around, use)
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


def build_for(language: str, source: str, text: Iterable[str]) -> Forest:
    text = list(text) if isinstance(text, Iterator) else text  # it is read twice
    words, counts = forests.count_words(text), Counter[str]()
    for word, count in words.items():
        counts[entry(word)] += count
    readings = analyse_words(language, source, words) if source in ANALYSERS else forests.read_source(Path(source))
    chosen = choose_readings(readings, counts)
    readings.clear()
    without_slot = {form: r.lemma for form, r in chosen.items() if not r.slot and r.lemma != form}
    bare = slots_from_spelling(without_slot, text, counts)
    parent: forests.Parents = {}
    height: Counter[str] = Counter()  # the longest chain that ends at a word
    for form in sorted(chosen, key=lambda form: (counts[form], form)):  # in a cycle, the commonest word stays a root
        lemma, slot = chosen[form].lemma, bare.get(form, chosen[form].slot)
        line = [lemma, *ancestors(lemma, parent)]
        if slot and form not in line and len(line) + height[form] <= MAX_DEPTH:
            parent[form] = [slot, lemma]
            for steps, ancestor in enumerate(line, 1):
                height[ancestor] = max(height[ancestor], height[form] + steps)
    roots = sorted({*chosen, *(lemma for _, lemma in parent.values())} - parent.keys())
    about = {"format": forests.FORMAT, "language": language, "source": Path(source).name}
    return about | {"roots": roots, "parent": dict(sorted(parent.items()))}


def check_source(language: str, source: str) -> str:
    """The source that a language gets. It never depends on what is installed."""
    cli.require(regex.fullmatch("[a-z]{2,3}", language), f"--language={language} must be an ISO 639-1 code, such as fi")
    if not source and language in BETTER:
        cli.hint(f"the dictionary is from simplemma; --source={BETTER[language]} also gives case, number and the like")
    known = not source or source in ANALYSERS or Path(source).is_file()
    cli.require(known, f"--source={source} is no file, and none of {', '.join(ANALYSERS)}")
    return source or "simplemma"


# ---- Our English: inflection from lemminflect's tables, with wordfreq as evidence ----
#
# A form often has several readings: `evening` is a noun, or `even` + verb.ger. Each reading predicts the form's
# frequency from the other forms of its own paradigm (`evenings` against `evened`, `evens`), and the one that accounts
# for most of the form's use wins. Nothing here looks at spelling.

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
MIN_EDGES, MAX_DEPTH = 30, 4  # of an affix, and of a chain
USUAL = 0.1  # the share of an affix's edges that makes a pair of parts of speech usual for it
MAX_RATIO = 2  # a word that is used more than this many times as often as its source has a life of its own


class Reading(NamedTuple):
    form: str
    lemma: str
    pos: str
    slot: str


class Edge(NamedTuple):
    source: str
    target: str
    source_pos: str
    target_pos: str
    slot: str


def read_paradigms(words: Sequence[str]) -> list[list[Reading]]:
    """The paradigm of every lemma that lemminflect's tables give for these words. Its guesser is never called."""
    import lemminflect

    lemmas = {(lemma, pos) for w in words for pos, found in lemminflect.getAllLemmas(w).items() for lemma in found}
    paradigms: dict[tuple[str, str], dict[Reading, None]] = defaultdict(dict)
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
        paradigms[lemma, pos].update({Reading(form, lemma, pos, slot): None for form, slot in [(lemma, BASE), *forms]})
    return [list(paradigm) for paradigm in paradigms.values()]


def typical_shares(paradigms: list[list[Reading]], use: dict[Reading, float]) -> dict[tuple[str, str], float]:
    """The mean share of a paradigm's use that each slot takes, over the common paradigms that inflect."""
    shares = defaultdict(list)
    for paradigm in paradigms:
        total = sum(use[r] for r in paradigm)
        if total > COMMON and len({r.form for r in paradigm}) > 1:
            for slot in {r.slot for r in paradigm}:
                shares[paradigm[0].pos, slot].append(sum(use[r] for r in paradigm if r.slot == slot) / total)
    return {key: fmean(values) for key, values in shares.items()}


def predict(paradigms: list[list[Reading]], use: dict[Reading, float]) -> dict[Reading, float]:
    """Each reading's use as the other forms of its paradigm predict it. One with no other form has no prediction."""
    share, predicted = typical_shares(paradigms, use), {}
    for paradigm in paradigms:
        for r in paradigm:
            if others := [o for o in paradigm if o.form != r.form and o.slot != r.slot]:
                seen = sum(share[r.pos, slot] for slot in sorted({o.slot for o in others}))
                predicted[r] = sum(use[o] for o in others) / seen * share[r.pos, r.slot]
    return predicted


def apportion(paradigms: list[list[Reading]], frequency: dict[str, float]) -> dict[str, dict[Reading, float]]:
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


def commonest(use: dict[Reading, float], field: str) -> str:
    """The value of a reading's field that has the most use. Rounded, so that every machine breaks ties alike."""
    totals: dict[str, float] = defaultdict(float)
    for reading, amount in use.items():
        totals[getattr(reading, field)] += amount
    return max(sorted(totals), key=lambda value: float(f"{totals[value]:.6g}"))


def choose_slot(use: dict[Reading, float], predicted: dict[Reading, float]) -> str:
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
    return {"format": forests.FORMAT, "sources": sources, "roots": sorted(use.keys() - parent.keys()), "parent": parent}


# ---- Our English: derivation from MorphyNet ----


def read_morphynet(path: Path) -> list[Edge]:
    edges = []
    for number, line in enumerate(corpus.read_lines(path), 1):
        if line.strip():
            row = line.strip().split("\t")
            expected = "source, target, their parts of speech, affix, and prefix or suffix, with tabs between"
            cli.require(row[5:] in (["prefix"], ["suffix"]), f"{path}, line {number}: expected {expected}")
            edges.append(Edge(row[0], row[1], row[2], row[3], f"{row[5][:3]}.{row[4].lower()}"))
    cli.require(edges, f"{path} is empty; give --morphynet MorphyNet's eng.derivational.v1.tsv")
    return edges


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


# ---- Which dictionary ----


def find(name: str, path: str = "") -> forests.Forest:
    """The forest at `path`, or else ours of that name. v3 is built when it is first needed."""
    own = forests.BUNDLED if name == "v6" else forests.destination(name)
    if not path and name == "v3" and not own.exists():
        cli.hint(f"building {own}")
        forests.save(add_derivation(forests.load(), download_morphynet()), own)
    return forests.load(path or own)


def choose(name: str, text: corpus.Text, path: str, language: str, source: str, cache: Path) -> Forest:
    """The forest for an arm that needs `name`: the file at `path`, ours for English, or one that is built and kept."""
    cli.require(not (path and source), "give --dictionary or --source, not both")
    if path or (language == "en" and not source):
        return find(name, path)
    source = check_source(language, source)
    derivation = "this arm needs derivations, which no analyser gives; give a MorphyNet file as --source"
    cli.require(name != "v3" or source not in ANALYSERS, derivation)
    code = [Path(file).read_text(encoding="utf-8") for file in (__file__, forests.__file__, morph.__file__)]
    content = version(source) if source == "simplemma" else source
    if source not in ANALYSERS:
        content = hashlib.sha256(Path(source).read_bytes()).hexdigest()
    kept = cache / f"forest-{language}-{cli.digest([content, code, text.sha256])[:16]}.json"
    with filelock.FileLock(kept.with_name(f".{kept.name}.lock")):
        if not kept.exists():
            cli.hint(f"building a dictionary from {source}")
            forests.save(build_for(language, source, text), kept)
    return forests.load(kept)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    cli.require(cfg.forest in ("v6", "v3"), f"unknown --forest={cfg.forest}; choose v6 or v3")
    cli.require(cfg.forest == "v3" or not cfg.morphynet, "--morphynet needs --forest=v3")
    ours = cfg.language == "en" and not cfg.source
    cli.require(ours or cfg.forest == "v6", "--forest=v3 is our English; give a MorphyNet file as --source")
    text: Iterable[str] = corpus.load(cfg.data, cfg.paras, cfg.language)["train"] if cfg.data else []
    if not ours:
        source = check_source(cfg.language, cfg.source)
        cli.require(cfg.data or source not in ANALYSERS, f"{source} reads the words of a corpus; name it with --data")
        built = build_for(cfg.language, source, text)
    elif cfg.forest == "v3":
        edges = read_morphynet(Path(cfg.morphynet)) if cfg.morphynet else download_morphynet()
        built = add_derivation(forests.load(), edges)
    else:
        built = build()
    path = Path(cfg.out or forests.destination(cfg.forest if ours else cfg.language))
    forests.save(built, path)
    slots = {slot for slot, _ in built["parent"].values()}
    print(f"{path}: {len(built['roots']):,} roots, {len(built['parent']):,} linked forms, {len(slots)} slots")
    if cfg.data:
        print(forests.report_coverage(built, text, str(path)))


if __name__ == "__main__":
    cli.run(main)
