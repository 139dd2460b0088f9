"""The portable tokenizer: its promises, the cuts, and what other people's tools make of it."""

import io
import json
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from itertools import chain, pairwise, product
from pathlib import Path

import pytest
import torch
import transformers
from conftest import AWKWARD, MODERN, ROOT, result_in, script, write_lines
from lexicon.portable import JOIN, LITERAL, MARK, train_tokenizer
from tokenizers import AddedToken, Tokenizer
from tokenizers.decoders import DecodeStream

import lexicon
from lexicon import cli, corpus, evaluate, export, portable, presets, tokenize_words, train
from lexicon.interop import attach
from lexicon.tokenizer import display, shards
from lexicon.tokenizer.tokens import bytes_of

TURKISH = ["Işık ışık ılık Ilık. İki iki ile İle, ırmak Irmak ve İnsan insan."] * 5
MASKED = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]", "pad_token": "[PAD]"}
SENTENCE = "The Zyzzyvas raise Exceptions in naïvely written Python code"


@pytest.fixture(scope="module")
def stock(prose):
    return train_tokenizer([*prose, *TURKISH, *["Ωmega ωmega Éa éa"] * 3], 1500)


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("portable")
    train.main([*flags, *MODERN, "--arm=portable-cuts", "--block_size=128", "--batch_size=4", f"--out={folder}/run"])
    export.main([f"{folder}/run", f"--out={folder}/hf"])
    return folder


@pytest.fixture(params=["saved", "export"])
def theirs(request, stock, run):
    """As AutoTokenizer loads it: one that was trained with no model, and a run's."""
    transformers.PreTrainedTokenizerFast(tokenizer_object=stock).save_pretrained("saved")
    return transformers.AutoTokenizer.from_pretrained("saved" if request.param == "saved" else run / "hf")


def tricky_texts(seed, count=400):
    rng = random.Random(seed)
    bits = [*" \n\t\r'’.(1aTtIıİiΩωÉéǅẞ\u0301\u200c\0Ġ安", MARK, LITERAL, f"{MARK} ", f"{MARK} t", " The", "THE", "  "]
    bits += [JOIN, f"{JOIN} ", "\ue001", "\ue002", "-", "the", "uThe", "\u0f0b"]
    return ["", *AWKWARD, *("".join(rng.choices(bits, k=rng.randrange(1, 14))) for _ in range(count))]


def pieces(tokenizer, text):
    return [attach.strings_of(tokenizer)[i] for i in tokenizer.encode(text).ids]


# ---- Its promises ----


@pytest.mark.parametrize("seed", range(3))
def test_any_text_comes_back_and_a_prefix_of_its_ids_is_a_prefix_of_it(stock, seed):
    for text in tricky_texts(seed):
        ids = stock.encode(text).ids
        prefixes = [stock.decode(ids[:n]).rstrip("\ufffd") for n in range(len(ids) + 1)]
        assert prefixes[-1] == text
        assert all(after.startswith(before) for before, after in pairwise(prefixes)), text


def test_a_word_has_the_same_token_wherever_it_stands(stock):
    assert pieces(stock, "The The (The the") == [MARK, " the", f" {MARK}", " the", " (", MARK, " the", " the"]
    assert pieces(stock, "the (the\nthe") == [JOIN, " the", " (", JOIN, " the", "\n", JOIN, " the"]
    assert MARK not in "".join(pieces(stock, "THE tHe URLs"))


def test_capitals_are_paired_as_the_text_pairs_them():
    tokenizer = train_tokenizer(TURKISH, 400)
    assert pieces(tokenizer, "Işık İki") == [MARK, " ışık", f" {MARK}", " iki"]


@pytest.mark.parametrize(
    "alike",
    [
        "Ramaphosa uRamaphosa URamaphosa noRamaphosa l'Ramaphosa u-Ramaphosa",
        "uMphathiswa umphathiswa UMphathiswa Umphathiswa",
        "ANC iANC",
        "phone iPhone",
    ],
)
def test_a_capital_after_a_prefix_shares_the_words_token(alike):
    text = "uRamaphosa uthe uMphathiswa we ANC, iANC, Umphathiswa no umphathiswa; phone phone iphone iPhone noRamaphosa"
    tokenizer = train_tokenizer([text] * 9, 600)
    (stem,) = {pieces(tokenizer, f"no {word}")[-1] for word in alike.split()}
    assert len(stem) >= 4


def test_what_follows_an_apostrophe_is_a_word_only_if_the_text_has_it_as_one():
    french, english = (train_tokenizer([text] * 9, 400) for text in ("un homme et l'homme", "a man and the man's"))
    assert pieces(french, " l'homme") == [f" l'{JOIN}", " homme"] and pieces(english, " man's") == [" man", "'s"]


def test_a_word_in_capitals_has_no_mark_whatever_its_accents():
    tokenizer = train_tokenizer(["Ẹ̀kọ́ ẹ̀kọ́ Ẹ̀KỌ́ Kọ́ Ọmọ ati awon"] * 9, 400)
    assert MARK not in "".join(pieces(tokenizer, "Ẹ̀KỌ́")) and pieces(tokenizer, "Ẹ̀kọ́") == [MARK, " ẹ̀kọ́"]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_training_counts_the_very_words_that_the_file_will_see(masked, seed):
    texts = [
        *TURKISH,
        "l'Europe d'Italie",
        *(text for text in tricky_texts(seed) if not masked or not {MARK, JOIN} & {*text}),
    ]
    lines = [line.strip() for text in texts for line in text.splitlines() if line.strip()]
    chunks, _ = portable.count_chunks(lines)
    marks = portable.Marks({} if masked else portable.learn_cases(chunks), not masked, bool(seed), masked)
    tokenizer, seen = portable.assemble(portable.unigram({}), marks, []), Counter()
    for line in lines:
        seen.update(
            word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(line))
        )
    seen = Counter({bytes_of(word).decode(): n for word, n in seen.items()})
    assert portable.cut_at_marks(seen) == portable.cut_at_marks(portable.count_words(chunks, marks))


def test_every_piece_is_used_by_the_text_that_it_was_learned_from():
    texts = ["Dans l'Europe et l'Italie, (Paris) aime l'homme."] * 9
    tokenizer = train_tokenizer(texts, 500)
    ids = tokenizer.encode(texts[0]).ids
    unused = {attach.strings_of(tokenizer)[i] for i in set(range(256, tokenizer.get_vocab_size())) - set(ids)}
    assert unused <= {JOIN, f" {MARK}"} and pieces(tokenizer, " et l'Europe") == [" et", f" l'{MARK}", " europe"]


@pytest.mark.parametrize("kind", ["portable", "bpe-trained"])
@pytest.mark.parametrize(("divider", "letters"), [("་", "ཀཁགངཅཆཇ"), ("፡", "ሀለሐመሠረሰ"), ("\u200b", "កខគឃងចឆ")])
def test_a_divider_joins_a_word_as_a_space_does(kind, divider, letters):
    rng = random.Random(0)
    words = ["".join(rng.choices(letters, k=3)) for _ in range(20)]
    *texts, new = [divider.join(rng.choices(words, k=20)) + "." for _ in range(200)]
    tokenizer = tokenize_words.fit(kind, texts, 600)
    assert tokenizer.decode(ids := tokenizer.encode(new)) == new and len(ids) <= 22


@pytest.mark.parametrize("start", ["", "ก"])
def test_a_long_run_of_letters_is_never_cut_before_a_vowel_sign(start, stock):
    text = start + "กิ้" * 99 + "กี" * 99
    starts = [start for _, (start, _) in stock.pre_tokenizer.pre_tokenize_str(text)]
    assert len(starts) > 5 and {text[start] for start in starts} == {"ก"}


def test_a_new_word_takes_its_likeliest_pieces(stock):
    scores = dict(json.loads(stock.to_str())["model"]["vocab"])
    for word in "Ġunreturnable", "Ġclassnames", "Ġreassigning":
        ways = []
        for cuts in product([False, True], repeat=len(word) - 1):
            places = [0, *(i + 1 for i, cut in enumerate(cuts) if cut), len(word)]
            ways.append(sum(scores.get(word[a:b], -999) for a, b in pairwise(places)))
        assert sum(scores[token] for token in stock.encode(" " + word[1:]).tokens) == pytest.approx(max(ways))


def test_the_same_text_gives_the_same_file_in_any_order_and_however_it_was_saved(prose):
    Path("saved.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(reversed(prose))).encode())
    shutil.copy(ROOT / "portable.py", "portable.py")
    code = "import portable, sys; portable.train_tokenizer(open('saved.txt', encoding='utf-8')).save('t.json', False)"
    subprocess.run([sys.executable, "-c", code + "; assert not {'torch', 'lexicon'} & {*sys.modules}"], check=True)
    assert Path("t.json").read_text(encoding="utf-8") == train_tokenizer(iter(prose)).to_str()


def test_the_package_trains_one_without_torch():
    code = "import lexicon, sys; lexicon.train_tokenizer(['a b c'] * 50, cuts=lexicon.learn_cuts); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()


def test_our_runs_get_the_ids_of_that_file(prose):
    ours, stock = tokenize_words.fit("portable", prose, 900), train_tokenizer(prose, 900)
    assert ours.separator == stock.get_vocab_size() < 900
    assert all(ours.encode(text) == stock.encode(text).ids for text in [*prose[:50], *tricky_texts(0, 50)])


@pytest.mark.parametrize("chars", [4e5, 7e6, 118e6])
def test_the_default_size_is_that_of_the_shared_table(chars):
    assert portable.size_for(chars) == presets.vocab_for(presets.SHARED, chars, None)


@pytest.mark.parametrize("letters", ["的一是不了人我在有他这中大来", "กขคงจชดตนบมยรลวสอาเแ", "ابتثجحدرسعلمنهوي"])
def test_a_script_with_no_capitals_and_no_spaces_gets_its_words(letters):
    rng = random.Random(0)
    words = ["".join(rng.choices(letters, k=3)) for _ in range(40)]
    *texts, new = ["".join(rng.choices(words, k=20)) for _ in range(400)]
    tokenizer = train_tokenizer(texts, 600)
    assert tokenizer.decode(ids := tokenizer.encode(new).ids) == new and len(ids) < 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[]], "0 characters"),
        ([["", " \n"]], "0 characters"),
        ([["Too short."]], "at least 100"),
        (["one string " * 20], "not one string"),
        ([TURKISH, 300, "[CLS]"], "not one string"),
        ([TURKISH, 256], "at least 257"),
        ([[str(ROOT / "README.md")] * 9], "names of files"),
        ([[ROOT / "README.md"]], "pass open"),
        ([ROOT / "README.md"], "not one string or path"),
        ([TURKISH, 300, ["en"]], "'en' would be cut out of ordinary text"),
        ([TURKISH, 300, ["<s>", "."]], "ordinary text"),
        ([TURKISH, 300, (), lambda counts: {"iki": ["i", "k"]}], "must spell it"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        train_tokenizer(*arguments)


def test_the_trainer_gets_short_strings_and_only_a_sample_of_a_text_with_no_spaces():
    strings = list(portable.repeated({"0": 10**6 + 1, "a": 3}))
    assert max(map(len, strings)) <= 1000 and Counter("".join(strings).split()) == {"0": 10**6 + 1, "a": 3}
    common = {"short": 1, "x" * 99: 2}
    kept = portable.without_most_long_words({f"{i:0100}": 1 for i in range(1000)} | common, 10_000)
    assert len(kept) == 100 + 2 and kept.items() >= common.items()
    assert portable.count_chunks(["ab  c " * 50_000])[0] == {"ab": 1, " ab": 49_999, "  c": 50_000}


@pytest.mark.parametrize("size", [260, 261, 262, 300])
def test_the_size_is_kept_with_the_special_tokens(size, prose):
    tokenizer = train_tokenizer(prose[:50], size, list(MASKED.values()))
    assert tokenizer.get_vocab_size() <= size and tokenizer.decode(tokenizer.encode(SENTENCE).ids) == SENTENCE


# ---- Cuts ----


@pytest.mark.parametrize("seed", range(4))
def test_planted_affixes_are_found_at_either_end_and_common_words_stay_whole(seed):
    rng, step = random.Random(seed), (-1) ** seed
    stems = {"".join(rng.choice("ptkmnlrs") + rng.choice("aeiou") for _ in range(3)) for _ in range(200)}
    planted = [[stem, affix] for stem in sorted(stems) for affix in rng.sample(["ssa", "lle", "n", "ksi", "tta"], 3)]
    planted = [[part[::step] for part in parts[::step]] for parts in planted]
    counts = Counter(map("".join, planted)) + Counter({"".join(planted[0]): 1000})
    cuts = lexicon.learn_cuts(counts)
    assert "".join(planted[0]) not in cuts
    assert sum(cuts.get("".join(parts)) == parts for parts in planted) > 0.9 * len(planted)


def test_words_with_nothing_in_common_are_seldom_cut():
    rng = random.Random(0)
    counts = Counter("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(6, 9))) for _ in range(2000))
    assert len(lexicon.learn_cuts(counts)) < 0.2 * len(counts)
    assert lexicon.learn_cuts({}) == lexicon.learn_cuts({"a": 1, "b" * 500: 1}) == {}


def test_the_pieces_follow_the_cuts():
    texts = ["Walked talked, jumped and walks"] * 20
    tokenizer = train_tokenizer(texts, 400, cuts=lambda counts: {w: [w[:4], w[4:]] for w in counts})
    assert pieces(tokenizer, "talks Jumped") == [JOIN, " talk", "s", " ", "J", "u", "m", "p", "ed"]
    assert pieces(tokenizer, "Walked") == [MARK, " walk", "ed"]


# ---- In other people's tools ----


def test_it_is_saved_and_pickled_alike_before_and_after_use(theirs, prose):
    before, ids = pickle.dumps(theirs), theirs(prose[:30] + tricky_texts(0, 100))["input_ids"]
    assert pickle.dumps(theirs) == before  # which is the key of the cache of datasets.map
    theirs.save_pretrained("again")
    for other in pickle.loads(before), transformers.AutoTokenizer.from_pretrained("again"):
        assert other(prose[:30] + tricky_texts(0, 100))["input_ids"] == ids
        assert other.batch_decode(ids) == prose[:30] + tricky_texts(0, 100)


def test_streams_give_the_text(theirs, prose):
    for text in [*prose[:10], *tricky_texts(1)]:
        ids, stream = theirs.encode(text), DecodeStream(skip_special_tokens=False)
        assert "".join(stream.step(theirs.backend_tokenizer, i) or "" for i in ids) == text
    for text in [*prose[:10], "First line.\nSecond (Ωmega) line\n\n  and Éa third"]:
        streamer = transformers.TextIteratorStreamer(theirs)
        for i in theirs.encode(text):
            streamer.put(torch.tensor([i]))
        streamer.end()
        assert "".join(streamer) == text


SPECIAL = ["<s>", "</s>"]


@pytest.mark.parametrize("seed", range(3))
def test_the_parts_of_a_text_decode_apart(theirs, seed):
    """Cut before a word's space, or beside a newline or a special token."""
    theirs.add_special_tokens({"additional_special_tokens": SPECIAL})
    theirs.add_tokens([AddedToken("zorb", normalized=False)])
    rng = random.Random(seed)
    words = [text for text in tricky_texts(seed) if text and not re.search(r"\s", text)] + ["zorb", "class"] * 20
    for _ in range(200):
        parts = [rng.choice(words)]
        for _ in range(5):
            after_a_border = parts[-1] in ["\n", *SPECIAL]
            parts.append(
                rng.choice(["\n", *SPECIAL, " " + rng.choice(words), *rng.choices(words, k=3 * after_a_border)])
            )
        ids = [theirs.encode(part) for part in parts]
        assert theirs.encode("".join(parts)) == list(chain(*ids)) and theirs.batch_decode(ids) == parts
        assert theirs.decode(list(chain(*ids))) == "".join(parts)


def test_special_tokens_given_in_training_lose_and_add_no_space(prose):
    tokenizer = train_tokenizer([f"<s>{line}</s>" for line in prose], 500, SPECIAL)
    for text in "<s>a", "a</s>\n\n<s>b", "a </s> B":
        assert tokenizer.decode(tokenizer.encode(text).ids, skip_special_tokens=False) == text
    assert not any("s>" in token for token in attach.strings_of(tokenizer)[:-2])


def test_an_exports_end_token_has_its_offsets_and_leaves_no_space_behind(run):
    theirs = transformers.AutoTokenizer.from_pretrained(run / "hf")
    for text in "a\n", "a\nb", "a\n\nThe":
        encoded = theirs(text)
        assert encoded.token_to_chars(encoded.input_ids.index(theirs.eos_token_id)) == (1, 2)
    assert " " not in theirs.decode(theirs.encode("a\nThe\nb"), skip_special_tokens=True)
    template = "{% for m in messages %}Q:{% generation %}{{ m.content }}\n{% endgeneration %}{% endfor %}"
    chat = theirs.apply_chat_template([{"content": "Yes"}], chat_template=template, return_assistant_tokens_mask=True)
    assert (chat["input_ids"][-1], chat["assistant_masks"][-1]) == (theirs.eos_token_id, 1)


def test_a_pipeline_and_a_streamer_give_the_text_of_the_generated_ids(run, prose):
    generate, spaced = transformers.pipeline("text-generation", str(run / "hf")), 0
    for prompt in "A class", "the", *(" ".join(line.split()[:3]) for line in prose[:6]):
        greedy = dict(do_sample=False, max_new_tokens=4, suppress_tokens=[generate.tokenizer.eos_token_id])
        ids = generate(prompt, return_tensors=True, **greedy)[0]["generated_token_ids"]
        streamer = transformers.TextIteratorStreamer(generate.tokenizer, skip_prompt=True)
        text = generate(prompt, streamer=streamer, **greedy)[0]["generated_text"]
        assert text == prompt + "".join(streamer) == generate.tokenizer.decode(ids)
        spaced += text.startswith(prompt + " ")
    assert spaced


def test_a_stop_string_is_found_where_it_ends(theirs):
    def text_until(stop):
        ids, criteria = theirs.encode(f"{SENTENCE}.\nThe end"), transformers.StopStringCriteria(theirs, [stop])
        return next(theirs.decode(ids[:n]) for n in range(1, len(ids)) if criteria(torch.tensor([ids[:n]]), None))

    as_written = theirs.backend_tokenizer.normalizer.normalize_str
    assert text_until("naïvely") == "The Zyzzyvas raise Exceptions in naïvely"
    assert text_until("\n") == f"{SENTENCE}.\n"
    assert text_until(as_written("Python")).endswith("written Python")


def test_a_context_keeps_its_ids_before_a_continuation(theirs, prose):
    """lm-evaluation-harness cuts the ids of both at the length of the context's."""
    for text in [*prose[:20], "Question: Who?\nAnswer: The Class"]:
        whole = theirs.encode(text)
        for place in (i for i in range(1, len(text)) if text[i].isspace() and not text[i - 1].isspace()):
            context = theirs.encode(text[:place])
            assert whole[: len(context)] == context


def test_a_words_offsets_are_the_word(theirs):
    text = f"{SENTENCE} (Python)\nclasses\nThe end"
    encoded = theirs(text, return_offsets_mapping=True)
    words = [text[slice(*encoded.word_to_chars(i))] for i in sorted(set(encoded.word_ids()))]
    assert [word for word in words if word not in "\n"] == [
        *SENTENCE.split(),
        "(",
        "Python",
        ")",
        "classes",
        "The",
        "end",
    ]


@pytest.fixture
def masking(prose):
    stock = train_tokenizer(prose, 1000, list(MASKED.values()))
    transformers.PreTrainedTokenizerFast(tokenizer_object=stock, **MASKED).save_pretrained("masking")
    return transformers.AutoTokenizer.from_pretrained("masking")


def test_words_that_are_split_already_get_the_tokens_of_running_text(masking):
    words = [*SENTENCE.split(), "(1999", "."]
    assert masking(words, is_split_into_words=True).input_ids == masking(f"{SENTENCE} (1999.").input_ids


@pytest.mark.parametrize("names", [["<mask>"], ["[CLS]", "[SEP]"], list(MASKED.values())])
def test_a_masked_model_gets_no_marks_and_loses_no_text(names, prose):
    tokenizer = train_tokenizer(prose, 1500, names)
    assert [piece for piece in pieces(tokenizer, "The (the") if piece not in names] == [" The", " (", "the"]
    assert all(tokenizer.decode(tokenizer.encode(text).ids) == text for text in tricky_texts(0))


def test_one_mask_can_be_a_capitalised_word_and_an_entity_is_its_word(masking):
    sizes = dict(vocab_size=len(masking), hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.BertConfig(**sizes, id2label={0: "NAME"})
    fill = transformers.pipeline("fill-mask", transformers.BertForMaskedLM(config), tokenizer=masking)
    (filled,) = fill("In [MASK]. a name", targets=["The"])
    assert (filled["token_str"], filled["sequence"]) == ("The", "In The. a name")
    tag = transformers.pipeline("ner", transformers.BertForTokenClassification(config), tokenizer=masking)
    assert [(entity["start"], entity["end"]) for entity in tag("The name The")] == [(0, 3), (4, 8), (9, 12)]


def test_a_pair_gets_its_special_tokens_and_a_mask_stands_for_a_word(masking):
    first, second = (masking.encode(text, add_special_tokens=False) for text in ("The class", "a name"))
    pair = masking("The class", "a name", return_token_type_ids=True)
    assert pair["input_ids"] == [masking.cls_token_id, *first, masking.sep_token_id, *second, masking.sep_token_id]
    assert pair["token_type_ids"] == [0] * (len(first) + 2) + [1] * (len(second) + 1)
    assert masking.encode("The class [MASK] a name")[1:-1] == [*first, masking.mask_token_id, *second]
    assert masking.decode(masking.encode("The class"), skip_special_tokens=True) == "The class"


@pytest.mark.filterwarnings("ignore:Random token replacement")
def test_whole_word_masking_takes_a_word_with_all_its_pieces(masking):
    encoded = masking("so The Classnames raise Exceptions in carelessly written Python", return_offsets_mapping=True)
    collate = transformers.DataCollatorForLanguageModeling(masking, whole_word_mask=True, mlm_probability=0.5, seed=0)
    masked = collate([dict(encoded)] * 30)["labels"] != -100
    words = encoded.word_ids()
    for i in range(2, len(words) - 1):
        assert torch.equal(masked[:, i], masked[:, i - 1]) == (words[i] == words[i - 1])


def test_attach_builds_the_table_of_our_runs(run):
    _, ours = lexicon.load(run / "run")
    strings = attach.strings_of(transformers.AutoTokenizer.from_pretrained(run / "hf"))
    assert strings[:255] + strings[256:] == ours.tokens[:255] + ours.tokens[256:] and " the" in strings


def test_an_export_has_no_code_and_gets_the_runs_score(run, data, capsys):
    assert {path.suffix for path in (run / "hf").iterdir()} == {".json", ".md", ".safetensors"}
    evaluate.main([str(run / "hf"), f"--data={data}"])
    assert f"bits/char {result_in(run / 'run')['bits_per_char']:.4f}" in capsys.readouterr().out


def test_a_loader_that_would_give_other_ids_fails(run):
    with pytest.raises(Exception, match=r"load-this-folder-with-AutoTokenizer"):
        transformers.GPT2Tokenizer.from_pretrained(run / "hf")


def test_the_example_goes_from_a_text_file_to_a_stock_model_that_has_learned(prose):
    done = script("examples/text_to_model.py", write_lines(Path("text.txt"), prose[:600]), "model")
    assert done.returncode == 0, done.stderr
    model, tokenizer = (
        auto.from_pretrained("model") for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    ids = torch.tensor([tokenizer.encode(" ".join(prose[:9]))[:128]])
    assert model(ids, labels=ids).loss < torch.tensor(len(tokenizer)).log() - 1


# ---- In tokenizers 1.0 ----

IN_VERSION_1 = """
import json, sys, tokenizers
compiled = tokenizers.Tokenizer.from_file("tokenizer.json").compile()
ids = [compiled.encode(text).ids for text in json.load(sys.stdin)]
print(json.dumps([ids, [compiled.decode(own) for own in ids]]))
"""


@pytest.fixture(scope="module")
def any_script():
    """Characters of all lengths and classes, which come often enough to share pieces, and runs past the limit of 64."""
    rng = random.Random(0)
    letters = [chr(rng.randrange(low, high)) for low, high in pairwise([0, 0x80, 0x800, 0xD800]) for _ in range(30)]
    bits = [*letters, *"𐐀𐐨😀𝟙\U0010ffff\u3000\xa0'’\\]^-", *"      ", "é" * 70, "٣" * 70, "…" * 70, " " * 70]
    return [*tricky_texts(0), *("".join(rng.choices(bits, k=rng.randrange(1, 20))) for _ in range(600))]


@pytest.fixture(params=["saved", "masking", "export"])
def original(request, any_script, run):
    if request.param == "export":
        return Tokenizer.from_file(str(run / "hf/tokenizer.json"))
    return train_tokenizer(any_script * 2, 3000, list(MASKED.values()) if request.param == "masking" else [])


def test_the_form_for_version_1_has_the_same_tokens_words_and_offsets(original, any_script):
    before, converted = original.to_str(), lexicon.for_tokenizers_1(original)
    for text in [*any_script, "The [MASK] is\nhere"]:
        ours, other = original.encode(text), converted.encode(text)
        assert (ours.ids, ours.word_ids) == (other.ids, other.word_ids), text
        assert all(a == b or text[slice(*b)] == "\n" for a, b in zip(ours.offsets, other.offsets, strict=True)), text
    assert original.to_str() == before


@pytest.mark.skipif("TOKENIZERS_1" not in os.environ, reason="TOKENIZERS_1 names no folder with tokenizers 1.0")
def test_version_1_loads_that_form_and_gives_the_same_ids_and_text(original, any_script):
    lexicon.for_tokenizers_1(original).save("tokenizer.json")
    texts, env = [*any_script, "The [MASK] is\nhere"], os.environ | {"PYTHONPATH": os.environ["TOKENIZERS_1"]}
    said = subprocess.check_output([sys.executable, "-c", IN_VERSION_1], input=json.dumps(texts), text=True, env=env)
    ids = [original.encode(text).ids for text in texts]
    assert json.loads(said) == [ids, [original.decode(own) for own in ids]]


@pytest.mark.skipif("TOKENIZERS_1" not in os.environ, reason="TOKENIZERS_1 names no folder with tokenizers 1.0")
def test_training_under_version_1_names_the_version_to_install():
    done = script("portable.py", env={"PYTHONPATH": os.environ["TOKENIZERS_1"]})
    assert done.stderr.endswith("cannot train a tokenizer; run pip install 'tokenizers<1'\n")


def test_only_a_portable_tokenizer_is_converted_and_only_once(stock):
    for other in Tokenizer(stock.model), lexicon.for_tokenizers_1(stock):
        with pytest.raises(ValueError, match="takes a portable tokenizer"):
            lexicon.for_tokenizers_1(other)


# ---- Showing ----


def shown(folder, text, capsys):
    capsys.readouterr()
    tokenize_words.main([f"--show={folder}", f"--text={text}"])
    return capsys.readouterr().out.removesuffix("\n")


def test_a_folder_of_shards_loads_with_autotokenizer_and_ends_with_a_summary(data, capsys):
    tokenize_words.main([f"--data={data}", "--tokenizer=portable", "--out=tokens"])
    said, splits = capsys.readouterr().out.splitlines(), corpus.load(str(data))
    theirs, ids = transformers.AutoTokenizer.from_pretrained("tokens"), shards.Stream(Path("tokens"), "valid")[:]
    assert theirs.encode("".join(paragraph + "\n" for paragraph in splits["valid"])) == ids.tolist()
    assert len(theirs) == train_tokenizer(splits["train"]).get_vocab_size() + 1

    sentences = [line[2:] for line in said if line.startswith("  ")]
    assert len(sentences) == 6 and all(sentence in "\n".join(splits["valid"]) for sentence in sentences[::2])
    assert [shown("tokens", sentence, capsys) for sentence in sentences[::2]] == sentences[1::2]
    per_word = (len(ids) - splits["valid"].paragraphs) / len(" ".join(splits["valid"]).split())
    assert said[-2] == f"{per_word:.2f} tokens per word" and " -s " in said[-1]


def test_every_kind_is_shown_so_that_a_person_can_read_it(kind, data, capsys):
    tokenize_words.main([f"--data={data}", f"--tokenizer={kind}", "--vocab=1200", "--paras=400", "--out=tokens"])
    assert ("commonest operators: ‹" in capsys.readouterr().out) == kind.startswith(("morph", "lex"))
    line = shown("tokens", "The objects é 안\t~", capsys)
    assert "é‹2 tokens›" in line and "안‹3 tokens› ‹U+0009› ~" in line and line.count("|") == 3
    assert line.startswith("‹cap› the | ") == kind.startswith(("morph", "portable"))
    assert ("object ‹noun.plural›" in line) == (kind in ("morph", "lex-v6", "lex-v3")) or kind == "morph-shuf"


@pytest.mark.parametrize("arm", ["morph", "bpe-trained", "portable"])
def test_a_run_and_its_export_are_shown_alike(arm, flags, capsys):
    train.main([*flags, f"--arm={arm}", "--steps=1", "--out=run"])
    export.main(["run", "--out=hf"])
    assert shown("run", SENTENCE, capsys) == shown("hf", SENTENCE, capsys) != SENTENCE


def test_with_no_text_each_line_of_stdin_is_shown(stock, capsys, monkeypatch):
    Path("saved").mkdir(), stock.save("saved/tokenizer.json")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffThe class\r\n\r\nthe name.\n".encode())))
    tokenize_words.main(["--show=saved"])
    assert capsys.readouterr().out == "‹cap› the | class\n\n‹join› the | name .\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café".encode("latin-1"))))
    with pytest.raises(cli.InputError, match="not UTF-8"):
        tokenize_words.main(["--show=saved"])


@pytest.mark.parametrize("kind", ["portable", "bpe-trained"])
def test_no_two_texts_are_shown_alike(kind, prose):
    splitter = display.of_tokenizer(tokenize_words.fit(kind, prose, 600))
    texts = {
        "".join(bits) for n in (1, 2, 3) for bits in product(["a", " ", "|", "␣", "‹cap›", "A", "‹bar›"], repeat=n)
    }
    assert len({splitter.line(text) for text in texts}) == len(texts)


def test_a_folder_with_no_tokenizer_and_a_tiny_text_are_refused():
    with pytest.raises(cli.InputError, match="has no tokenizer"):
        tokenize_words.main(["--show=.", "--text=a"])
    with pytest.raises(cli.InputError, match="needs at least 100"):
        tokenize_words.fit("portable", ["a"], 300)


def test_the_manuals_snippet_saves_a_folder_that_loads(prose):
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/PORTABLE.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(snippet, {"paragraphs": prose})
    theirs = transformers.AutoTokenizer.from_pretrained("my-tokenizer")
    assert theirs.tokenize("The the")[1:] == ["Ġthe"] * 2 and theirs.eos_token_id != theirs.pad_token_id
    assert theirs(["the", "the the"], padding=True).input_ids[0][-1] == theirs.pad_token_id


@pytest.mark.parametrize("cuts", [None, lexicon.learn_cuts])
def test_a_word_seen_once_is_spelled_however_many_tokens_are_allowed(cuts, prose):
    tokenizer = lexicon.train_tokenizer([*prose[:200], "a zyzzyva, a quokka and a quokka"], 50000, cuts=cuts)
    assert len(tokenizer.encode(" zyzzyva").ids) > 2 >= len(tokenizer.encode(" quokka").ids)


def test_a_part_that_no_whole_word_uses_is_no_piece():
    """`walking` is cut, but the uncut `walk` and `ing` spell it more cheaply."""
    words = Counter({"walking": 2, "walk": 900, "ing": 900})
    parts = Counter({"wal": 2, "king": 2, "walk": 900, "ing": 900})
    assert "king" in portable.learn_pieces(parts, 300)
    assert set(portable.learn_pieces(words, 300, parts)) == {"walk", "ing"}
