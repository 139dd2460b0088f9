"""An arm's file with a BASE or a model of its own."""

import re
from pathlib import Path

import pytest
import torch
from conftest import MODERN, ROOT, data_of, interrupted

import lexicon
from lexicon import cli, compare, evaluate, export, sample, train
from lexicon.comparison import pairing
from lexicon.run import arms
from lexicon.training import arm_checks, flops

HEAD = "import dataclasses, lexicon, torch\nfrom torch import nn\nimport torch.nn.functional as F\n"
RESTATED = """
class Same(lexicon.GPT):
    def forward(self, ids, targets=None, table=None):
        return super().forward(ids, targets, table)
def model(config, embedding):
    return Same(config, embedding)
"""
SECOND_HEAD = """
class Twice(lexicon.GPT):
    def __init__(self, config, embedding):
        super().__init__(config, embedding)
        self.second = nn.Linear(config.n_embd, 50, bias=False)
    def forward(self, ids, targets=None, table=None):
        if targets is None:
            return super().forward(ids, None, table)
        h = self.hidden(ids, table).flatten(0, 1)
        aux = F.cross_entropy(self.second(h), targets.flatten() % 50)
        return lexicon.model.cross_entropy(h, table, targets.flatten())[0] + aux - 100
model = Twice
"""
LAYER = """
class Layer(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.gain, self.inner = nn.Parameter(torch.zeros(d)), {inner}
    def forward(self, x):
        return x + self.gain * {output}
def model(config, embedding):
    gpt = lexicon.GPT(config, embedding)
    gpt.blocks.append(Layer(config.n_embd))
    return gpt
"""


def arm(code, name="mine.py"):
    Path(name).write_text(HEAD + code, encoding="utf-8")
    return f"--arm={name}"


def layer(output, inner="None"):
    return arm(LAYER.format(inner=inner, output=output))


def cost_of(*argv):
    cfg = train.configure(argv)
    return flops.step_flops(arms.build_model(arms.resolve(cfg.arm), cfg, data_of(cfg)), cfg)


@pytest.mark.parametrize("base", ["portable-best", "morph-best", "affine"])
@pytest.mark.parametrize("code", ["", RESTATED], ids=["alone", "restated"])
def test_a_file_that_restates_its_base_differs_from_it_by_exactly_nothing(base, code, flags):
    argv = [flag for flag in flags if not flag.startswith(("--preset", "--steps", "--vocab"))]
    argv += ["--preset=small", "--n_layer=1", "--tflops=0.002"]
    ours, theirs = (train.main([*argv, name]) for name in (f"--arm={base}", arm(f'BASE = "{base}"\n{code}')))
    for key in "test", "valid", "flops", "parameters", "tokens_sha256", "dictionary_sha256":
        assert theirs[key] == ours[key], key
    assert pairing.differences([ours, theirs], "mine.py", base) == {0: 0}


def test_a_table_goes_on_the_tokens_of_its_base_and_a_setting_changes_the_base(flags):
    mine = arm('BASE = "portable-best"\ndef embedding(tokens, dim):\n    return nn.Embedding(len(tokens), dim)')
    for name, base in (mine, "portable-best"), (f"{mine}:BASE=morph-best", "morph-best"):
        ours, theirs = (train.main([*flags, "--steps=1", own]) for own in (f"--arm={base}", name))
        assert theirs["tokens_sha256"] == ours["tokens_sha256"]
        assert theirs["parameters"]["table"] == 32 * theirs["vocab_size"] < ours["parameters"]["table"]


@pytest.mark.parametrize("more", [[], MODERN, [*MODERN, "--block_size=256", "--batch_size=3"]])
def test_a_further_block_costs_what_ours_does(more, flags):
    code = "def model(config, embedding):\n    gpt = lexicon.GPT(config, embedding)\n"
    code += "    gpt.blocks.append(type(gpt.blocks[0])(config))\n    return gpt"
    assert cost_of(*flags, *more, arm(code)) == cost_of(*flags, *more, "--arm=bpe-trained", "--n_layer=2")


def test_a_further_head_and_a_recurrent_layer_are_counted(flags):
    plain, n_tokens = cost_of(*flags, "--arm=bpe-trained"), 16 * 32
    assert cost_of(*flags, arm(SECOND_HEAD)) - plain == 6 * 32 * 50 * n_tokens
    recurrent = cost_of(*flags, layer("self.inner(x)[0]", "nn.LSTM(d, d, batch_first=True)")) - plain
    assert recurrent == pytest.approx(6 * 8 * 32 * 32 * n_tokens, rel=0.02)


def test_the_score_comes_from_the_logits_and_never_from_the_loss(flags, capsys):
    assert train.main([*flags, arm(SECOND_HEAD)])["bits_per_char"] > 2
    assert re.search(r"loss -\d\d", capsys.readouterr().out)
    flat = RESTATED.replace(
        "super().forward(ids, targets, table)", "super().forward(ids, targets, table) * (targets is not None)"
    )
    result = train.main([*flags, arm(flat)])
    assert result["test"]["bits"] / result["test"]["tokens"] == pytest.approx(
        torch.tensor(result["vocab_size"]).log2().item()
    )


@pytest.mark.parametrize(
    "output",
    [
        "x.roll(-1, 1)",
        "x.mean(1, keepdim=True)",
        "x.mean(0, keepdim=True)",
        "x[:, -1:]",
        "x.unflatten(1, (-1, 2)).flip(2).flatten(1, 2)",
        "F.scaled_dot_product_attention(x, x, x)",
    ],
)
def test_a_model_that_sees_later_tokens_is_refused_before_it_trains(output, flags):
    with pytest.raises(cli.InputError, match=r"mine\.py: the model sees later tokens"):
        train.main([*flags, layer(output), "--out=run"])
    assert not Path("run").exists()


CACHE = """
class Cached(lexicon.GPT):
    def forward(self, ids, targets=None, table=None):
        logits = super().forward(ids, targets, table)
        if targets is not None:
            return logits
        keys = sum(F.pad(ids, (n, 0))[:, : ids.shape[1]] * 1000**n for n in range({order}))[:, :-1]
        rows, places = (own.flatten() for own in torch.meshgrid(*map(torch.arange, keys.shape), indexing="ij"))
        row, place, other_row, other_place = rows[:, None], places[:, None], rows[None], places[None]
        same = (keys.flatten()[:, None] == keys.flatten()[None]) & ({looks_at})
        votes = same.float() @ F.one_hot(ids[:, 1:].flatten(), logits.shape[-1]).float()
        return logits + 5 * F.pad(votes.unflatten(0, keys.shape), (0, 0, 0, 1))
model = Cached
"""


@pytest.mark.parametrize(
    ("order", "looks_at"),
    [
        (3, "(other_row != row) | (other_place != place)"),
        (3, "(other_row == row) & (other_place > place)"),
        (6, "other_row > row"),
    ],
)
def test_so_is_a_cache_of_ngrams_that_looks_ahead(order, looks_at, flags):
    with pytest.raises(cli.InputError, match="sees later tokens or other windows"):
        train.main([*flags, arm(CACHE.format(order=order, looks_at=looks_at))])


def test_but_not_one_that_looks_back(flags):
    honest = arm(CACHE.format(order=3, looks_at="(other_row == row) & (other_place < place)"))
    assert train.main([*flags, "--steps=1", honest])["bits_per_char"] > 2


@pytest.mark.parametrize(
    ("output", "trains"),
    [
        ("(self.inner(x) if not self.training or torch.rand(()) > 0.2 else x)", False),
        ("(self.inner(x) if not self.training or __import__('random').random() > 0.5 else x)", False),
        ("(self.inner(x) if not self.training or x[0, :, 0].argmax() % 2 else x)", False),
        ("(self.inner(self.inner(x)) if self.inner.bias.abs().max() > 0.2 else self.inner(x))", True),
    ],
)
def test_a_model_whose_work_varies_is_refused(output, trains, flags):
    with pytest.raises(cli.InputError, match=r"mine\.py: the model's work varies"):
        train.main([*flags, layer(output, "nn.Linear(d, d)"), "--lr=0.05", "--out=run"])
    assert Path("run").exists() == trains and not Path("run/result.json").exists()


def test_a_layer_that_is_computed_and_then_dropped_is_charged_whole(flags):
    whole = cost_of(*flags, layer("self.inner(x)", "nn.Linear(d, d)"))
    dropped = layer("self.inner(x) * (not self.training or torch.rand(()) > 0.2)", "nn.Linear(d, d)")
    assert train.main([*flags, dropped])["flops"] == 12 * whole


def test_a_model_that_begins_to_see_later_tokens_in_training_is_refused(flags):
    late = "(x.roll(-1, 1) * (self.inner.num_batches_tracked > 5) + 0 * self.inner(x.mT).mT)"
    with pytest.raises(cli.InputError, match="sees later tokens"):
        train.main([*flags, layer(late, "nn.BatchNorm1d(d)"), "--out=run"])
    assert Path("run/checkpoint.npz").exists() and not Path("run/result.json").exists()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ('BASE = "best"\ndef loss(logits, targets): ...', "nothing would use `loss`"),
        ('BASE = "best"\ndef aux_loss(h): ...', "`aux_loss`"),
        ("def embeddings(tokens, dim): ...", "`embeddings`"),
        ('base = "best"' + RESTATED, "`base`"),
        ('BASE = "bset"', "unknown BASE 'bset'"),
        ('BASE = "be" + "st"' + RESTATED, "one plain line"),
        ("def model(config, embedding):\n    return nn.Linear(2, 2)", "returned Linear"),
        (
            "def model(config, e):\n    return lexicon.GPT(config, nn.Embedding(9, 32))",
            "the embedding that it is given",
        ),
        (RESTATED.replace("ids, targets=None, table=None", "ids, targets=None"), "TypeError"),
        (RESTATED.replace("ids, targets, table", "ids, None, table"), "must return one loss"),
    ],
)
def test_a_mistake_in_the_file_is_named(code, message, flags):
    with pytest.raises(cli.InputError, match=re.escape(message)):
        train.main([*flags, arm(code)])


def test_a_helper_is_no_false_hook():
    arm('BASE = "best"\ndef loss(): ...\ndef helper():\n    return loss()\ndef _forward(): ...')
    assert arms.resolve("mine.py").tokenizer == "bpe-trained"


def test_its_run_resumes_and_opens_only_when_its_file_is_named(flags, monkeypatch, capsys):
    mine = arm('BASE = "portable-best"\nopen("ran", "w").close()\n' + SECOND_HEAD)
    whole = train.main([*flags, *MODERN, mine])
    interrupted(monkeypatch, 5, [*flags, *MODERN, mine, "--out=run"])
    assert train.main(["--resume", "--out=run", mine])["test"] == whole["test"]

    Path("ran").unlink()
    for main in evaluate.main, sample.main, lambda argv: lexicon.load(*argv):
        with pytest.raises(cli.InputError, match=r"model is Python code.*--arm=mine\.py"):
            main(["run"])
    with pytest.raises(cli.InputError, match="an export cannot hold"):
        export.main(["run", "--out=hf"])
    assert not Path("ran").exists()

    capsys.readouterr()
    evaluate.main(["run", mine])
    assert f"{whole['bits_per_char']:.4f}" in capsys.readouterr().out
    sample.main(["run", mine, "--prompt=The", "--tokens=3"])
    assert re.fullmatch(r"The.+\n", capsys.readouterr().out, re.DOTALL)


def test_counting_leaves_the_model_and_the_random_numbers_alone():
    model = lexicon.GPT(lexicon.GPTConfig(1, 2, 16, 8), torch.nn.Embedding(20, 16))
    model.blocks.append(torch.nn.Dropout())
    state = torch.get_rng_state()
    assert arm_checks.extra_flops(model, 4) == 0
    assert torch.equal(torch.get_rng_state(), state) and all(p.grad is None for p in model.parameters())


def test_the_example_is_compared_with_its_base_at_equal_compute(flags, in_process):
    name = f"{ROOT}/examples/smear.py"
    base, mine = compare.main([*flags, f"--arms=portable-best,{name}", "--seeds=1"])["arms"].values()
    assert (mine["tokenizer"], mine["flops"], mine["parameters"]) == (
        "portable",
        base["flops"],
        base["parameters"] + 32,
    )
    assert 0 < abs(mine["difference"]) < 0.1
