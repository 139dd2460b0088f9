"""Other people's analysers. Each takes a word as the text most often writes it, and gives its readings."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version

import regex

from lexicon import cli, morph
from lexicon.forest.format import Spelling, entry
from lexicon.forest.wordlists import Reading, Readings

Analyser = Callable[[str], list[Reading]]
BETTER = {"fi": "voikko", "ru": "pymorphy3"}  # than simplemma, since they give features. Each knows one language
PACKAGES = {"simplemma": ["simplemma"], "voikko": ["libvoikko"], "pymorphy3": ["pymorphy3", "pymorphy3-dicts-ru"]}
NEED_NONE = "bpe-trained, best-nodict, morph-nodict or unigram"  # arms that need no dictionary
SIMPLEMMA_CODES = {"bs": "hbs", "hr": "hbs", "sh": "hbs", "sr": "hbs", "no": "nb"}  # where ISO 639-1 has another
VOIKKO_PARTICLES = "seikkasana", "sidesana", "suhdesana"  # adverbs, conjunctions and adpositions
VOIKKO_FEATURES = "SIJAMUOTO NUMBER PERSON MOOD TENSE NEGATIVE COMPARISON POSSESSIVE FOCUS KYSYMYSLIITE"


def simplemma_for(language: str, words: Counter[str]) -> Analyser:
    import simplemma

    code = SIMPLEMMA_CODES.get(language, language)
    try:
        simplemma.is_known("a", lang=code)
    except ValueError as error:
        advice = f"use an arm that needs no dictionary ({NEED_NONE}), "
        advice += "or give a UniMorph, MorphyNet or CoNLL-U file as --source"
        raise cli.InputError(f"simplemma has no --language={language}; {advice}") from error

    def analyse(word: str) -> list[Reading]:
        known = simplemma.is_known(word, lang=code)  # an unknown word would come back as if it were a lemma
        return [Reading(simplemma.lemmatize(word, lang=code), "")] if known else []

    return analyse


def voikko_for(language: str, words: Counter[str]) -> Analyser:
    try:
        import libvoikko

        voikko = libvoikko.Voikko(language)
    except Exception as error:  # the package, the library and the dictionary each fail in their own way
        advice = "run pip install '.[voikko]', and install Debian's voikko-fi and libvoikko1"
        raise cli.InputError(f"Voikko is not installed ({type(error).__name__}); {advice}") from error

    def analyse(word: str) -> list[Reading]:
        readings: dict[Reading, None] = {}
        for found in voikko.analyze(word):
            features = [found[name] for name in VOIKKO_FEATURES.split() if name in found]
            features = [feature for feature in features if feature not in ("positive", "false")]  # the unmarked ones
            lemma, kind = found.get("BASEFORM", word), "verb" if "MOOD" in found else "nominal"
            if found.get("CLASS") in VOIKKO_PARTICLES and entry(lemma) == entry(word):
                return [Reading(lemma, "")]  # it is used far more often than the form that it once was
            bases = regex.findall(r"\((\w+)\)", found.get("WORDBASES", ""))
            if "PARTICIPLE" in found and len(bases) == 1:  # its base form is the participle, and its base is the verb
                lemma, kind = bases[0], f"verb.{found['PARTICIPLE']}"
            readings[Reading(lemma, ".".join([kind, *features]))] = None
        return list(readings)

    return analyse


def pymorphy3_for(language: str, words: Counter[str]) -> Analyser:
    try:
        import pymorphy3
    except ImportError as error:
        raise cli.InputError("pymorphy3 is not installed; run pip install '.[pymorphy3]'") from error
    analyser = pymorphy3.MorphAnalyzer(lang=language)

    def analyse(word: str) -> list[Reading]:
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
                readings.append(Reading(word if found.word == found.normal_form else lemma, slot, found.score))
        return readings

    return analyse


ANALYSERS = {"simplemma": simplemma_for, "voikko": voikko_for, "pymorphy3": pymorphy3_for}


def version_of(source: str) -> str:
    """Of an analyser and its data. Two versions can disagree on many words."""
    try:
        found = ", ".join(f"{package} {version(package)}" for package in PACKAGES[source])
        if source == "voikko":  # whose library and dictionary come from the system
            from libvoikko import Voikko

            found += f", Voikko {Voikko.getVersion()}, {', '.join(entry.description for entry in Voikko.listDicts())}"
    except (ImportError, OSError):
        return "not installed"  # the analyser says how to install it
    return found


def ways_to_ask(word: str, entry: str) -> list[str]:
    """An analyser may know only one of the apostrophes, and it lowers a capital as Python does."""
    word = unicodedata.normalize("NFC", word)
    straight = word.replace(morph.CURLY, "'")
    first = straight if unicodedata.normalize("NFC", straight.lower()) == entry else entry
    return list(dict.fromkeys([first, first.replace("'", morph.CURLY), word]))


def analyse_words(language: str, source: str, words: Counter[str], spelling: Spelling) -> Readings:
    if source != "simplemma":
        cli.require(BETTER.get(language) == source, f"{source} does not know --language={language}; use simplemma")
    analyse, is_word = ANALYSERS[source](language, words), regex.compile(spelling.pattern).fullmatch
    found: Readings = {}
    for word, _ in words.most_common():
        form = spelling.entry(word)
        if form not in found and len(word) <= morph.LONGEST_WORD:
            known = next(filter(None, map(analyse, ways_to_ask(word, form))), [])
            readings = [reading._replace(lemma=spelling.entry(reading.lemma)) for reading in known]
            if readings := [reading for reading in readings if is_word(reading.lemma)]:
                found[form] = readings
    return found
