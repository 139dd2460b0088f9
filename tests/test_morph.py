"""morph.py, its tokenizers and arms, and dictionaries for any language."""

import gzip
import json
import random
import shutil
import subprocess
import sys
import textwrap
import unicodedata
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from conftest import AWKWARD, MODERN, ROOT, data_of, interrupted, write_lines
from lexicon.model import FactoredEmbedding, find_links
from lexicon.morph import Morph
from torch.testing import assert_close

from lexicon import build_dictionary, cli, corpus, export, sample, tokenize_words, train
from lexicon import morph as morph_file
from lexicon.forest import analysers
from lexicon.forest import build as dictionaries
from lexicon.forest import format as forests
from lexicon.forest.format import Spelling
from lexicon.forest.slots import neighbours_of, slots_from_spelling
from lexicon.run import arms, finished
from lexicon.tokenizer import fitting
from lexicon.tokenizer.tokens import BYTES, Segmenting

LINKS = "talossa in talo, kadussa in katu, madussa in matu, kylässä in kylä, talot pl talo, kadut pl katu"
LINKS += ", dibaca pass baca, ditulis pass tulis, gemacht ptcp machen, gesagt ptcp sagen, häuser pl haus"
LINKS += ", ışıklar pl ışık, işıklar pl işık, insanlar pl insan, strassen pl strasse, книги pl книга, می‌رود go رفت"
LINKS += ", won't neg will, won past win, здоров'ям ins здоров'я, ям pl яма"
FOREST = {"parent": {form: [slot, lemma] for form, slot, lemma in map(str.split, LINKS.split(", "))}}
TEXT = [" ".join(FOREST["parent"]), "satu makan fragen auto"]
TAILED = ["talossakin kadussakin madussakin talotkin kadutkin"]
FINNISH = ["Talossa on kissoja, ja talot ovat kylässä.", "Kissat juoksivat kadulla xqzzyssä."]


@pytest.fixture(scope="module")
def morph():
    return Morph.fit(TEXT, FOREST)


def shown(morph, text):
    names = {ord(op): f"<{slot}>" for op, slot in zip(morph.operators, morph.slots, strict=True)}
    return morph.split(text).translate(names | {ord(morph_file.CAPITAL): "^"})


@pytest.mark.parametrize(
    ("word", "split"),
    [
        ("talossa,", "talo<in>,"),
        ("Kadut", "^ katu<pl>"),
        ("Häuser", "^ haus<pl>"),
        ("STRASSEN", "STRASSE<pl>"),
        ("Işıklar", "^ işık<pl>"),
        ("İnsanlar", "İnsan<pl>"),
        ("КНИГИ", "КНИГА<pl>"),
        ("می‌رود", "رفت<go>"),
        ("sadussa", "satu<in>"),  # the next three have never been seen
        ("Dimakan", "^ makan<pass>"),
        ("gefragt", "fragen<ptcp>"),
        ("Kaupassa", "^ kaupa<in>"),  # nor has its lemma, so it is read as words that end like it
        ("tuntemattomuus", "tuntemattomuus"),
        ("»Auto, Auto", "»^ auto, ^ auto"),
        ("McAuto", "McAuto"),
        ("won't 'won'", "will<neg> 'win<past>'"),
        ("здоров'ям", "здоров'я<ins>"),
    ],
)
def test_a_word_is_its_lemma_and_an_operator_whatever_its_case(morph, word, split):
    assert shown(morph, word) == split and morph.join(morph.split(word)) == word


@pytest.mark.parametrize("shuffle_seed", [None, 1])
@pytest.mark.parametrize("more", [[], ["Işıklar İnsanlar"]], ids=["usual", "Turkish"])
def test_any_text_comes_back_even_through_another_process_s_file(shuffle_seed, more):
    morph, rng = Morph.fit(TEXT + TAILED + more, FOREST, shuffle_seed=shuffle_seed), random.Random(0)
    morph.save("morph.json")
    other = Morph.load("morph.json")
    bits = [
        *" ".join(TEXT).split(),
        *"''\u2019\ue000\ue001\ue002\ue3fe\ue3ff\ue400\u200c\u0301\u0345İıßΣςǅℂ \n,\ud800",
        "kin",
        "ssa",
        "di",
        *AWKWARD,
    ]
    cases = str.lower, str.upper, str.title, str.swapcase, str
    for _ in range(5000):
        text = "".join(rng.choice(cases)(rng.choice(bits)) + rng.choice(["", " "]) for _ in range(rng.randrange(6)))
        assert other.join(morph.split(text)) == text
        sampled = other.join(morph.split(text) + " " + morph.operators[0])  # an operator with no word before it
        assert sampled.startswith(text + " <") and sampled.endswith(">")


def test_nothing_is_learned_from_forms_that_only_the_dictionary_has(morph):
    wider = {"parent": FOREST["parent"] | {"meni": ["pl", "satu"], "autossa": ["other", "auto"]}}
    assert Morph.fit(TEXT, wider).to_json() == morph.to_json()


def test_a_rare_word_that_the_dictionary_lacks_is_read_as_it_will_be_in_new_text():
    forest = FOREST | {"roots": ["talo", "kissa"]}
    morph = Morph.fit([*TEXT, "kissa lahossa", *["Vanessa"] * 21], forest)
    assert shown(morph, "kissa lahossa metsässä Vanessa") == "kissa laho<in> metsä<in> ^ vanessa"


def test_letters_that_often_follow_a_form_stay_after_its_operator():
    rare_slot = {"parent": FOREST["parent"] | {"talotkin": ["pl", "talo"]}}
    morph, text = Morph.fit(TEXT + TAILED, rare_slot), "talotkin Kylässäkin SADUSSAKIN satukin"
    assert shown(morph, text) == "talo<pl>kin ^ kylä<in>kin SATU<in>KIN satukin"
    assert morph.join(morph.split(text)) == text


def test_letters_that_end_many_other_words_are_no_tail():
    others = [f"{letter}ookin" for letter in "bcdfghjklm"]
    assert Morph.fit(TEXT + TAILED + others[:5], FOREST).tails == ["kin"]
    assert Morph.fit(TEXT + TAILED + others, FOREST).tails == []


def test_every_letter_comes_back_at_the_start_of_a_word(morph):
    letters = morph_file.WORDS.findall(" ".join(map(chr, range(sys.maxunicode + 1))))
    text = " ".join(f"{letter}alossa {letter}" for letter in letters if letter.isupper() or letter.istitle())
    assert morph.join(morph.split(text)) == text


def test_the_null_shuffles_the_operators_of_new_lemmas_too():
    morph = Morph.fit(TEXT, FOREST, shuffle_seed=0)
    split = [morph.split(f"{start}{middle}hossa") for start in "bcdfg" for middle in "aeiou"]
    assert {word[-3:-1] for word in split} == {"ho"} and len({word[-1] for word in split}) > 2


def test_an_operator_that_spells_no_word_is_written_out(morph):
    operator = morph.operators[morph.slots.index("ptcp")]
    assert morph.join(f"{operator} talo{operator}{operator}") == "<ptcp> talo<ptcp><ptcp>"
    assert morph.join("\ue3ff\ue3ff talo\ue3ff ,") == "<capital>Talo<capital> ,"


def test_decomposed_text_finds_its_entries():
    nfd = [unicodedata.normalize("NFD", paragraph) for paragraph in [*TEXT, "Kylässä"]]
    assert shown(Morph.fit(nfd, FOREST), nfd[-1]) == unicodedata.normalize("NFD", "^ kylä<in>")


def test_an_analogy_leaves_a_stem_of_three_letters():
    forest = {"parent": {lemma + "ssa": ["inessive", lemma] for lemma in ("talo", "auto", "koulu")}}
    morph = Morph.fit(list(forest["parent"]), forest)
    assert (morph.split("isossa"), morph.split("jossa")) == ("iso\ue001", "jossa")


def test_the_null_gives_a_slot_other_operators_by_lemma_and_by_seed(forest, prose):
    true, first, second = (Morph.fit(prose, forest, shuffle_seed=seed) for seed in (None, 0, 1))
    plurals = [form for form, split in true.readings.items() if split[-1] == true.split("objects")[-1]]
    assert len({first.split(form)[-1] for form in plurals}) == len(true.slots)
    assert [first.split(form)[:-1] for form in plurals] == [true.split(form)[:-1] for form in plurals]
    assert sum(first.split(form) != second.split(form) for form in plurals) > 0.6 * len(plurals)


def test_the_docstring_runs_beside_morph_py_alone(tmp_path):
    shutil.copy(ROOT / "morph.py", tmp_path)
    example = textwrap.dedent(morph_file.__doc__.split("\n\n")[2])
    subprocess.run(
        [sys.executable, "-E", "-c", example + "\nimport sys; assert 'torch' not in sys.modules"], check=True
    )


def test_an_operator_is_a_token_and_is_not_fused_with_a_comma():
    tokenizer = tokenize_words.fit("morph", [" talossa, talot,"] * 9, 400, FOREST)
    tokens = [tokenizer.tokens[i] for i in tokenizer.encode("Talossa, Talo")]
    assert tokens == ["\ue3ff", " talo", "\ue001", ",", " \ue3ff", " talo"]


@pytest.mark.parametrize("vocab_size", [257, 258, 259, 262])
def test_the_smallest_vocabularies_hold_what_operators_they_can(vocab_size):
    tokenizer = tokenize_words.fit("morph", TEXT, vocab_size, FOREST)
    assert tokenizer.vocab_size == vocab_size and tokenizer.decode(tokenizer.encode("A Talossa")) == "A Talossa"


def test_the_control_has_the_operator_for_capitals_and_no_other(flags):
    train.main([*flags, "--arm=morph-nodict", "--steps=1", "--out=run"])
    tokenizer = finished.load_model("run")[1]
    assert tokenizer.morph.split("Objects") == "\ue3ff objects" and not tokenizer.operators


@pytest.mark.parametrize("kind", ["word", "bpe-trained"])
def test_a_word_keeps_its_joiners(kind):
    assert len(tokenize_words.fit(kind, ["می‌رود"] * 9, 400).encode("می‌رود")) == 1


def test_morfessors_borders_are_not_crossed():
    tokenizer = Segmenting(fitting.PIECE, BYTES, {"walk": 2, "ed": 1, "talk": 2})
    assert tokenizer.cut("We Walked, talked") == ["We Walk", "ed, talk", "ed"]


def test_a_morph_run_resumes_samples_and_exports_with_plain_text_in_and_out(flags, prose, monkeypatch, capsys):
    argv = [*flags, *MODERN, "--arm=morph-best"]
    interrupted(monkeypatch, 5, [*argv, "--out=run"])
    assert train.main(["--resume", "--out=run", "--device=cpu"])["test"] == train.main(argv)["test"]
    capsys.readouterr()
    sample.main(["run", "--prompt=The objects were", "--tokens=100", "--temperature=2"])
    text = capsys.readouterr().out
    assert text.startswith("The objects were") and not any("\ue001" <= c <= "\ue007" for c in text)

    export.main(["run", "--out=hf"])
    model, ours, _ = finished.load_model("run")
    generate = transformers.pipeline("text-generation", "hf", trust_remote_code=True, device="cpu")
    generate.tokenizer.save_pretrained("again")
    for theirs in generate.tokenizer, transformers.AutoTokenizer.from_pretrained("again", trust_remote_code=True):
        for line in [*prose[:50], *AWKWARD, "\ue001 \ue000"]:
            ids = theirs(line + "\n").input_ids
            assert ids == ours.encode_paragraph(line) and theirs.decode(ids) == line + "\n"
    ids = torch.tensor([ours.encode(" objects are called")])
    assert_close(generate.model(ids).logits, model(ids), atol=2e-5, rtol=0)
    with pytest.raises(Exception, match="trust_remote_code=True"):  # and never raw text read as if it were split
        transformers.AutoTokenizer.from_pretrained("hf", trust_remote_code=False)("objects")


def test_the_docs_snippet_trains_a_tokenizer_and_a_model_on_split_text(prose, forest):
    page = (ROOT / "docs/LANGUAGES.md").read_text(encoding="utf-8")
    snippet = page.partition("```python\n")[2].partition("```")[0]
    exec(snippet, scope := {"paragraphs": prose[:40], "forest": forest})
    ids = scope["bpe"].encode(scope["morph"].split("the objects")).ids
    assert len(snippet.splitlines()) <= 10 and scope["morph"].join(scope["bpe"].decode(ids)) == "the objects"


# ---- Dictionaries ----

ROWS = {
    "unimorph": ["рука\tруки́\tN;GEN;SG", "", "рука\tне руки\tN;NEG", "рука\tрука́\tN;NOM;SG"],
    "morphynet": ["рука\tРуки\tN|GEN;SG\tрук|и"],
    "derivation": ["рука\tруки\tN\tN\tи\tsuffix"],
    "conllu": ["# text = руки", "1-2\tx\t_\t_\t_\t_\t_\t_\t_\t_", "1\tруки\tру#ка\tNOUN\t_\tCase=Gen\t0\troot\t_\t_"],
}


@pytest.mark.parametrize(
    ("layout", "slot"),
    [("unimorph", "n.gen.sg"), ("morphynet", "n.gen.sg"), ("derivation", "suf.и"), ("conllu", "noun.case=gen")],
)
def test_each_layout_is_read_as_it_comes(layout, slot):
    Path("rows.gz").write_bytes(gzip.compress("\r\n".join(ROWS[layout]).encode("utf-8-sig")))
    build_dictionary.main(["--language=ru", "--source=rows.gz", "--out=ru.json"])
    found = forests.load_forest("ru.json")
    assert (found["parent"], found["language"], found["source"]) == ({"руки": [slot, "рука"]}, "ru", "rows.gz")


def test_of_two_lemmas_the_commoner_wins_and_a_cycle_is_broken():
    rows = ["tulla\ttuli\tV", "tuli\ttuli\tN", "tulla\ttulee\tV", "a\tb\tX", "b\ta\tX"]
    found = dictionaries.build_for("fi", str(write_lines(Path("rows"), rows)), ["tulee tuli a a b"])
    assert found["parent"] == {"b": ["x", "a"], "tulee": ["v", "tulla"], "tuli": ["v", "tulla"]}


def test_changes_with_one_meaning_share_a_slot_and_those_of_one_lemma_do_not():
    lemma_of = {lemma + "ssa": lemma for lemma in ("talo", "kala", "auto")} | {"kylässä": "kylä", "naisessa": "nainen"}
    slots = slots_from_spelling(lemma_of | {"talosta": "talo", "kalasta": "kala"}, [], Counter(), Spelling())
    assert len({slots[form] for form in lemma_of}) == 1 and slots["talosta"] == slots["kalasta"] != slots["talossa"]


@pytest.mark.parametrize(("n_lemmas", "joins"), [(1, False), (25, True)])
def test_a_change_that_is_little_like_a_slot_joins_it_only_if_the_slot_is_large(n_lemmas, joins):
    lemmas = [f"k{vowel}{consonant}a" for vowel in "aeiou" for consonant in "lmrst"][:n_lemmas]
    lemma_of = {lemma + "an": lemma for lemma in lemmas} | {"taloon": "talo"}
    slots = slots_from_spelling(lemma_of, [], Counter(), Spelling())
    assert (slots["taloon"] == slots["kalaan"]) == joins


def test_the_neighbours_of_one_common_form_do_not_drown_those_of_many_rare_ones():
    rare = [f"k{vowel}{consonant}a" for vowel in "aeiou" for consonant in "lmrstvnphj"]
    row_of = dict.fromkeys(["common", *rare], 0) | {"first": 1, "second": 2}
    text = ["a common"] * 1000 + [f"b {form}" for form in rare] * 4 + ["a first", "b second"] * 1000
    mixed, after_a, after_b = neighbours_of(row_of, 3, text, Spelling())
    assert mixed @ after_b > 0 > mixed @ after_a


def test_the_commonest_change_chooses_again_once_the_slots_are_there():
    lemmas = [f"k{vowel}{consonant}{last}" for vowel in "aeiou" for consonant in "lmrst" for last in "aä"]
    lemma_of = {lemma + lemma[-1] + "n": lemma for lemma in lemmas} | {"taloon": "talo"}
    assert len(set(slots_from_spelling(lemma_of, [], Counter(taloon=10000), Spelling()).values())) == 1


@pytest.mark.parametrize(
    ("language", "source", "text", "links"),
    [
        ("fi", "simplemma", FINNISH, {"talossa": "talo", "kissoja": "kissa", "xqzzyssä": None}),
        ("fi", "voikko", FINNISH, {"talossa": "talo", "juoksivat": "juosta", "xqzzyssä": None}),
        ("ru", "pymorphy3", ["Еще зеленые елки бутявками"], {"елки": "елка", "еще": None, "бутявками": None}),
        ("uk", "simplemma", ["здоров\u2019ям, сім'ї"], {"здоров'ям": "здоров'я", "сім'ї": "сім'я", "ям": None}),
        ("tr", "simplemma", ["Işıklar, İki ışık, iki İnsanlar"], {"ışıklar": "ışık", "insanlar": "insan", "iki": None}),
        ("hr", "simplemma", ["Kućama"], {"kućama": "kuća"}),
    ],
)
def test_an_analyser_links_the_words_that_it_knows_and_no_others(language, source, text, links):
    if source == "voikko" and not (find_spec("libvoikko") and Path("/usr/lib/voikko").exists()):
        pytest.skip("needs Voikko")
    parent = dictionaries.build_for(language, source, text)["parent"]
    assert {word: parent.get(word, [None, None])[1] for word in links} == links


def test_a_language_needs_no_flag_but_its_code_and_the_log_names_the_source(flags, capsys, monkeypatch):
    write_lines(
        Path("fi.txt"), [" ".join(random.Random(i).choices(" ".join(FINNISH).split(), k=40)) for i in range(100)]
    )
    argv = [*flags, "--data=fi.txt", "--arm=morph", "--steps=1"]
    train.main([*argv, "--language=fi"])
    out, err = capsys.readouterr()
    assert "dictionary: simplemma covers 9" in out and "--source=voikko" in err and "warning" not in err
    train.main(argv)
    assert "give the text's own --language" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "pymorphy3", None)
    for more, cause in {
        "--language=xx": "simplemma has no --language=xx.*best-nodict",
        "--language=Finnish": "ISO 639-1",
        "--language=ru --source=pymorphy3": "pip install",
        "--language=de --source=voikko": "does not know",
        "--source=missing.tsv": "is no file",
    }.items():
        with pytest.raises(cli.InputError, match=cause):
            train.main([*argv, *more.split()])


@pytest.mark.parametrize(
    "swap", [lambda form, slot, lemma: (form, lemma, slot), lambda form, slot, lemma: (lemma, slot, form)]
)
def test_a_dictionary_with_its_columns_swapped_is_told(swap, forest, prose, capsys):
    rows = [swap(form, *link) for form, link in forest["parent"].items()]
    forests.report_coverage({"parent": {word: link for word, *link in rows}}, prose, "it")
    assert "look swapped" in capsys.readouterr().err
    assert "covers 7" in forests.report_coverage(forest, prose, "it") and not capsys.readouterr().err


def test_a_dictionary_in_upper_case_is_the_same_dictionary():
    write_lines(Path("upper.json"), [json.dumps({"parent": {"WALKED": ["past", "Walk"]}})])
    assert forests.load_forest("upper.json")["parent"] == {"walked": ["past", "walk"]}


@pytest.mark.parametrize(
    "text",
    ["[" * 100000, json.dumps({"parent": {f"w{i}": ["s", f"w{i + 1}"] for i in range(9999)}})],
    ids=["deep", "long"],
)
def test_deep_nesting_and_a_long_chain_are_refused(text):
    with pytest.raises(cli.InputError, match="damaged"):
        forests.load_forest(write_lines(Path("forest.json"), [text]))


@pytest.mark.parametrize("apostrophe", "'\u2019")
def test_a_word_with_either_apostrophe_finds_its_entry_and_the_baseline_still_cuts_there(apostrophe):
    text = "Здоров'ям won't".replace("'", apostrophe)
    assert shown(Morph.fit([text], FOREST), text) == f"^ здоров{apostrophe}я<ins> will<neg>"
    assert len(tokenize_words.fit("bpe-trained", [text] * 9, 999).encode(text)) > 3


@pytest.mark.parametrize(
    ("text", "cases"),
    [
        ("Işık ışık İki iki", {"I": "ı", "İ": "i"}),
        ("Işıklar, İki, ışık", {"I": "ı", "İ": "i"}),
        ("In İzmir it rains in Diyarbakır", {}),
        ("I, İzmir", {}),
        ("Σοφός σοφός Straße", {}),
    ],
)
def test_the_pairs_of_cases_are_learned_from_the_text(text, cases):
    assert Morph.fit([text], {}).cases == cases


def test_turkish_capitals_are_operators_and_reach_their_roots():
    text = ["Işıklar ışık İki iki İnsanlar"]
    assert shown(Morph.fit(text, FOREST), "Işıklar İki İnsanlar İNSANLAR") == "^ ışık<pl> ^ iki ^ insan<pl> İNSAN<pl>"
    forest = dictionaries.build_for("tr", "simplemma", text)
    assert "\u0307" not in json.dumps(forest, ensure_ascii=False)
    assert find_links([" Işıklar", " İnsanlar"], forest)[0][2:] == [" Işık", " İnsan"]
    assert FactoredEmbedding.from_vocab([" Işıklar", " ışık"], forest, 4).n_roots == 1


def treebank(*sentences):
    """Each sentence is words like `form/lemma`."""
    for sentence in sentences:
        words = [word.partition("/") for word in sentence.split()]
        yield "# text = " + " ".join(form for form, _, _ in words)
        yield from (f"{i}\t{w[0]}\t{w[2] or w[0]}\tX\t_\tF=1\t0\t_\t_\t_" for i, w in enumerate(words, 1))
        yield ""


@pytest.mark.parametrize(
    ("rows", "text", "links"),
    [
        (treebank("fotopoes/foto_pood 행사는/행사+는 x/_"), "", {"fotopoes": "x.f=1 fotopood", "행사는": "x.f=1 행사"}),
        (["absúrden\tabsúrdne\tF", "čàs\tčása\tG"], "absurdne", {"absurdne": "f absurden", "časa": "g čas"}),
        (["pàrlo\tpàrla\tF", "città\tcàsa\tG"], "parla casa città", {"parla": "f parlo", "casa": "g città"}),
        (["hablar\thabló\tF", "comer\tcomió\tF"], "habló hablo", {"habló": "f hablar", "comió": "f comer"}),
        (
            ["a\tab\tN:ADJ\t-b", "a\tac\tN:ADJ\t-c", "a\tda\tV:V\td-"],
            "",
            {"ab": "suf.b a", "ac": "suf.c a", "da": "pre.d a"},
        ),
    ],
    ids=["lemmas", "stress", "stress and spelling", "spelling", "derivations"],
)
def test_a_source_is_read_as_its_makers_write_it(rows, text, links):
    found = dictionaries.build_for("xx", str(write_lines(Path("rows"), rows)), [text])
    assert {form: " ".join(link) for form, link in found["parent"].items()} == links


@pytest.fixture
def bank(flags):
    """Flags for a treebank as the corpus. Each sentence has a plural of its own."""
    names = [a + b + c for a in "bcdf" for b in "aeiou" for c in "klmnp"]
    write_lines(Path("bank.conllu"), treebank(*(f"two {name}s/{name} and more" for name in names)))
    return [*flags, "--data=bank.conllu", "--arm=lex-v6"]


@pytest.mark.parametrize("copy", [False, True])
def test_a_treebank_that_is_also_the_corpus_gives_no_held_out_word_away(bank, copy):
    splits = corpus.load("bank.conllu")
    if copy:  # as plain text, with two sentences to a paragraph
        for name, (*lines,) in splits.items():
            write_lines(Path(f"text/{name}.txt"), [" ".join(lines[i : i + 2]) for i in range(0, len(lines), 2)])
    argv = [*bank, "--source=bank.conllu", *(["--data=text"] if copy else [])]
    assert data_of(train.configure(argv)).forest["parent"].keys() == {p.split()[1] for p in splits["train"]}


def test_a_dictionary_that_was_built_from_held_out_text_is_refused(bank):
    build_dictionary.main(["--source=bank.conllu", "--data=bank.conllu", "--out=fair.json"])
    assert len(data_of(train.configure([*bank, "--dictionary=fair.json"])).forest["parent"]) == 90
    build_dictionary.main(["--source=bank.conllu", "--out=all.json"])
    with pytest.raises(cli.InputError, match="built from the valid split"):
        train.main([*bank, "--dictionary=all.json"])


def test_the_arms_that_a_message_offers_need_no_dictionary():
    assert not any(arms.ARMS[name].forest for name in analysers.NEED_NONE.replace(" or ", ", ").split(", "))


def test_an_analysers_version_is_in_the_result_and_in_the_caches_key(flags, monkeypatch):
    argv = [*flags, "--arm=morph", "--source=simplemma", "--paras=50", "--steps=1", "--cache=cache"]
    for version in "1", "2":
        monkeypatch.setattr(analysers, "version", lambda package, version=version: version)
        assert train.main(argv)["versions"]["analyser"] == f"simplemma {version}"


def test_a_run_resumes_with_its_dictionary_after_its_source_has_changed(flags, monkeypatch):
    write_lines(Path("rows"), ["object\tobjects\tPL"])
    argv = [*flags, "--arm=morph-best", "--source=rows"]
    whole = train.main(argv)
    interrupted(monkeypatch, 5, [*argv, "--out=run"])
    write_lines(Path("rows"), ["value\tvalues\tPL"])
    assert train.main([*argv, "--out=run", "--resume"])["test"] == whole["test"]


def agglutinative(rng, n_words):
    """Words with up to three endings, so that most chains of endings are rare. A word's slot is its last ending."""
    lemmas = ["".join(rng.choices("bdgklmnprstv", k=3)) + rng.choice("aeiou") for _ in range(150)]
    endings, parent, words = ["".join(rng.sample("aeiouklmnrst", 2)) for _ in range(12)], {}, []
    for lemma in rng.choices(lemmas, k=n_words):
        chain = rng.choices(endings, k=rng.randint(1, 3))
        words.append(lemma + "".join(chain))
        parent[words[-1]] = [chain[-1], lemma]
    return words, {"parent": parent}


@pytest.mark.parametrize("seed", range(3))
def test_an_arm_splits_the_words_seen_once_about_as_often_as_new_ones_and_loses_none(seed):
    words, forest = agglutinative(random.Random(seed), 5000)
    text, counts = [" ".join(words[:4000])], Counter(words[:4000])
    once, new = [word for word in counts if counts[word] == 1], set(words) - counts.keys()

    def gap(morph):
        shares = [sum(morph.split(word) == word for word in some) / len(some) for some in (once, new)]
        return abs(shares[0] - shares[1])

    tokenizer = fitting.fit("morph", text, 600, forest)
    assert gap(tokenizer.morph) < 0.1 < 0.2 < gap(Morph.fit(text, forest))
    assert tokenizer.decode(tokenizer.encode(" ".join(words))) == " ".join(words)
