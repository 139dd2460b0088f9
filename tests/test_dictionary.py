import json

import pytest
import score_dictionary
from conftest import SHARED, script

import build_dictionary
import cli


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
    paradigms = build_dictionary.read_paradigms(["her", "another", "blorfed", "walked"])
    lemmas = {reading.lemma for paradigm in paradigms for reading in paradigm}
    assert "walk" in lemmas and not lemmas & {"h", "anoth", "blorf"}


def test_every_chain_ends_at_a_root_through_the_seven_slots(forest):
    roots, parent = set(forest["roots"]), forest["parent"]
    assert len({slot for slot, _ in parent.values()}) == 7
    assert not roots & parent.keys()
    assert all(build_dictionary.ancestors(word, parent)[-1] in roots and word.islower() for word in parent)


def test_a_build_gives_the_committed_bytes(tmp_path):
    assert script("build_dictionary.py", "--out=forest.json").returncode == 0
    assert (tmp_path / "forest.json").read_bytes() == build_dictionary.FOREST.read_bytes()


def test_a_dictionary_of_the_original_study_loads(tmp_path):
    theirs = {"roots": ["walk"], "parent": {"walked": ["verb.past", "walk"]}}
    (tmp_path / "forest.json").write_text(json.dumps(theirs), encoding="utf-8-sig")
    assert build_dictionary.load("forest.json") == theirs


@pytest.mark.parametrize(
    "text", ['{"parent": {"a', "[]", '{"parent": {"a": "b"}}', '{"parent": {"a": ["s", "b"], "b": ["s", "a"]}}']
)
def test_a_damaged_dictionary_is_refused(tmp_path, text):
    (tmp_path / "forest.json").write_text(text)
    with pytest.raises(cli.InputError, match=r"damaged.*build_dictionary\.py"):
        build_dictionary.load("forest.json")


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
    precision, recall, _, slot = score_dictionary.score(next(SHARED.glob("ud/*.conllu")), forest["parent"]).values()
    assert precision >= 0.91 and recall >= 0.92 and slot >= 0.80
