"""The factored table, its controls and ablations, and the scripts that judge it."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import build
from lexicon.model import AffineEmbedding, FactoredEmbedding
from lexicon.tokenize_words import fit
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from lexicon import train
from lexicon.run import arms, checkpoint

FAMILY = [arm for arm in arms.ARMS if arm.startswith("best")]
TOKENS = [" walk", " Walked", "walked", " talked", " jumped", " mice", " mouse", "2", " ", "\ufffd", "\ufffd", ""]


@pytest.fixture(scope="module")
def tokens(prose):
    return fit("bpe-trained", prose, 1500).tokens


def members(embedding):
    """part -> the tokens whose vectors it enters"""
    columns, starts, values = (embedding.layout[f"bags.{name}"] for name in ("columns", "starts", "weights"))
    weights = F.embedding_bag(columns, torch.eye(len(embedding.E)), starts, mode="sum", per_sample_weights=values).T
    return {part: weights[row].nonzero().flatten().tolist() for part, row in embedding.row.items()}


def test_the_table_and_its_gradients_are_the_formulas():
    parts = [{("root", 0): 1, ("own", 0): 0.5}, {("root", 0): 1, "x": 2}, {("root", 1): 1, ("own", 2): 0.5, "x": 3}]
    operators = torch.tensor([[False, False], [True, False], [True, True]])
    e = FactoredEmbedding(parts, operators, dim=6, rank=2).double()
    torch.nn.init.normal_(e.E), torch.nn.init.normal_(e.U)
    assert len(e.E) == 4 and e.row["root", 1] == e.row["own", 2]
    rows = []
    for own, has in zip(parts, operators, strict=True):
        x = sum(weight * e.E[e.row[part]] for part, weight in own.items())
        rows.append(x + sum(U.T @ V @ x for U, V, on in zip(e.U.split(2), e.V.split(2), has, strict=True) if on))
    ours, plain, direction = e.table(), torch.stack(rows), torch.randn(3, 6).double()
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(table, [*e.parameters()], direction) for table in (ours, plain)))


@pytest.mark.parametrize("space", [" ", "Ġ", "▁"])
def test_walked_is_walk_under_its_space_capital_and_slot_and_no_two_tokens_are_alike(space, forest):
    e = FactoredEmbedding.from_vocab([token.replace(" ", space) for token in TOKENS], forest, 8, rank=1)
    found = members(e)
    assert (found["root", "walk"], found["root", "mouse"]) == ([0, 1, 2], [5, 6])
    assert found["slot", "verb.past"] == found["ed>"] == [1, 2, 3, 4] and "lke" not in found
    assert e.layout["applies"][:3].tolist() == [[True, False, False], [True, True, True], [False, False, True]]
    torch.nn.init.normal_(e.E)
    assert len(e.table().unique(dim=0)) == len(TOKENS)


def test_the_null_changes_the_roots_of_inflected_tokens_and_nothing_else(tokens, forest):
    true, null = (build(arm, tokens, forest).embedding for arm in ("best", "best-shuf"))
    a, b = members(true), members(null)
    assert a.keys() == b.keys() and {part[0] for part in a if a[part] != b[part]} == {"root"}
    moved = [i for part in a for i in a[part] if i not in b[part]]
    assert true.layout["applies"][moved, -1].all() and len(moved) > 0.9 * true.n_inflected
    assert torch.equal(true.layout["applies"], null.layout["applies"])


def test_each_ablation_lacks_its_own_part_and_keeps_the_trunk_of_the_baseline(tokens, forest):
    def kinds(model):
        found = {"runs" if isinstance(part, str) else part[0] for part in model.embedding.row}
        return found | ({"operators"} if model.embedding.U.numel() else set())

    models, baseline = {arm: build(arm, tokens, forest) for arm in FAMILY}, build("bpe-trained", tokens, {})
    assert {arm: kinds(models["best"]) - kinds(models[arm]) for arm in FAMILY[2:]} == {
        "best-nodict": {"slot", "class"},
        "best-nospell": {"runs", "first", "last"},
        "best-noown": {"own"},
        "best-noops": {"operators"},
    }
    assert models["best-nodict"].embedding.n_inflected == 0
    for model in models.values():
        assert_close(model.blocks.state_dict(), baseline.blocks.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="unknown part"):
        FactoredEmbedding.from_vocab(tokens, forest, 8, without=["spellings"])


def test_best_folds_to_a_plain_table(flags):
    train.main([*flags, "--arm=best", "--out=best"])
    _, (trained, folded) = checkpoint.load(Path("best"), "model", "folded")
    assert trained["embedding.U"].any()
    assert {name: w.shape for name, w in folded.items() if "embedding" in name} == {"embedding.weight": (800, 32)}


@pytest.mark.parametrize("table", [AffineEmbedding, FactoredEmbedding])
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_average_of_unchanged_weights_is_unchanged(table, use_buffers, tokens, forest):
    embedding = table.from_vocab(tokens, forest, 8)
    averaged = AveragedModel(embedding, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)
    for _ in range(5):
        averaged.update_parameters(embedding)
    assert_close(averaged.module.table(), embedding.table())


@pytest.mark.parametrize("table", [AffineEmbedding, FactoredEmbedding])
def test_a_table_is_built_on_the_meta_device_and_filled_later(table, tokens, forest):
    real = table.from_vocab(tokens, forest, 8)
    with torch.device("meta"):
        empty = table.from_vocab(tokens, forest, 8)
    assert empty.E.is_meta
    empty.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert torch.equal(empty.table(), real.table())


@pytest.mark.parametrize("table", [AffineEmbedding, FactoredEmbedding])
def test_a_vocabulary_may_be_a_dict_in_any_order_and_byte_level(table):
    forest = {"parent": {"päivät": ["plural", "päivä"]}}
    tables = []
    for tokens in [" päivä", ".", " päivät"], {"ĠpÃ¤ivÃ¤t": 2, "ĠpÃ¤ivÃ¤": 0, ".": 1}:
        torch.manual_seed(0)
        tables.append(table.from_vocab(tokens, forest, 8).table())
    assert torch.equal(*tables) and torch.equal(tables[1][0], tables[1][2])
    assert table.from_vocab(["a", "b"], {}, 8).n_inflected == 0


def test_the_preset_gives_each_arm_its_rate_and_both_the_same_compute(flags):
    argv = [flag for flag in flags if flag.startswith(("--data", "--cache", "--device", "--dtype"))]
    argv += ["--preset=small", "--n_layer=1", "--tflops=0.05"]
    best, baseline = (train.main([*argv, f"--arm={arm}"]) for arm in ("best", "bpe-trained"))
    assert best["config"]["table_lr"] < baseline["config"]["table_lr"]
    assert best["flops"] / best["steps"] > baseline["flops"] / baseline["steps"]  # building the table is counted
    assert all(0 <= 0.05e12 - run["flops"] < run["flops"] / run["steps"] for run in (best, baseline))


@pytest.mark.parametrize("table", [AffineEmbedding, FactoredEmbedding])
@pytest.mark.parametrize("training", [False, True])
def test_any_write_to_a_parameter_reaches_the_next_lookup(table, training, tokens, forest):
    embedding, ids = table.from_vocab(tokens, forest, 8), torch.arange(len(tokens))
    with torch.set_grad_enabled(training):
        for row in 5, 6, 7:
            before = embedding(ids)
            embedding.E.data[row, 1] += 1
            assert torch.equal(embedding.weight, embedding.table()) and not torch.equal(embedding(ids), before)


@pytest.mark.parametrize("arm", ["free", "affine", "best"])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_by_example_under_vmap_are_those_of_each_example(arm, tokens, forest):
    model, batch = build(arm, tokens, forest), torch.randint(len(tokens), (3, 1, 9))

    def loss(parameters, ids):
        return torch.func.functional_call(model, parameters, (ids[:, :-1], ids[:, 1:]))

    found = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), batch)
    for i, ids in enumerate(batch):
        expected = torch.autograd.grad(model(ids[:, :-1], ids[:, 1:]), list(model.parameters()))
        assert_close([gradients[i] for gradients in found.values()], list(expected))
