import itertools
import json
import shutil
from pathlib import Path

import pytest
import score_dictionary
from conftest import SHARED, script

from lexicon import build_dictionary, cli
from lexicon.forest import build as dictionaries
from lexicon.forest import english
from lexicon.forest import format as forests


@pytest.mark.parametrize(
    ("word", "slot", "root"),
    [
        ("walked", "verb.past", "walk"),
        ("walking", "verb.ger", "walk"),
        ("says", "verb.3sg", "say"),
        ("taken", "verb.ptcp", "take"),
        ("mice", "noun.plural", "mouse"),
        ("went", "verb.past", "go"),
        ("better", "adj.comp", "good"),
        ("largest", "adj.sup", "large"),
    ],
)
def test_regular_and_irregular_forms_are_linked(forest, word, slot, root):
    assert forest["parent"][word] == [slot, root]


@pytest.mark.parametrize("word", ["number", "station", "business", "news", "evening"])
def test_no_hand_written_affix_rule_splits_a_word_of_its_own(forest, word):
    assert word in forest["roots"] and word not in forest["parent"]


def test_lemminflects_guesser_is_never_asked(monkeypatch):
    import lemminflect

    for name in "getLemma", "getAllLemmasOOV", "getInflection", "getAllInflectionsOOV":
        monkeypatch.delattr(lemminflect, name)
    paradigms = english.read_paradigms(["her", "another", "blorfed", "walked"])
    lemmas = {reading.lemma for paradigm in paradigms for reading in paradigm}
    assert "walk" in lemmas and not lemmas & {"h", "anoth", "blorf"}


def test_every_chain_ends_at_a_root_through_the_seven_slots(forest):
    roots, parent = set(forest["roots"]), forest["parent"]
    assert len({slot for slot, _ in parent.values()}) == 7
    assert not roots & parent.keys()
    assert all(forests.ancestors(word, parent)[-1] in roots and word.islower() for word in parent)


def test_a_build_gives_the_committed_bytes(tmp_path):
    assert script("build_dictionary.py", "--out=forest.json").returncode == 0
    assert (tmp_path / "forest.json").read_bytes() == forests.BUNDLED.read_bytes()


def test_a_dictionary_of_the_original_study_loads(tmp_path):
    theirs = {"roots": ["walk"], "parent": {"walked": ["verb.past", "walk"]}}
    (tmp_path / "forest.json").write_text(json.dumps(theirs), encoding="utf-8-sig")
    assert forests.load_forest("forest.json") == theirs


@pytest.mark.parametrize(
    "text", ['{"parent": {"a', "[]", '{"parent": {"a": "b"}}', '{"parent": {"a": ["s", "b"], "b": ["s", "a"]}}']
)
def test_a_damaged_dictionary_is_refused(tmp_path, text):
    (tmp_path / "forest.json").write_text(text)
    with pytest.raises(cli.InputError, match=r"damaged.*build_dictionary\.py"):
        forests.load_forest("forest.json")


def test_the_scorer_counts_by_token_and_skips_names(tmp_path):
    rows = [
        "walked walk VERB VBD",
        "walked walk VERB VBN",
        "mice mouse NOUN NNS",
        "news news NOUN NN",
        "News x PROPN X",
    ]
    (tmp_path / "t.conllu").write_text("".join("\t".join(["1", *row.split(), *"_____"]) + "\n" for row in rows))
    parent = {"walked": ["verb.past", "walk"], "news": ["noun.plural", "new"]}
    assert list(score_dictionary.score(tmp_path / "t.conllu", parent).values()) == [2 / 3, 2 / 3, 1 / 2, 1 / 3]


@pytest.mark.skipif(not (SHARED / "ud").exists(), reason="needs a Universal Dependencies treebank")
def test_the_dictionary_agrees_with_a_treebank(forest):
    precision, recall, _, slot = score_dictionary.score(next(SHARED.glob("ud/en*.conllu")), forest["parent"]).values()
    assert precision >= 0.91 and recall >= 0.92 and slot >= 0.80


def derive(forest, rows, monkeypatch, tmp_path, min_edges=1):
    monkeypatch.setattr(english, "MIN_EDGES", min_edges)
    (tmp_path / "edges.tsv").write_bytes(("\ufeff" + "\r\n\r\n".join(rows).replace(" ", "\t")).encode())
    build_dictionary.main(["--forest=v3", "--morphynet=edges.tsv", "--out=v3.json"])
    parent = forests.load_forest("v3.json")["parent"]
    assert parent.items() >= forest["parent"].items()
    return {word: link for word, link in parent.items() if word not in forest["parent"]}


def test_derivations_are_filtered_by_evidence(forest, monkeypatch, tmp_path):
    kept = ["happy happiness J N ness suffix", "kind kindness J N ness suffix"]
    too_common, wrong_class = "busy business J N ness suffix", "into witness J N ness suffix"
    others = ["Guin Guinness J N ness suffix", "walk walked V V ed suffix", "happy unhappy J J un prefix"]
    found = derive(forest, [*kept, too_common, wrong_class, *others], monkeypatch, tmp_path, min_edges=2)
    assert found == {"happiness": ["suf.ness", "happy"], "kindness": ["suf.ness", "kind"]}


def test_derivations_make_no_cycle_and_no_chain_past_four(forest, monkeypatch, tmp_path):
    nouns = ["time", "house", "river", "bottle", "pencil", "walnut"]
    rows = [f"{a} {b} N N x suffix" for a, b in itertools.pairwise(nouns)]
    rows += ["cat dog N N x suffix", "dog cat N N x suffix"]
    found = derive(forest, rows, monkeypatch, tmp_path)
    depths = [len(forests.ancestors(word + "s", forest["parent"] | found)) for word in nouns]
    assert depths == [1, 2, 3, 4, 1, 2] and len(found.keys() & {"cat", "dog"}) == 1


@pytest.mark.parametrize(("rows", "cause"), [([], "empty"), (["walk walked V;PST walk|ed"], "line 1: expected")])
def test_a_file_that_is_not_morphynets_derivations_is_refused(forest, monkeypatch, tmp_path, rows, cause):
    with pytest.raises(cli.InputError, match=cause):
        derive(forest, rows, monkeypatch, tmp_path)
    assert not (tmp_path / "v3.json").exists()


def test_v3_is_downloaded_and_built_when_first_needed(monkeypatch, tmp_path):
    monkeypatch.setattr(forests, "BUNDLED", Path(shutil.copy(forests.BUNDLED, tmp_path)))
    monkeypatch.setattr(english, "MORPHYNET", (tmp_path / "edges.tsv").as_uri())
    monkeypatch.setattr(english, "MIN_EDGES", 1)
    with pytest.raises(cli.InputError, match="--morphynet=PATH"):
        dictionaries.find_forest("v3")
    (tmp_path / "edges.tsv").write_text("happy\tunhappy\tJ\tJ\tun\tprefix\n")
    assert dictionaries.find_forest("v3")["parent"]["unhappy"] == ["pre.un", "happy"]
    assert (tmp_path / "forest_v3.json").exists()
