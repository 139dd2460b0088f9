"""The arms with derivation, operator tokens or BERT's vectors, and their nulls."""

import json
import random

import pytest
import torch
from conftest import build, data_of, write_lines
from lexicon.model import DERIVED, STD
from lexicon.tokenize_words import fit
from torch.testing import assert_close

from lexicon import cli, train
from lexicon.run import arms, finished
from lexicon.training import bert_prior
from lexicon.training.bert_prior import choose_contexts, load_bert, read_vectors


@pytest.fixture(scope="module")
def tokens(prose):
    return fit("word", prose, 1500).tokens


@pytest.fixture(scope="module")
def distilbert():
    try:
        return load_bert()
    except cli.InputError:
        pytest.skip("DistilBERT is neither in the hub's cache nor reachable")


def spelled(tokenizer, text):
    return [tokenizer.tokens[i] for i in tokenizer.encode(text)]


def test_a_form_is_its_root_and_then_its_operators_even_if_it_was_never_seen(whole_forest):
    text = ["so Walked express expressions selection normally selects"] * 2
    assert spelled(fit("lex-v6", text, 999), " Walked expressions") == [
        " Walk",
        "<verb.past>",
        " expression",
        "<noun.plural>",
    ]
    assert spelled(fit("lex-v3", text, 999), " selections") == [" select", "<suf.ion>", "<noun.plural>"]


def test_a_form_that_would_not_decode_back_stays_whole():
    tokenizer = fit("lex-v6", ["so was was were wAs"] * 2, 999)
    assert spelled(tokenizer, " was were wAs") == [" be", "<verb.past>", " were", " wAs"]


def test_text_that_looks_like_an_operator_is_text_and_any_sample_decodes(prose):
    tokenizer = fit("lex-v6", [*prose, " call<noun.plural>", " call<noun.plural>"], 1500)
    assert "<noun.plural>" in tokenizer.tokens and "<noun.plural>" not in spelled(tokenizer, " call<noun.plural>")
    assert tokenizer.decode([tokenizer.tokens.index("<noun.plural>")] * 2) == "<noun.plural>" * 2
    assert tokenizer.decode(random.Random(0).choices(range(tokenizer.vocab_size), k=5000))


def test_a_changed_dictionary_never_meets_stale_shards(flags, tmp_path):
    lengths = []
    for parent in {}, {"objects": ["noun.plural", "object"]}:
        write_lines(tmp_path / "forest.json", [json.dumps({"parent": parent})])
        cfg = train.configure([*flags, "--arm=lex-v6", "--vocab=5000", "--dictionary=forest.json"])
        lengths.append(len(data_of(cfg).streams["train"]))
    assert lengths[0] < lengths[1]


@pytest.mark.parametrize("change", [{"roots": ["objects"]}, {"cases": {"T": "q"}}])
def test_nor_does_one_that_differs_only_in_its_roots_or_its_cases(change, flags, tmp_path):
    for more in {}, change:
        write_lines(tmp_path / "forest.json", [json.dumps({"parent": {"values": ["noun.plural", "value"]}} | more)])
        data_of(train.configure([*flags, "--arm=morph", "--dictionary=forest.json", "--cache=cache"]))
    assert len(list((tmp_path / "cache").glob("morph-*"))) == 2


def test_the_derivation_null_changes_every_source_that_it_can_and_no_inflection(tokens, forest_v3):
    true, null = (build(arm, tokens, forest_v3) for arm in ("deriv-aff", "deriv-shuf"))
    links = true.embedding.links
    changed = {word for word in links if null.embedding.links[word] != links[word]}
    derived = {word for word, (slot, _) in links.items() if slot.startswith(DERIVED)}
    assert changed <= derived and len(changed) > 0.6 * len(derived)
    assert_close(list(null.parameters()), list(true.parameters()), rtol=0, atol=0)


def test_the_derivation_arms_start_with_affines_inflection(tokens, forest, forest_v3):
    V, names = build("affine", tokens, forest).embedding.V, [arm for arm in arms.ARMS if arm.startswith("deriv")]
    assert all(torch.equal(build(arm, tokens, forest_v3).embedding.V[: len(V)], V) for arm in names)


def test_the_bert_null_has_the_same_vectors_and_no_word_keeps_its_own(tokens, monkeypatch):
    prior = torch.randn(len(tokens), 48) * torch.arange(48) + 5
    prior[:100] = 0
    monkeypatch.setattr(bert_prior, "load_prior", lambda *args: prior)
    free, true, null = (build(arm, tokens, {}) for arm in ("free", "proto", "proto-shuf"))
    a, b = true.table()[100:], null.table()[100:]
    assert torch.equal(a.sort(0).values, b.sort(0).values) and (a != b).any(1).all()
    assert a.std().item() == pytest.approx(STD) and torch.equal(true.table()[:100], free.table()[:100])
    assert torch.corrcoef(torch.stack([torch.pdist(a), torch.pdist(prior[100:])]))[0, 1] > 0.95


def test_a_token_gets_up_to_sixteen_sentences_or_stands_alone():
    text = ["A cat sat. A dog sat."] + ["A cat ran!"] * 30
    tokens = fit("word", text * 2, 999).tokens
    read = [(tokens[i], s, s[a:b]) for s, spans in choose_contexts(text, tokens) for i, a, b in spans]
    assert all(token == span for token, _, span in read)
    assert [s for token, s, _ in read if token == " cat"] == ["A cat sat."] + ["A cat ran!"] * 15
    assert [s for token, s, _ in read if token == " dog"] == [" dog"]


def test_a_vector_is_the_mean_of_berts_last_layer_over_the_words_pieces(distilbert):
    contexts = [("a quokka sat", [(7, 1, 8)]), ("a longer sentence, which pads the other", [(8, 1, 2)])]
    found = dict(read_vectors(contexts, torch.device("cpu")))
    tokenizer, model = distilbert
    states = model(tokenizer("a quokka sat", return_tensors="pt").input_ids)[0][0]
    assert list(found) == [7] and len(states) > 5
    assert_close(found[7], states[2:-2].mean(0), atol=1e-4, rtol=0)


def test_only_the_frozen_table_stays_as_bert_gave_it(distilbert, flags, tmp_path):
    small = [*flags, "--paras=60", "--micro_batch=5", f"--cache={tmp_path / 'cache'}"]
    for arm, steps in ("proto", 3), ("proto-frozen", 3), ("proto-frozen", 6):
        train.main([*small, f"--arm={arm}", f"--steps={steps}", f"--out={arm}{steps}"])
    a, b, c = (finished.load_model(name)[0] for name in ("proto3", "proto-frozen3", "proto-frozen6"))
    assert torch.equal(b.table(), c.table()) and not torch.equal(a.table(), b.table())
    assert not torch.equal(b.position, c.position)
    (cached,) = tmp_path.glob("cache/bert-*.npz")
    cached.write_bytes(cached.read_bytes()[:-100])
    with pytest.raises(cli.InputError, match="damaged"):
        train.main([*small, "--arm=proto"])
