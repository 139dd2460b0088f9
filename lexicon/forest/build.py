"""The dictionary that a run gets: ours for English, a file, or one that is built from a source's readings."""

import hashlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import filelock
import regex

from lexicon import cli, corpus
from lexicon.files import SOURCES, digest_of
from lexicon.forest import english
from lexicon.forest.analysers import ANALYSERS, BETTER, analyse_words, version_of
from lexicon.forest.format import (
    BUNDLED,
    FORMAT,
    MAX_DEPTH,
    Forest,
    Parents,
    Spelling,
    ancestors,
    count_words,
    destination,
    entry,
    load_forest,
    save_forest,
)
from lexicon.forest.slots import slots_from_spelling
from lexicon.forest.wordlists import Reading, Readings, finder_of, read_source, sentences_of
from lexicon.morph import learn_cases

SAMPLE = 2000  # hashes of the text that a forest was built from, which its file keeps


def choose_readings(readings: Readings, counts: Counter[str]) -> dict[str, Reading]:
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
        by_reading: dict[Reading, float] = defaultdict(float)
        for reading in rivals:
            by_lemma[reading.lemma] += reading.weight
            by_reading[reading] += reading.weight
        by_rows = all(reading.weight == 1 for reading in rivals)
        weights = {lemma: by_lemma[lemma] * (use[lemma] if by_rows else 1) for lemma in by_lemma}
        best = max(weights, key=weights.__getitem__)
        chosen[form] = max((reading for reading in by_reading if reading.lemma == best), key=by_reading.__getitem__)
    return chosen


def build_for(language: str, source: str, text: Iterable[str], held_out: Iterable[str] = ()) -> Forest:
    """`text` is the training text. A treebank's sentences that stand in `held_out` are not read."""
    text = list(text) if isinstance(text, Iterator) else text  # it is read twice
    words = count_words(text)
    cases = learn_cases(words)
    spelling = Spelling(entry=partial(entry, cases=cases))
    about = {"format": FORMAT, "language": language, "source": Path(source).name, "cases": cases}
    if source in ANALYSERS:
        readings = analyse_words(language, source, words, spelling)
        about["version"] = version_of(source)
    else:
        readings = read_source(Path(source), spelling, set(map(spelling.entry, words)), held_out)
    return about | link(readings, text, words, spelling)


def link(readings: Readings, text: Iterable[str], words: Counter[str], spelling: Spelling) -> Forest:
    """The roots and the links: a reading and a slot for each form, with no cycle and no long chain."""
    counts: Counter[str] = Counter()
    for word, count in words.items():
        counts[spelling.entry(word)] += count
    chosen = choose_readings(readings, counts)
    readings.clear()
    without_slot = {form: r.lemma for form, r in chosen.items() if not r.slot and r.lemma != form}
    bare = slots_from_spelling(without_slot, text, counts, spelling)
    parent: Parents = {}
    height: Counter[str] = Counter()  # the longest chain that ends at a word
    for form in sorted(chosen, key=lambda form: (counts[form], form)):  # in a cycle, the commonest word stays a root
        lemma, slot = chosen[form].lemma, bare.get(form, chosen[form].slot)
        line = [lemma, *ancestors(lemma, parent)]
        if slot and form not in line and len(line) + height[form] <= MAX_DEPTH:
            parent[form] = [slot, lemma]
            for steps, ancestor in enumerate(line, 1):
                height[ancestor] = max(height[ancestor], height[form] + steps)
    roots = sorted({*chosen, *(lemma for _, lemma in parent.values())} - parent.keys())
    return {"roots": roots, "parent": dict(sorted(parent.items()))}


def check_source(language: str, source: str) -> str:
    """The source that a language gets. It never depends on what is installed."""
    cli.require(regex.fullmatch("[a-z]{2,3}", language), f"--language={language} must be an ISO 639-1 code, such as fi")
    if not source and language in BETTER:
        cli.hint(f"the dictionary is from simplemma; --source={BETTER[language]} also gives case, number and the like")
    known = not source or source in ANALYSERS or Path(source).is_file()
    cli.require(known, f"--source={source} is no file, and none of {', '.join(ANALYSERS)}")
    return source or "simplemma"


def find_forest(name: str, path: str = "") -> Forest:
    """The forest at `path`, or else ours of that name. v3 is built when it is first needed."""
    ours = BUNDLED if name == "v6" else destination(name)
    if not path and name == "v3" and not ours.exists():
        cli.hint(f"building {ours}")
        save_forest(english.add_derivation(load_forest(), english.download_morphynet()), ours)
    return load_forest(path or ours)


def choose_forest(name: str, splits: corpus.Splits, path: str, language: str, source: str, cache: Path) -> Forest:
    """The forest for an arm that needs `name`: the file at `path`, ours for English, or one that is built and kept."""
    cli.require(not (path and source), "give --dictionary or --source, not both")
    if path or (language == "en" and not source):
        forest = find_forest(name, path)
        refuse_leak(forest, splits, path)
        return forest
    source = check_source(language, source)
    derivation = "this arm needs derivations, which no analyser gives; give a MorphyNet file as --source"
    cli.require(name != "v3" or source not in ANALYSERS, derivation)
    code = [text for name, text in SOURCES.items() if name.startswith(("forest/", "morph"))]
    content = version_of(source) if source in ANALYSERS else hashlib.sha256(Path(source).read_bytes()).hexdigest()
    kept = cache / f"forest-{language}-{digest_of([content, code, corpus.hashes(splits)])[:16]}.json"
    with filelock.FileLock(kept.with_name(f".{kept.name}.lock")):
        if not kept.exists():
            cli.hint(f"building a dictionary from {source}")
            save_forest(build_for(language, source, splits["train"], corpus.held_out(splits)), kept)
    return load_forest(kept)


# ---- A dictionary's file may meet another corpus later, so it remembers the text that it was built from. ----


def hash_of(paragraph: str) -> str:
    return digest_of("".join(paragraph.split()))[:12]  # a treebank's rows do not keep their spaces


def sample_of(source: str, text: Iterable[str], held_out: Iterable[str]) -> list[str]:
    """The lowest hashes of what build_for has read: an analyser's paragraphs, or a treebank's sentences."""
    if source not in ANALYSERS:
        is_held_out = finder_of(held_out)
        text = (sentence for sentence, _ in sentences_of(Path(source)) if sentence and not is_held_out(sentence))
    return heapq.nsmallest(SAMPLE, set(map(hash_of, text)))


def refuse_leak(forest: Forest, splits: corpus.Splits, path: str) -> None:
    if not (sample := set(map(str, forest.get("built_from", ())))):
        return
    highest = max(sample) if len(sample) == SAMPLE else "g"  # a sample that is not full has every hash
    for split in "valid", "test":
        sampled = {digest for digest in map(hash_of, splits[split]) if digest <= highest}
        advice = "build it again with this --data, or give its source as --source"
        leaks = len(sampled & sample) > len(sampled) / 2
        cli.require(not leaks, f"{path} was built from the {split} split, and would give its words away; {advice}")
