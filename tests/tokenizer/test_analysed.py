"""portable-morph: what it takes from a dictionary, and that nothing of the dictionary is needed afterwards."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from conftest import MODERN, data_of, write_lines

import lexicon
from lexicon import export, tokenize_words, train
from lexicon.run import arms
from lexicon.tokenizer import analysed

INESSIVES = {"talossa": "talo", "kadussa": "katu", "autossa": "auto", "kylässä": "kylä", "yössä": "yö", "työssä": "työ"}
FOREST = {"parent": {form: ["noun.in", lemma] for form, lemma in INESSIVES.items()} | {"kadut": ["noun.pl", "katu"]}}


def test_a_form_is_cut_before_an_ending_that_its_slot_has_whatever_happens_to_its_stem():
    counts = {"kadussa": 1, "kylässä": 5, "talossa": analysed.COMMON, "kadut": 1, "kassa": 1}
    assert analysed.cuts_from(FOREST, counts) == {"kadussa": ["kadu", "ssa"], "kylässä": ["kylä", "ssä"]}


def test_a_cut_spells_its_word_whatever_its_case_and_accents():
    rng = random.Random(0)
    words = ["".join(rng.choices(["a", "A", "ä", "a\u0308", "İ", "’", "s"], k=rng.randint(1, 7))) for _ in range(3000)]
    forest = {"parent": {analysed.entry(word): [rng.choice("xy"), "lemma"] for word in words}}
    cuts = analysed.cuts_from(forest, dict.fromkeys(words, 1))
    assert len(cuts) > 100 and all("".join(parts) == word and all(parts) for word, parts in cuts.items())


def test_stems_share_their_lemma_and_endings_their_features():
    tokens = [" katu", " kadu", " kylä", "ssa", "ssä", "t", "."]
    spelled = {" katu": [0], " kadussa": [1, 3], " kadut": [1, 5], " kylä": [2], " kylässä": [2, 4]}
    forest = {"parent": {form: FOREST["parent"][form] for form in ("kadussa", "kadut", "kylässä")}}
    found = analysed.parts_from(forest, SimpleNamespace(tokens=tokens, encode=spelled.__getitem__))
    parts, weight = dict(zip(tokens, found, strict=True)), analysed.FEATURE_WEIGHT
    assert parts[" kadu"] == {("lemma", "katu"): 1} and parts[" katu"]["lemma", "katu"] == 1
    assert parts["ssa"] == parts["ssä"] == {("feature", name): weight for name in ("noun.in", "noun", "in")}
    assert parts["t"].keys() & parts["ssa"].keys() == {("feature", "noun")}
    assert parts[" kylä"] == {("feature", "root"): weight / 2} and parts["."] == {}


def test_the_dictionary_changes_the_pieces_and_without_one_they_are_the_portable_tokenizers(prose):
    kinds = ("portable", ""), ("portable-morph", {"parent": {}}), ("portable-morph", "")
    plain, without, with_ours = (tokenize_words.fit(kind, prose, 2000, forest).tokens for kind, forest in kinds)
    assert plain == without
    assert " objects" in plain and " classes" in plain and " classes" not in with_ours


def test_a_lemmas_vector_moves_the_tokens_of_all_its_forms(flags):
    cfg = train.configure([*flags, "--arm=portable-morph", "--vocab=2000"])
    data = data_of(cfg)
    table = arms.build_model(arms.resolve(cfg.arm), cfg, data).embedding
    with torch.no_grad():
        before = table.table()
        table.E[table.row["lemma", "write"]] += 1
        moved = {data.tokenizer.tokens[i] for i in (table.table() != before).any(1).nonzero()[:, 0]}
    assert moved == {" writ", " written"}


def test_its_export_is_stock_and_a_run_needs_its_dictionary_no_more(flags, prose):
    write_lines(Path("forest.json"), [json.dumps(lexicon.load_dictionary())])
    train.main([*flags, *MODERN, "--arm=portable-morph", "--dictionary=forest.json", "--out=run"])
    Path("forest.json").unlink()
    export.main(["run", "--out=hf"])
    model, tokenizer = lexicon.load("run")
    ids = transformers.AutoTokenizer.from_pretrained("hf").encode(prose[0][:60])
    theirs = transformers.AutoModelForCausalLM.from_pretrained("hf")(torch.tensor([ids])).logits
    assert ids == tokenizer.encode(prose[0][:60]) and not list(Path("hf").glob("*.py"))
    assert theirs.detach().numpy() == pytest.approx(model(torch.tensor([ids])).detach().numpy(), abs=1e-4)
