"""An export of a morph run, in the parts of transformers that assume that a token only adds text."""

import pickle
import random
import shutil
from functools import cache, partial
from pathlib import Path

import pytest
import regex
import torch
import transformers
from conftest import MODERN, result_in

import lexicon
from lexicon import evaluate, export, train

TRUST = {"trust_remote_code": True}


@pytest.fixture(scope="module")
def folder(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("morph")
    train.main([*flags, *MODERN, "--arm=morph", "--block_size=256", "--batch_size=2", f"--out={folder / 'run'}"])
    export.main([str(folder / "run"), f"--out={folder / 'hf'}"])
    return folder


@pytest.fixture(scope="module")
def generate(folder):
    return transformers.pipeline("text-generation", str(folder / "hf"), device="cpu", **TRUST)


@pytest.fixture
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder / "hf", **TRUST)


def preferring(ids, prompt):
    """Arguments under which a model goes on from a prompt with these ids, wherever they are allowed."""

    def prefer(input_ids, scores):
        return scores + 1000 * (torch.arange(scores.shape[1]) == ids[input_ids.shape[1] - len(prompt)])

    return dict(logits_processor=transformers.LogitsProcessorList([prefer]), max_new_tokens=len(ids), do_sample=False)


def write(model, tokenizer, text, /, **more):
    prompt = tokenizer.encode("\n")
    arguments = preferring(tokenizer.encode(text), prompt) | more
    return tokenizer.decode(model.generate(torch.tensor([prompt]), **arguments)[0, 1:])


def test_a_streamer_gives_the_text_even_after_the_folder_is_saved_again(generate, tokenizer, prose):
    generate.model.save_pretrained("again"), tokenizer.save_pretrained("again")
    again = transformers.AutoModelForCausalLM.from_pretrained("again", **TRUST)
    texts = ["Bodies were used, and Is it?", "It's \ue001 éé 안녕 WERE", *random.Random(0).sample(prose, 10)]
    for model, text in zip([generate.model, again] * 6, texts, strict=True):
        streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
        assert write(model, tokenizer, text, streamer=streamer) == text == "".join(streamer)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("is", "It is"), ("is used", "It is used"), (",", "It is used,"), (" be", "It is used, to be.")],
)
def test_a_stop_string_matches_the_text_and_not_its_lemmas(stop, expected, generate, tokenizer):
    assert tokenizer.encode(" is")[0] == tokenizer.encode(" be")[0]
    assert (
        write(generate.model, tokenizer, "It is used, to be. More", stop_strings=stop, tokenizer=tokenizer) == expected
    )
    ids, prompt = tokenizer.encode("It is used, to be. More"), tokenizer.encode("1.")
    assert generate("1.", stop_strings=[stop], tokenizer=tokenizer, **preferring(ids, prompt))[0] == {
        "generated_text": "1." + expected
    }


@pytest.mark.parametrize("start", ["It be", "The ob", "It is", "It "])
def test_a_pipeline_prints_what_decode_gives(start, generate, tokenizer):
    prompt, generate = tokenizer.encode(start), partial(generate, suppress_tokens=[tokenizer.eos_token_id])
    for ids in (
        tokenizer.encode(" is")[1:] + tokenizer.encode(" used"),
        tokenizer.encode("ject") + tokenizer.encode(" objects")[1:],
    ):
        (text,), (tokens,) = (
            generate(start, **preferring(ids, prompt), **more) for more in ({}, {"return_tensors": True})
        )
        assert text["generated_text"] == tokenizer.decode(tokens["generated_token_ids"])


def test_offsets_and_other_classes_fail_with_a_message(folder, tokenizer):
    for text in "It is", ["It is", "so"]:
        with pytest.raises(NotImplementedError, match="no offsets"):
            tokenizer(text, return_offsets_mapping=True)
    for other in transformers.GPT2Tokenizer, transformers.Qwen2Tokenizer, transformers.PreTrainedTokenizerFast:
        with pytest.raises(Exception, match="AutoTokenizer"):
            other.from_pretrained(folder / "hf")


def test_added_cls_and_sep_are_inserted(tokenizer):
    plain = tokenizer.encode("It is")
    tokenizer.add_special_tokens({"cls_token": "[CLS]", "sep_token": "[SEP]"})
    tokenizer.save_pretrained("again")
    for own in tokenizer, transformers.AutoTokenizer.from_pretrained("again", **TRUST):
        cls, sep = own.cls_token_id, own.sep_token_id
        assert own("It is", "It is").input_ids == [cls, *plain, sep, *plain, sep]
        assert own.decode(own.encode("It is"), skip_special_tokens=True) == "It is"


def test_its_pickle_does_not_change_with_use(tokenizer, prose):
    before, ids = pickle.dumps(tokenizer), tokenizer.encode("Unheard words, reopened")
    tokenizer.decode(ids)
    assert pickle.dumps(tokenizer) == before and pickle.loads(before).encode("Unheard words, reopened") == ids


def test_evaluate_scores_it_without_running_its_code(folder, data, capsys):
    for path in shutil.copytree(folder / "hf", Path("copy")).rglob("*.py"):
        path.write_text("raise SystemExit('ran')")
    evaluate.main(["copy", f"--data={data}"])
    assert capsys.readouterr().out.split()[-3] == f"{result_in(folder / 'run')['bits_per_char']:.4f}"


def test_lemmas_are_split_into_their_likeliest_pieces(folder, prose):
    tokenizer = lexicon.load(folder / "run")[1]
    score_of = dict(zip(tokenizer.pieces, tokenizer.scores, strict=True))

    @cache
    def best(word):
        ends = [end for end in range(1, len(word) + 1) if word[:end] in score_of]
        return max(score_of[word[:end]] + best(word[end:]) for end in ends) if word else 0

    words = regex.findall(tokenizer.pattern, text := tokenizer.morph.split(" ".join(prose[860:])))
    ids = tokenizer.encode(tokenizer.morph.join(text))
    assert len(ids) > 1.2 * len(words)
    assert sum(tokenizer.scores[i] for i in ids) == pytest.approx(sum(best(word.encode()) for word in words))
