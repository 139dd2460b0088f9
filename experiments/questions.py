"""The questions, and the runs that answer each. plan.py makes these runs, and answer.py reads them."""

from typing import NamedTuple


class Language(NamedTuple):
    name: str
    folder: str
    paras: int  # about 7 million characters
    source: str
    pairs: str = ""  # its minimal pairs


class Row(NamedTuple):
    question: str
    languages: str
    arms: str
    seeds: int  # from 1 up. Seed 100 does the tuning
    tflops: float = 25
    paras: int = 0  # in place of the language's own
    quarter: bool = False
    source: str = ""  # likewise
    folder: str = ""  # of another corpus, which has a folder for each language
    full_softmax: bool = False


LANGUAGES = {
    "fi": Language("Finnish", "languages/fi", 35000, "voikko"),
    "ru": Language("Russian", "languages/ru", 29000, "pymorphy3", "grammar/rublimp"),
    "de": Language("German", "languages/de", 20000, "simplemma", "grammar/clams-de"),
    "en": Language("English", "wiki", 10000, "", "grammar/blimp"),
}
MORPHYNET = "morphynet/eng.derivational.v1.tsv.xz"  # the derivations of lex-v3
DTYPE = "fp32"  # any CPU has it, and two runs can be compared only if they have the same precision
BOTH = "bpe-trained,morph-best"
DESIGN = "fi,tr,ru,de,en,ta,ar,ko,tl,yao"  # the only languages of parallel/ that shaped the portable tokenizer
VERSES = 6708  # in each of its training splits
WITH_FULL_SOFTMAX = [  # a rung's budget is in proportion to its text
    Row("languages", "fi,ru,de,en", "bpe-trained,best-nodict,morph,morph-best", 5),
    Row("grammar", "ru,de,en", BOTH, 3),
    Row("controls", "fi,ru,de,en", "morph-nodict", 3),
    Row("controls", "fi,ru", "morph-shuf,unigram,morfessor", 3),
    Row("controls", "fi,ru", "morph,morph-best", 3, source="simplemma"),
    Row("rungs", "fi,ru,en", BOTH, 3, tflops=6.25, quarter=True),
    Row("rungs", "fi", BOTH, 2, tflops=42, paras=57505),
    Row("rungs", "ru", BOTH, 2, tflops=46, paras=56517),
    Row("rungs", "en", BOTH, 2, tflops=100, paras=40000),
    Row("worth", "fi,ru", "bpe-trained", 2, tflops=50),
    Row("worth", "fi,ru", "bpe-trained", 2, tflops=100),
    Row("claims", "en", "free,affine,shufroot,translate,linear,lex-v6,lex-v3", 3),
]
PLAN = [
    *(row._replace(full_softmax=True) for row in WITH_FULL_SOFTMAX),
    Row("portable", "fi,ru,de,en", "bpe-trained,portable-best", 3),
    Row("portable", "fi,ru", "portable-cuts", 3),
    Row("parallel", DESIGN, "bpe-trained,portable-best,portable-cuts", 3, tflops=3, paras=VERSES, folder="parallel"),
]


def rows_of(question: str, code: str) -> list[Row]:
    return [row for row in PLAN if row.question == question and code in row.languages.split(",")]


def corpus_of(row: Row, code: str) -> Language:
    """A row's text in one language."""
    if row.folder:
        return Language(code, f"{row.folder}/{code}", row.paras, row.source)
    own = LANGUAGES[code]
    return own._replace(paras=row.paras or own.paras, source=row.source or own.source)
