"""Other people's analysers. Each takes a word as the text most often writes it, and gives its readings."""

import unicodedata
from collections import Counter
from collections.abc import Callable

import regex

from lexicon import cli, morph
from lexicon.forests import entry
from lexicon.wordlists import Reading, Readings

Analyser = Callable[[str], list[Reading]]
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
