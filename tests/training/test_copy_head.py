import copy
import math
from dataclasses import replace

import constriction
import numpy as np
import pytest
import torch
from conftest import CPU, result_in
from lexicon.model import GPT, CopyHead, GPTConfig, drop, free_embedding
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import lexicon
from lexicon import cli, hardware, train
from lexicon.training import calibration, flops, optim, scoring

CONFIG = GPTConfig(n_layer=1, n_head=2, n_embd=16, block_size=12, trunk="modern", copy=20)


def shaken(module):
    torch.manual_seed(0)
    with torch.no_grad():
        for value in *module.parameters(), *module.buffers():
            value.add_(0.3 * torch.randn_like(value))
    return module.eval()


def plainly(head, h, before, usual):
    """The distribution of the token after `before`, a place at a time. h[j] is the state that predicted token j."""
    i, asked = len(before), head.ask(h[len(before)])
    query, gate, slope, bonuses = asked[: head.WIDTH], asked[head.WIDTH], asked[head.WIDTH + 1], asked[head.WIDTH + 2 :]
    p, offered = gate.exp() * usual, head.offer(h)
    for j in range(max(i - head.memory, 0), i):
        n = 0
        while n < min(j, head.MATCH) and before[j - n - 1] == before[i - n - 1]:
            n += 1
        key = offered[j, : head.WIDTH] + offered[j + 1, head.WIDTH :]
        alike = query @ key / math.sqrt(head.WIDTH) + head.likeness * h[i] @ h[j]
        p[before[j]] += (alike + slope * math.log(i - j) + bonuses[n]).exp()
    return p / p.sum()


@pytest.mark.parametrize("first", [0, 1, 17, 29])
@torch.no_grad()
def test_the_head_is_the_plain_sum_over_earlier_places(first):
    head = shaken(CopyHead(8, memory=11))
    h, targets, usual = torch.randn(2, 30, 8), torch.randint(2, (2, 30)), torch.randn(2, 30, 5).softmax(-1)
    rows = [[plainly(head, h[b], targets[b, :i], usual[b, i]) for i in range(first, 30)] for b in range(2)]
    plain, right = torch.stack([torch.stack(row) for row in rows]), targets[:, first:, None]
    assert_close(head.probabilities(h, targets, usual[:, first:]), plain)
    usual_nats = -usual[:, first:].gather(2, right)[..., 0].log()
    assert_close(head.nats(h, targets, usual_nats), -plain.gather(2, right)[..., 0].log())


def test_a_range_coder_needs_the_reported_bits_of_a_model_with_a_copy_head(auto_run, data):
    lm, text = lexicon.LanguageModel(auto_run), (data / "test.txt").read_bytes().decode()
    ids = [i for line in text.split("\n")[:-1] for i in lm.tokenizer.encode_paragraph(line)]

    def coding_model(reader):
        return constriction.stream.model.Categorical(reader.probabilities()[0].astype(float), perfect=False)

    encoder, reader = constriction.stream.queue.RangeEncoder(), lm.reader([lm.tokenizer.separator])
    for token in ids:
        encoder.encode(token, coding_model(reader))
        reader.advance([token])
    compressed = encoder.get_compressed()
    decoder, reader, decoded = constriction.stream.queue.RangeDecoder(compressed), lm.reader(ids[-1:]), []
    while decoded.count(lm.tokenizer.separator) < text.count("\n"):
        decoded.append(decoder.decode(coding_model(reader)))
        reader.advance(decoded[-1:])
    result = result_in(auto_run)
    assert lm.tokenizer.decode(decoded) == text and len(ids) > 2 * result["calibration"]["memory"]
    assert -8 < 32 * len(compressed) - result["bits_per_char"] * len(text) < 65
    assert result["bits_per_char"] < result["stock_bits_per_char"] - 65 / len(text)


@pytest.mark.parametrize("world", [2, 3, 7])
@pytest.mark.parametrize("n_tokens", [5, 60, 700])
def test_several_processes_give_the_score_of_one(world, n_tokens, monkeypatch):
    model, tokens = shaken(GPT(CONFIG, free_embedding(4, 16))), np.random.default_rng(0).integers(3, size=n_tokens)
    whole = scoring.both_bits(model, tokens, 3, CPU)
    monkeypatch.setattr(hardware.Machine, "sum", lambda self, value: value)
    shares = [scoring.both_bits(model, tokens, 3, replace(CPU, rank=rank, world=world)) for rank in range(world)]
    assert np.sum(shares, 0) == pytest.approx(whole, rel=1e-6)


@pytest.mark.parametrize("leak", ["its own target", "later places"])
def test_a_copy_head_that_sees_the_future_is_refused(leak, monkeypatch):
    model, matches = GPT(CONFIG, free_embedding(4, 16)), CopyHead.matches
    scoring.check_causal(model, CPU)
    if leak == "its own target":
        monkeypatch.setattr(CopyHead, "matches", lambda self, ids, first: matches(self, ids.roll(-1, 1), first))
    else:
        monkeypatch.setattr(CopyHead, "shares", lambda self, scores: scores.softmax(-1))
    with pytest.raises(cli.InputError, match="copy head sees later tokens"):
        scoring.check_causal(model, CPU)


def test_the_loss_is_both_heads_and_the_logits_learn_only_from_their_own():
    model, ids = shaken(GPT(CONFIG, free_embedding(5, 16))), torch.randint(5, (3, 10))
    inputs, targets = ids[:, :-1], ids[:, 1:]
    table = model.table().detach().requires_grad_()
    h = model.hidden(inputs, table).detach()
    usual = torch.nn.functional.cross_entropy((h @ table.T).mT, targets)
    mixed = -model.probabilities(inputs).gather(2, targets[..., None]).log().mean()
    loss = model.head_loss(h, table, targets)
    assert_close(loss, usual + mixed)
    assert_close(torch.autograd.grad(loss, table), torch.autograd.grad(usual, table))


def test_decay_spares_the_copy_head(auto_flags):
    cfg, model = train.configure([*auto_flags, "--weight_decay=3"]), GPT(CONFIG, free_embedding(5, 16))
    optimizers, before = optim.make_optimizers(model, cfg, CPU), copy.deepcopy(model.state_dict())
    optim.set_schedule(optimizers, cfg, 50, 100, 1000)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizers["optimizer"].step()
    assert [name for name, value in model.state_dict().items() if not value.equal(before[name])] == ["embedding.weight"]


def test_its_products_are_charged():
    counted, ids = [], torch.randint(5, (1, 12))
    for config in CONFIG, replace(CONFIG, copy=0):
        with FlopCounterMode(display=False) as counter:
            GPT(config, free_embedding(5, 16))(ids, ids).backward()
        counted.append(counter.get_total_flops() - 12 * flops.flops_per_token(config, 5))
    assert counted[0] - counted[1] == 6 * 12 * 12 * CopyHead.WIDTH // 2  # as in attention, the masked half is free


def test_calibration_undoes_a_sharpened_model_and_a_closed_gate(auto_run, data):
    model, tokenizer = lexicon.load(auto_run)
    lines = (data / "valid.txt").read_text(encoding="utf-8").splitlines()
    tokens = np.concatenate(tokenizer.encode_paragraphs(lines))
    good = scoring.both_bits(model, tokens, tokenizer.separator, CPU)
    with torch.no_grad():
        calibration.scale_logits(model, 1.5, tokens)
        model.copy_head.ask.bias[CopyHead.WIDTH] += 2.5
    assert min(np.divide(scoring.both_bits(model, tokens, tokenizer.separator, CPU), good)) > 1.03
    chosen = calibration.calibrate(model, tokens, tokenizer.separator, CPU, choose_memory=False)
    assert chosen == {"temperature": pytest.approx(1.5, abs=0.04), "memory": 100}
    assert scoring.both_bits(model, tokens, tokenizer.separator, CPU) == pytest.approx(good, rel=0.004)


def test_the_longest_memory_is_chosen_if_it_alone_reaches_a_repeat():
    torch.manual_seed(0)
    head, tokens = CopyHead(8, 1500).eval(), torch.randint(1000, [2000])
    with torch.no_grad():
        head.ask.bias[-head.MATCH :] = torch.tensor([0.0, 15, 15, 15])

    def chosen():
        text = scoring.Reading(torch.zeros(len(tokens), 8), tokens, torch.full([len(tokens)], np.log(1000)))
        with torch.no_grad():
            return calibration.best_trust(copy.deepcopy(head), calibration.directions_of(head, text.h), text, True)[1]

    assert chosen() == 256
    tokens[1900:] = tokens[500:600]
    assert chosen() == 1500


@torch.no_grad()
def test_calibration_finds_that_like_states_are_followed_by_the_same_token():
    torch.manual_seed(0)
    head, tokens = CopyHead(64, 256).eval(), torch.randint(50, [2000])
    head.offer.weight.zero_()
    text = scoring.Reading(torch.randn(50, 64)[tokens], tokens, torch.full([len(tokens)], np.log(50)))
    directions, before = calibration.directions_of(head, text.h), scoring.Memory(head).nats(text).mean()
    calibration.move(head, directions, calibration.best_trust(head, directions, text, False)[0])
    assert before > 3.8 and scoring.Memory(head).nats(text).mean() < 2.5 and head.likeness > 0


def test_a_head_that_was_stored_without_a_likeness_has_none():
    stored, head = shaken(CopyHead(8, 20)).state_dict(), shaken(CopyHead(8, 10))
    del stored["likeness"]
    head.load_state_dict(stored)
    assert (head.likeness, head.memory) == (0, 20)


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_dropout_leaves_out_its_share_and_keeps_the_mean(share):
    torch.manual_seed(0)
    x = drop(torch.ones(50_000, 4), share)
    assert_close((x == 0).float().mean(0), torch.full([4], share), atol=0.01, rtol=0)
    assert x.mean() == pytest.approx(1, abs=0.01)


def test_a_compiled_head_has_the_same_loss_and_views_no_booleans_as_bytes():
    """torch 2.11 cannot compile such a view."""
    model, ids, called = shaken(GPT(CONFIG, free_embedding(4, 16))), torch.randint(4, (2, 13)), []

    def backend(graph, _):
        called.extend((node.target, *node.args[1:2]) for node in graph.graph.nodes if node.op == "call_method")
        return graph

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_close(compiled(ids[:, :-1], ids[:, 1:]), model(ids[:, :-1], ids[:, 1:]))
    assert ("to", torch.uint8) in called and ("view", torch.uint8) not in called
