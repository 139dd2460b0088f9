import math
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from lexicon.model import GPT, MODES, AffineEmbedding, GPTConfig, find_links, free_embedding, shuffle_roots
from torch.testing import assert_close

from lexicon import model as model_file
from lexicon.training.head import HeadLoss, fast_cross_entropy

PAST = {word + "ed": ["verb.past", word] for word in ("walk", "talk", "jump", "paint")}
CHAIN = {"painting": ["verb.ger", "paint"], "paintings": ["noun.plural", "painting"]}
FOREST = {"parent": PAST | CHAIN}
AGENTS = {"walker": ["suf.er", "walk"], "talker": ["suf.er", "talk"], "walkers": ["noun.plural", "walker"]}
DERIVED = {"parent": PAST | CHAIN | AGENTS}
TOKENS = [" walk", " walked", " talk", " talked", " jumped", " Walked", " paintings", " paint", " painted", ".", "\n"]
CONFIG = GPTConfig(n_layer=2, n_head=2, n_embd=16, block_size=8)


def trained(tokens=TOKENS, forest=FOREST, mode="affine", derivation=""):
    """An embedding whose operators have left zero."""
    torch.manual_seed(0)
    embedding = AffineEmbedding.from_vocab(tokens, forest, 16, rank=4, mode=mode, derivation=derivation)
    for parameter in embedding.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return embedding


def table_by_the_formula(e, mode, derivation=""):
    def mode_of(slot):
        return derivation if slot.startswith("suf.") else mode

    roots = [word for word in range(len(e.E) + len(e.links)) if word not in e.links]

    def vector(word):
        if word not in e.links:
            return e.E[roots.index(word)]
        name, x = e.links[word][0], vector(e.links[word][1])
        if (own := mode_of(name)) != "translate":
            U, V = (p[[s for s in e.slots if mode_of(s) != "translate"].index(name)] for p in (e.U, e.V))
            half, eye = (U @ V.T - V @ U.T) / 2, torch.eye(len(x))
            x = torch.linalg.solve(eye - half, (eye + half) @ x) if own == "rotate" else x + U @ (V.T @ x)
        return x if own == "linear" else x + e.d[[s for s in e.slots if mode_of(s) != "linear"].index(name)]

    return torch.stack([vector(word) for word in range(e.num_embeddings)])


def assert_same_with_gradients(ours, plain, parameters, **tolerance):
    assert_close(ours, plain, **tolerance)
    parameters, direction = list(parameters), torch.randn_like(plain)
    assert_close(*(torch.autograd.grad(y, parameters, direction) for y in (ours, plain)), **tolerance)


def test_the_docstring_runs_beside_model_py_alone(tmp_path):
    shutil.copy(ROOT / "model.py", tmp_path)
    example = textwrap.dedent(model_file.__doc__.partition("own:\n\n")[2])
    assert len(example.splitlines()) <= 10
    done = subprocess.run([sys.executable, "-E", "-c", example + "print(logits.shape)"], capture_output=True, text=True)
    assert done.stdout == "torch.Size([1, 6, 5])\n", done.stderr


@pytest.mark.parametrize("mode", MODES)
def test_the_table_and_its_gradients_are_the_formulas(mode, forest):
    tokens = TOKENS + [" " + word for word in list(forest["parent"])[::150]]  # some slots fill several blocks
    e = trained(tokens, {"parent": forest["parent"] | CHAIN}, mode).double()
    assert len(e.levels) == 2 and len(e.layout["slot"]) > len(e.slots) + 1
    assert_same_with_gradients(e.table(), table_by_the_formula(e, mode), e.parameters())


@pytest.mark.parametrize("derivation", MODES)
@pytest.mark.parametrize("mode", ["translate", "linear", "affine"])
def test_derivations_compose_with_inflection_along_chains_and_fold(mode, derivation):
    e = trained([*TOKENS, " walkers", " talker"], DERIVED, mode, derivation).double()
    assert_same_with_gradients(e.table(), table_by_the_formula(e, mode, derivation), e.parameters())
    assert torch.equal(e.fold().weight, e.table())


def test_a_rotation_keeps_lengths_and_starts_as_the_identity():
    U, V = torch.randn(2, 3, 16, 4)
    left, right = model_file.orthogonal(U, V)
    Q = torch.eye(16) + left @ right.mT
    assert_close(Q @ Q.mT, torch.eye(16).expand(3, -1, -1), atol=1e-4, rtol=0)
    left, right = model_file.orthogonal(0 * U, V)
    assert (Q - torch.eye(16)).abs().max() > 0.5 and not (left @ right.mT).any()


def test_a_table_with_rotations_compiles_with_no_graph_break():
    e = trained([*TOKENS, " walkers", " talker"], DERIVED, derivation="rotate")
    assert_close(torch.compile(e.table, fullgraph=True, backend="aot_eager")(), e.table())


def test_walked_has_no_parameter_of_its_own():
    def size(tokens):
        return sum(parameter.numel() for parameter in trained(tokens).parameters())

    assert size([" walk", " talk", " talked", " walked"]) == size([" walk", " talk", " talked"])


def test_no_free_map_stands_before_an_operator_and_the_identity_slot_has_no_parameters():
    e = trained([" walk", " walked", "."])
    shapes = {name: tuple(parameter.shape) for name, parameter in e.named_parameters()}
    assert shapes == {"E": (2, 16), "d": (1, 16), "U": (1, 16, 4), "V": (1, 16, 4)}
    assert torch.equal(e.table()[[0, 2]], e.E)


def test_links_keep_space_and_case_and_a_missing_root_gets_a_row():
    words, links = find_links(TOKENS, FOREST)
    assert words[len(TOKENS) :] == [" jump", " Walk", " painting"]
    assert words[links[TOKENS.index(" Walked")][1]] == " Walk"


def test_no_two_tokens_share_a_vector(forest):
    table = trained([" be", " was", " were", "was", " Was", " WAS", " wAs"], forest).table()
    assert len(table.unique(dim=0)) == 7


def test_the_null_changes_every_root_that_it_can_and_differs_by_seed(forest):
    plurals = [" " + word for word, (slot, _) in forest["parent"].items() if slot == "noun.plural"][:200]
    words, links = find_links([*plurals, " walked", " talked"], forest)
    shuffled = shuffle_roots(words, links, seed=0)
    assert sorted(shuffled.values()) == sorted(links.values())
    assert all(shuffled[word][0] == links[word][0] for word in links)
    assert (
        sum(shuffled[word] == links[word] for word in links) <= 2
    )  # a word alone in its group has no one to swap with
    assert shuffled == shuffle_roots(words, links, seed=0) != shuffle_roots(words, links, seed=1)


def test_the_baseline_has_no_bad_init_and_positions_are_no_louder_than_words():
    torch.manual_seed(0)
    model = GPT(GPTConfig(), free_embedding(2000, 384))
    assert [model.table().std().item(), model.position.std().item()] == pytest.approx([0.02, 0.02], rel=0.02)
    ids = torch.randint(2000, (2, 65))
    assert model(ids[:, :-1], ids[:, 1:]).item() == pytest.approx(math.log(2000), abs=0.3)
    trunk = sum(parameter.numel() for part in (model.blocks, model.norm) for parameter in part.parameters())
    assert round(trunk / 1e6, 2) == 10.65


def test_a_token_cannot_see_those_after_it():
    model = GPT(CONFIG, trained())
    a, b = model(torch.tensor([[0, 1, 2, 3], [0, 1, 5, 3]]))
    assert_close(a[:2], b[:2])
    assert not torch.allclose(a[3], b[3])


@pytest.mark.parametrize(
    ("vocab_size", "scale", "dtype", "tolerance"),
    [
        (16, 1, torch.float32, 1e-5),
        (13, 1, torch.float32, 1e-5),  # padded
        (13, 100, torch.float32, 1e-4),  # a target's probability underflows
        (13, 1, torch.bfloat16, 1e-2),
    ],
)
def test_the_chunked_loss_and_its_gradients_are_the_plain_ones(vocab_size, scale, dtype, tolerance):
    torch.manual_seed(0)
    h, table = torch.randn(600, 8, requires_grad=True), (scale * torch.randn(vocab_size, 8)).requires_grad_()
    targets = torch.randint(vocab_size, (600,))
    ours, plain = HeadLoss.apply(h, table, targets, dtype)[0], F.cross_entropy(h @ table.T, targets)
    assert_same_with_gradients(ours, plain, [h, table], rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("length", [model_file.BAND, model_file.BAND + 1, 300, 512])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
def test_attention_in_bands_and_its_gradients_are_the_plain_ones(length, dtype, tolerance):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, length, 8, requires_grad=True) for _ in range(3))
    future = torch.ones(length, length, dtype=torch.bool).triu(1)
    plain = (q @ k.mT / math.sqrt(8)).masked_fill(future, -math.inf).softmax(-1) @ v
    attend = torch.compile(model_file.attend, fullgraph=True, backend="aot_eager", dynamic=False)
    ours = attend(*(x.to(dtype).transpose(1, 2) for x in (q, k, v))).float()
    assert_same_with_gradients(ours, plain.transpose(1, 2).flatten(2), [q, k, v], rtol=tolerance, atol=tolerance)


def test_a_folded_model_gives_the_same_logits_and_has_no_operator_left():
    model, ids = GPT(CONFIG, trained()), torch.randint(len(TOKENS), (2, 8))
    folded = model.fold()
    assert torch.equal(folded(ids), model(ids))
    assert type(folded.embedding) is torch.nn.Embedding
    assert [name for name in folded.state_dict() if name.startswith("embedding")] == ["embedding.weight"]


def test_the_model_compiles_with_no_graph_break():
    model, ids = GPT(CONFIG, trained()), torch.randint(len(TOKENS), (2, 9))
    compiled, x, y = torch.compile(model, fullgraph=True, backend="aot_eager"), ids[:, :-1], ids[:, 1:]
    assert_close(compiled(x), model(x))
    plain = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
    assert_same_with_gradients(compiled(x, y), plain, model.parameters())


def test_the_fast_head_has_the_second_derivative_of_the_plain_one():
    torch.manual_seed(0)
    h, table = (torch.randn(n, 4, dtype=torch.double, requires_grad=True) for n in (6, 9))
    found = []
    for loss in model_file.cross_entropy, fast_cross_entropy:
        (grad,) = torch.autograd.grad(loss(h, table, torch.tensor([0, 8, -1, 3, -100, 3]))[0], h, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), [h, table]))
    assert_close(*found)
