"""The atlas's controls."""

import json
import random
from pathlib import Path

import atlas
import pytest
import shapes
import torch
from conftest import write_lines

from lexicon import cli, train

DIM, N = 48, 240
PAIRS = [(i, N + i) for i in range(N)]


@pytest.fixture(scope="module")
def wordnet():
    if not Path(atlas.wordnet).is_dir():
        pytest.skip("needs Debian's wordnet-base")
    return atlas.open_wordnet(Path(atlas.wordnet))


def planted(kind):
    """Sources, their images under a known map, and as many other words."""
    torch.manual_seed(0)
    x, d = torch.randn(N, DIM), 3 * torch.randn(DIM)
    v = torch.nn.functional.normalize(torch.randn(DIM, 1), dim=0)
    if kind == "reflection":
        x = x + 30 * torch.randn(N, 1) * v.T  # one mirror matters only if the words vary across it
    y = {
        "translation": x + d,
        "orthogonal": x @ torch.linalg.qr(torch.randn(DIM, DIM)).Q,
        "reflection": x - 2 * x @ v @ v.T + d,
        "affine": x + d + x @ torch.randn(DIM, 8) @ torch.randn(8, DIM) / 4,
        "ridge": x @ torch.randn(DIM, DIM) / 4 + d,
    }[kind]
    return torch.cat([x, y + 0.02 * torch.randn(N, DIM), torch.randn(N, DIM)])


@pytest.mark.parametrize(
    ("kind", "weaker"),
    [
        ("translation", "identity"),
        ("orthogonal", "reflection"),
        ("reflection", "translation"),
        ("affine", "translation"),
        ("ridge", "translation"),
    ],
)
def test_a_planted_map_is_found_by_its_shape_and_not_by_a_weaker_one_or_the_null(kind, weaker):
    found, other = (shapes.measure(planted(kind), shapes.split(PAIRS, 0), shape, 0) for shape in (kind, weaker))
    assert found["top1"] > 0.95 and found["null"] < 0.3 and other["top1"] < 0.3


def test_the_mlp_learns_what_no_translation_can():
    found = shapes.measure(planted("affine"), shapes.split(PAIRS, 0), "mlp", 0)
    assert found["top1"] > 0.7 and found["null"] < 0.3


def test_the_null_moves_a_translation_that_shuffled_targets_leave_alone():
    space = planted("translation")
    true, null = (shapes.teach(space, PAIRS, [], 0, null) for null in (False, True))
    d, same, other = (shapes.translation(x, 0)(torch.zeros(DIM)) for x in (true, true._replace(y=true.y.flip(0)), null))
    assert (d - same).norm() < 1e-4 * d.norm() < 0.5 * d.norm() < (d - other).norm()


def test_no_structured_shape_hides_a_free_map():
    lesson, eye = shapes.teach(planted("ridge"), PAIRS, [], 0), torch.eye(DIM)
    maps = {name: fit(lesson, settings[-1]) for name, (fit, settings) in shapes.SHAPES.items() if name != "mlp"}
    matrix = {name: apply(eye) - apply(0 * eye) for name, apply in maps.items()}
    ranks = {name: torch.linalg.matrix_rank(W - eye, atol=1e-3).item() for name, W in matrix.items()}
    assert [ranks[name] for name in ("identity", "translation", "reflection", "linear", "affine", "ridge")] == [
        *(0, 0, 1),
        *(shapes.RANK, shapes.RANK, DIM),
    ]
    for name in "reflection", "orthogonal":
        torch.testing.assert_close(matrix[name] @ matrix[name].T, eye, atol=1e-4, rtol=0)
    assert not maps["linear"](0 * eye).any() and not maps["orthogonal"](0 * eye).any()


def test_no_word_is_on_both_sides_of_a_tangled_relation():
    rng = random.Random(0)
    pairs = sorted({(rng.randrange(400), rng.randrange(400)) for _ in range(900)})
    parts = shapes.split(pairs, 0)
    train, test = ({word for pair in side for word in pair} for side in parts[:2])
    assert not train & test and 95 <= len(test) <= 102 and len(train) > 200
    assert sorted(pair for side in parts for pair in side) == pairs and parts != shapes.split(pairs, 1)


@pytest.mark.parametrize("shape", ["affine", "mlp"])
def test_neither_the_fit_nor_the_choice_of_its_setting_sees_a_test_word(shape, monkeypatch):
    space, parts, seen = planted("affine"), shapes.split(PAIRS, 0), []
    fit, settings, score = *shapes.SHAPES[shape], shapes.retrieval
    monkeypatch.setitem(shapes.SHAPES, shape, (lambda x, value: seen.extend(x[:3]) or fit(x, value), settings[:2]))
    monkeypatch.setattr(shapes, "retrieval", lambda *args: (args[2] is parts or seen.append(args[0]), score(*args))[1])
    shapes.measure(space, parts, shape, 0)
    held, shown = (torch.nn.functional.normalize(x) for x in (space[torch.tensor(parts.test).ravel()], torch.cat(seen)))
    assert len(seen) == 4 * 3 + 2 and (held @ shown.T).max() < 0.999


def test_any_held_out_target_counts_and_neither_the_source_nor_a_trained_target_competes():
    angles = torch.tensor([0, 0.1, 0.2, 0.9, 2, 2.1, 3])
    space = torch.stack([angles.cos(), angles.sin()], 1) * torch.tensor([1, 1, 1, 9, 1, 1, 1])[:, None]
    test = [(0, 2), (0, 6), (4, 6)]
    assert shapes.retrieval(space, lambda x: x, shapes.Split([], test, [(0, 1)])) == 0.5
    assert shapes.retrieval(space, lambda x: x, shapes.Split([], test, [])) == 0


def test_all_29_relations_point_the_right_way(wordnet, forest, forest_v3):
    expected = {
        "plural": "mouse mice",
        "-ed": "take taken",
        "-tion": "select selection",
        "hypernym": "dog canine",
        "hyponym": "canine dog",
        "antonym": "hot cold",
        "cause": "kill die",
        "entailment": "snore sleep",
        "part meronym": "hand finger",
        "substance holonym": "flour bread",
        "member holonym": "tree forest",
    }
    words = sorted({word for pair in expected.values() for word in pair.split()})
    found = atlas.find_pairs(words, {"parent": forest["parent"] | forest_v3["parent"]}, wordnet)
    spelled = {name: {f"{words[a]} {words[b]}" for a, b in pairs} for name, pairs in found.items()}
    assert len(found) == 29 and all(pair in spelled[name] for name, pair in expected.items())
    assert "dog canine" not in spelled["hyponym"] and "mice mouse" not in spelled["plural"]


def test_spaces_share_their_words_and_a_thin_relation_is_listed(wordnet, flags, gpt2, capsys, monkeypatch):
    run = "ours"
    train.main([*flags, "--arm=free", "--vocab=2000", "--steps=2", f"--out={run}"])
    monkeypatch.setattr(atlas, "open_wordnet", lambda folder: wordnet)
    monkeypatch.setattr(atlas, "MIN_TRAIN", 20)
    monkeypatch.setattr(atlas, "MIN_TEST", 7)
    for name, (fit, settings) in shapes.SHAPES.items():
        monkeypatch.setitem(shapes.SHAPES, name, (fit, settings[:1]))
    atlas.main([f"--spaces=gpt2,{run}", "--out=maps/atlas"])
    result, printed = json.loads(Path("maps/atlas.json").read_text()), capsys.readouterr().out
    ours, theirs = (atlas.read_space(name, None).keys() for name in (run, "gpt2"))
    assert 50 < result["words"] <= len(ours & theirs) and Path("maps/atlas.png").exists()
    plural = result["relations"]["plural"]["scores"]
    assert plural["gpt2"]["translation"]["top1"] > 0.8 > plural[run]["translation"]["top1"]
    assert printed.count("  substance holonym ") == 4 and "too few pairs" in printed


def test_a_missing_wordnet_is_named():
    write_lines(Path("empty/readme"), [])
    with pytest.raises(cli.InputError, match="wordnet-base"):
        atlas.main(["--wordnet=empty"])
