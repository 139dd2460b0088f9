import json
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
from conftest import AWKWARD, data_of, write_lines
from lexicon.tokenize_words import fit

from lexicon import cli, corpus, tokenize_words, train
from lexicon.corpus import readers
from lexicon.forest import format as forests
from lexicon.tokenizer import baselines, fitting, shards
from lexicon.tokenizer.tokens import PORTABLE, Tokenizer


def arbitrary_text(rng, prose):
    def part():
        top = rng.choice([0x20, 0x80, 0x800, 0x10000, 0x110000])  # control characters and surrogates too
        word, space = rng.choice(rng.choice(prose + AWKWARD).split()), rng.choice([" ", "\n", "\r\n", "\t", "'"])
        return rng.choice([chr(rng.randrange(top)), word, space]) * rng.choice([1, 1, 1, 2, 70])

    return "".join(part() for _ in range(rng.randrange(20)))


def test_arbitrary_unicode_round_trips(kind, prose):
    tokenizer, rng = fit(kind, prose[:300] + AWKWARD * 2, 1500), random.Random(0)
    stored = Tokenizer.from_json(json.loads(json.dumps(tokenizer.to_json())))
    for text in ["", *AWKWARD, *(arbitrary_text(rng, prose) for _ in range(1500))]:
        if kind in ("unigram", *PORTABLE):  # the tokenizers library takes no half of a character, and no file has one
            text = text.encode(errors="ignore").decode()
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert stored.encode(text) == ids
        assert all(0 <= i < tokenizer.separator < 1500 for i in ids)


@pytest.mark.parametrize("character", "a 7.")
def test_a_paragraph_at_the_length_limit_round_trips(kind, character):
    text = character * (readers.MAX_PARAGRAPH - 1) + "x"
    tokenizer = fit(kind, [text], 300)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_no_unk_token_swallows_a_word(kind, prose):
    tokenizer = fit(kind, prose[:50], 500)
    unseen = [" zyzzyva", " quokka", " Quokka", "quokka", " quo kka"]
    assert [tokenizer.decode(tokenizer.encode(word)) for word in unseen] == unseen


def test_literal_endoftext_is_ordinary_text(kind, prose):
    tokenizer = fit(kind, prose[:50], 500)
    ids = tokenizer.encode("<|endoftext|>")
    assert tokenizer.separator not in ids and tokenizer.decode(ids) == "<|endoftext|>"


def test_case_is_not_folded_and_spacing_is_not_free():
    tokenizer = fit("word", ["walk walk Walk"] * 2, 1000)
    assert sorted(tokenizer.tokens[256:-1]) == [" Walk", " walk", "walk"]


def test_a_word_needs_two_occurrences_and_may_be_of_any_script():
    tokenizer = fit("word", ["once हिन्दी cafe\u0301 हिन्दी cafe\u0301"], 1000)
    assert [len(tokenizer.encode(word)) for word in ("once", " हिन्दी", " cafe\u0301")] == [4, 1, 1]


def test_bpe_at_full_size_gives_gpt2s_own_ids_so_it_has_no_handicap(gpt2, prose):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(baselines.GPT2_REPO)
    assert gpt2.separator == reference.eos_token_id
    for text in prose + AWKWARD:
        assert gpt2.encode(text) == reference.encode(text, split_special_tokens=True)
    assert fit("bpe", [], 1000).pieces == gpt2.pieces[:999]


def test_tiktoken_does_not_reach_for_the_network_when_the_files_are_on_disk(gpt2, offline):
    assert fit("bpe", [], 50257).encode("Hello world") == [15496, 995]
    assert not offline


def test_shards_have_modded_nanogpts_layout_and_decode_to_the_text(data, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 5000)
    tokenize_words.main([f"--data={data}", "--tokenizer=word", "--vocab=600", "--out=out"])
    tokenizer = Tokenizer.from_json(json.loads((tmp_path / "out/vocab.json").read_bytes()))
    assert (tmp_path / "out/train_000002.bin").exists()
    for split in "train", "valid", "test":
        ids = []
        for path in sorted(tmp_path.glob(f"out/{split}_*.bin")):
            tokens = np.fromfile(path, "<u2", offset=1024).tolist()
            assert np.fromfile(path, "<i4", 256).tolist() == [20240520, 1, len(tokens)] + [0] * 253
            ids += tokens
        assert tokenizer.decode(ids).encode() == (data / f"{split}.txt").read_bytes()
        assert shards.Stream(tmp_path / "out", split)[4990:10010].tolist() == ids[4990:10010]
    with pytest.raises(cli.InputError, match="not empty"):
        tokenize_words.main([f"--data={data}", "--out=out"])


def cached(tmp_path, lines, vocab=400):
    cfg = train.configure([f"--data={write_lines(tmp_path / 'a.txt', lines)}", "--arm=free", f"--vocab={vocab}"])
    data = data_of(replace(cfg, cache="cache"))
    return data.tokenizer, data.streams


def test_a_file_that_is_edited_while_it_is_tokenized_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    def fit_and_edit(*args):
        fitted = fit(*args)
        write_lines(tmp_path / "a.txt", ["red hen"] * 40)
        return fitted

    monkeypatch.setattr(fitting, "fit", fit_and_edit)
    with pytest.raises(cli.InputError, match="changed while"):
        cached(tmp_path, ["red fox"] * 40)
    assert not list(tmp_path.glob("cache/*/vocab.json"))


def test_changed_text_or_vocabulary_never_meets_a_stale_cache(tmp_path):
    lines = ["red fox"] * 40
    assert " fox" in cached(tmp_path, lines)[0].tokens
    assert " hen" in cached(tmp_path, ["red hen"] * 40)[0].tokens
    assert cached(tmp_path, lines, vocab=258)[0].vocab_size == 258
    for i in corpus.in_stretches(range(0, 8 * 41, 8), ["valid", "test"]):
        lines[i] = "new new"
    tokenizer, streams = cached(tmp_path, lines)
    assert tokenizer.decode(streams["test"][:]) == "new new\nnew new\n"
    assert " new" not in tokenizer.tokens  # held-out text gives no vocabulary


@pytest.mark.parametrize("name", ["train_000000.bin", "vocab.json", "sha256.json"])
def test_a_damaged_shard_is_refused(tmp_path, prose, name):
    cached(tmp_path, prose)
    path = next(tmp_path.glob(f"cache/*/{name}"))
    path.write_bytes(path.read_bytes()[:-2] + b"\1\1")
    with pytest.raises(cli.InputError, match=f"{name} is damaged; delete"):
        cached(tmp_path, prose)


def test_the_unigram_control_keeps_common_words_whole_and_cuts_no_letter_in_two(prose):
    cyrillic = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абцдефгхийклмнопщрстувшжыз")
    text = [paragraph.translate(cyrillic) for paragraph in prose]
    tokenizer = fit("unigram", text, 1500)
    common = forests.count_words(text, r" \p{Ll}+").most_common(100)
    assert sum(len(tokenizer.encode(word)) == 1 for word, _ in common) >= 85
    assert all("\ufffd" not in tokenizer.decode([i]) for i in range(256, tokenizer.separator))
    assert fit("unigram", text, 1500).to_json() == tokenizer.to_json()


@pytest.mark.parametrize("inside", "\u200c\u200d")
def test_the_unigram_control_learns_words_with_a_joiner(inside):
    def n_tokens(between):
        words = [f" می{between}{end}" for end in ("رود", "شود", "کند")]
        tokenizer = fit("unigram", ["".join(random.Random(i).choices(words, k=9)) for i in range(50)], 400)
        return sum(len(tokenizer.encode(word)) for word in words)

    assert n_tokens(inside) == n_tokens("漢") < 10  # as with any letter, and not in 42 bytes


def test_a_tokenizer_is_pickled_alike_before_and_after_use(kind, prose):
    tokenizer = fit(kind, prose[:50], 500)
    before, ids = pickle.dumps(tokenizer), tokenizer.encode("Unheard words, reopened")
    tokenizer.decode(ids)
    assert pickle.dumps(tokenizer) == before and pickle.loads(before).encode("Unheard words, reopened") == ids
