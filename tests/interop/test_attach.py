"""attach, fold and parameter_groups, in other people's models."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import tiktoken
import torch
import transformers
from lexicon.model import FactoredEmbedding
from test_elsewhere import SNIPPETS, Nano
from torch.testing import assert_close

import lexicon
from lexicon.interop import attach

TOKENS = [
    "<pad>",
    *(space + stem + end for space in ("", " ") for stem in ("walk", "Walk", "talk") for end in ("", "ed", "s")),
]
SIZES = dict(vocab_size=24, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
SIZES |= dict(num_key_value_heads=2, pad_token_id=0, bos_token_id=1, eos_token_id=None, head_dim=8)
HOSTS = [("gpt2", True), ("llama", True), ("llama", False), ("gemma", True), ("mamba", True), ("bert", True)]
IDS = torch.randint(1, len(TOKENS), (8, 6), generator=torch.Generator().manual_seed(0))


def kind_of(family):
    return transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM


def host(family="llama", tied=True, dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, tie_word_embeddings=tied)
    return kind_of(family).from_config(config, dtype=dtype).eval()


def trainer_of(model, folder):
    options = dict(max_steps=4, save_steps=2, per_device_train_batch_size=4, use_cpu=True, disable_tqdm=True)
    optimizer = torch.optim.AdamW(lexicon.parameter_groups(model, lr=0.03))
    rows, arguments = (
        [{"input_ids": row, "labels": row} for row in IDS],
        transformers.TrainingArguments(folder, **options),
    )
    return transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))


@pytest.mark.parametrize(("family", "tied"), HOSTS)
def test_a_host_trains_saves_loads_resumes_and_folds_under_trainer(family, tied, forest):
    model = host(family, tied)
    before, classes, keys = model(IDS).logits, [type(m) for m in model.modules()], list(model.state_dict())
    lexicon.attach(model, TOKENS, forest)
    assert torch.equal(model(IDS).logits, before)
    trainer_of(model, "out").train()
    model.tie_weights()
    trained = model.eval()(IDS).logits
    tables = [m for m in model.modules() if isinstance(m, FactoredEmbedding)]
    assert len(tables) == 2 - tied and all(table.E.any() and table.U.any() for table in tables)
    assert_close(kind_of(family).from_pretrained("out/checkpoint-4")(IDS).logits, trained)

    again = lexicon.attach(host(family, tied), TOKENS, forest)
    trainer_of(again, "again").train(resume_from_checkpoint="out/checkpoint-2")
    assert_close(again.eval()(IDS).logits, trained)

    lexicon.fold(model)
    assert [type(m) for m in model.modules()] == classes and list(model.state_dict()) == keys
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == tied
    assert_close(model(IDS).logits, trained)


def trained(model):
    lexicon.attach(model, TOKENS)
    for table in (m for m in model.modules() if isinstance(m, FactoredEmbedding)):
        torch.nn.init.normal_(table.E, std=0.1)
    return model


def test_a_pretrained_gpt2_starts_with_its_own_logits(gpt2):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    with torch.no_grad():
        before = model(IDS).logits
        assert torch.equal(lexicon.attach(model, tokenizer, lexicon.load_dictionary())(IDS).logits, before)
    assert model.transformer.wte.shared.n_inflected > 5000


def test_a_bf16_host_trains_and_folds_in_bf16():
    model = trained(host(dtype=torch.bfloat16))
    output = model(IDS, labels=IDS)
    output.loss.backward()
    assert {p.grad.dtype for p in model.parameters()} == {torch.bfloat16}
    assert torch.equal(lexicon.fold(model)(IDS).logits, output.logits)


@pytest.mark.parametrize("family", ["gpt2", "gemma", "mamba"])
def test_the_table_is_built_once_a_step_and_once_a_generation(family, monkeypatch):
    model, built, table = trained(host(family)), [], FactoredEmbedding.table
    monkeypatch.setattr(FactoredEmbedding, "table", lambda self: built.append(1) or table(self))
    for count in 2, 4:
        model(IDS, labels=IDS).loss.backward()
        torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
        text = model.generate(IDS[:1], max_new_tokens=5, do_sample=False)
        assert len(built) == count
    assert torch.equal(text, lexicon.fold(model).generate(IDS[:1], max_new_tokens=5, do_sample=False))


@pytest.mark.parametrize("tied", [True, False])
def test_a_state_a_copy_and_a_stock_state_each_give_their_own_logits(tied):
    model, stock = trained(host(tied=tied)), host(tied=tied)
    logits, other = model(IDS).logits, lexicon.attach(host(tied=tied), TOKENS)
    other.load_state_dict(model.state_dict())
    for twin in other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(IDS).logits, logits) and torch.equal(lexicon.fold(twin)(IDS).logits, logits)
    model.load_state_dict(stock.state_dict())
    assert torch.equal(model(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("tied", [True, False])
def test_a_resize_a_second_table_and_too_many_tokens_are_refused(tied):
    model = trained(host(tied=tied))
    logits = model(IDS).logits
    with pytest.raises(ValueError, match=r"fold\(\) it first"):
        model.resize_token_embeddings(30, mean_resizing=False)
    with pytest.raises(ValueError, match="already"):
        lexicon.attach(model, TOKENS)
    with pytest.raises(ValueError, match="do not fit"):
        lexicon.attach(host(), TOKENS * 2)
    assert torch.equal(model(IDS).logits, logits)


@pytest.mark.parametrize(
    ("n_tokens", "rows", "fits"), [(9246, 50257, False), (50257, 50304, True), (50295, 51200, True)]
)
def test_a_model_may_have_rows_of_padding_but_not_anothers_tokens(n_tokens, rows, fits):
    model = torch.nn.Sequential(torch.nn.Embedding(rows, 2))
    with (
        nullcontext() if fits else pytest.raises(ValueError, match="9,246 tokens cannot be those of the model's 50,257")
    ):
        assert attach.attached(lexicon.attach(model, ["a"] * n_tokens))


def test_each_kind_of_vocabulary_gives_the_same_strings():
    ranks = {token.encode(): i for i, token in enumerate(TOKENS)}
    encoding = tiktoken.Encoding("x", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    byte_level = {token.replace(" ", "Ġ"): i for i, token in reversed(list(enumerate(TOKENS)))}
    assert attach.strings_of(encoding) == attach.strings_of(byte_level) == attach.strings_of(TOKENS) == TOKENS


def test_the_docs_snippet_trains_a_nanogpt_and_leaves_it_plain():
    (snippet,) = (snippet for snippet in SNIPPETS if "attach(" in snippet)
    model = Nano(len(TOKENS))
    before, keys = model(IDS, IDS)[1], list(model.state_dict())
    exec(snippet, scope := {"model": model, "tokens": TOKENS, "batches": [(IDS, IDS)] * 3})
    assert model(IDS, IDS)[1] < before and list(model.state_dict()) == keys
    assert [group["lr"] for group in scope["optimizer"].param_groups] == pytest.approx([1e-3, 1e-3 / 3])


@torch.no_grad()
def test_a_write_between_two_passes_or_two_generations_is_seen():
    model = trained(host())
    for use in lambda: model(IDS), lambda: model.generate(IDS[:1], max_new_tokens=2):
        use()
        model.get_input_embeddings().shared.E.data[1:, 1] += 1
        assert torch.equal(model(IDS).logits, lexicon.fold(copy.deepcopy(model))(IDS).logits)
    assert "generate" not in vars(lexicon.fold(model))
