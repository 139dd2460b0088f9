import hashlib
import io
import random
import re
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import CPU, ROOT, data_of, interrupted, result_in, write_lines

import lexicon
from lexicon import cli, compare, corpus, evaluate, settings, train
from lexicon.corpus import downloads
from lexicon.run import checkpoint, config, timing
from lexicon.training import compressor, optim
from lexicon.training.batches import Batches

NOISY = ["--dropout=0.1", "--table_dropout=0.2", "--recut=0.5", "--steps=20"]


def chosen(chars, *flags):
    cfg = train.configure(["--preset=auto", "--device=cpu", *flags])
    cfg = config.for_text(cfg, corpus.Text(list, 0, chars, chars, hashlib.sha256().hexdigest()))
    return config.for_tokens(cfg, cfg.vocab, chars // 4)


def test_any_text_and_budget_get_a_sound_model_and_all_arms_the_same_shape():
    rng = random.Random(0)
    for _ in range(60):
        chars, tflops = int(10 ** rng.uniform(4, 8)), 10 ** rng.uniform(-1, 5)
        ours, baseline = (chosen(chars, f"--tflops={tflops}", *arm) for arm in ([], ["--arm=bpe-trained"]))
        settings.check(ours), settings.check(baseline)
        same = "n_layer", "n_embd", "block_size", "batch_size", "copy", "calibrate", "budget"
        assert [getattr(ours, name) for name in same] == [getattr(baseline, name) for name in same]
        assert ours.vocab == baseline.vocab or chars < 20_000
        assert ours.arm == "portable-best" and ours.copy and ours.weight_decay * ours.muon_lr < 0.2
        assert chosen(chars, f"--tflops={4 * tflops}").n_embd >= ours.n_embd


@pytest.mark.parametrize("flag", ["n_embd=48", "vocab=999", "muon_lr=0.5", "recut=0.0", "copy=0", "block_size=64"])
def test_a_flag_beats_the_rule(flag):
    name, value = flag.split("=")
    cfg = chosen(10**6, f"--{flag}")
    assert str(getattr(cfg, name)) == value and name in cfg.departures and cfg.by("n_layer") == "text"


def test_the_logged_choices_repeat_the_run_and_it_ends_beside_a_compressor(data, capsys):
    argv = ["--preset=auto", f"--data={data}", "--tflops=0.01", "--device=cpu"]
    result, log = train.main(argv), capsys.readouterr().out
    assert all(f"{result[f'{of}bits_per_char']:.4f}" in log.splitlines()[-1] for of in ("", "stock_", "ppmd_"))
    assert result["flops"] <= 0.01e12 < result["flops"] * (1 + 1 / result["steps"])
    assert train.main([*argv, *re.search("for this text: (.*)", log)[1].split()])["test"] == result["test"]


@pytest.mark.parametrize("arm", ["portable-best", "bpe-trained"])
def test_a_kill_at_any_step_resumes_to_the_same_score(auto_flags, arm, monkeypatch, capsys):
    argv = [*auto_flags, *NOISY, f"--arm={arm}"]
    whole = train.main(argv)
    for step in 0, 7, 19:
        interrupted(monkeypatch, step, [*argv, f"--out={step}"])
        assert train.main(["--resume", f"--out={step}", "--device=cpu"])["test"] == whole["test"]
    assert train.main(["--resume", "--out=7", "--device=cpu"])["calibration"] == whole["calibration"]
    evaluate.main(["7", "--device=cpu", "--adapt", "--adapt_lr=0"])
    for line in capsys.readouterr().out.splitlines()[-2:]:
        assert f"bits/char {whole['bits_per_char']:.4f}" in line


def test_the_test_split_chooses_nothing(auto_flags, data, prose):
    for name in "train", "valid":
        write_lines(Path(f"other/{name}.txt"), (data / f"{name}.txt").read_text(encoding="utf-8").splitlines())
    write_lines(Path("other/test.txt"), ["Quokka quokka quokka."] * 9)
    train.main([*auto_flags, "--out=a"]), train.main([*auto_flags, "--data=other", "--out=b"])
    torch.testing.assert_close(*(checkpoint.load(Path(run), "folded")[1][0] for run in "ab"), atol=0, rtol=0)


def test_the_model_that_is_kept_is_the_average_of_the_steps(flags, monkeypatch):
    seen, step = [], optim.Average.step

    def noting(self):
        seen.append(self.param_groups[0]["params"][-1].detach().clone())
        step(self)

    monkeypatch.setattr(optim.Average, "step", noting)
    train.main([*flags, "--arm=free", "--average=0.5", "--out=run"])
    weights = torch.arange(12.0)  # under --average=0.5, a step counts in proportion to its number
    expected = torch.tensordot(weights / weights.sum(), torch.stack(seen), 1)
    torch.testing.assert_close(checkpoint.load(Path("run"), "folded")[1][0]["norm.bias"], expected)


@pytest.mark.parametrize("arm", ["portable-best", "bpe-trained", "morph-best"])
def test_recut_tokens_spell_the_same_text_on_any_number_of_processes(auto_flags, arm):
    cfg = train.configure([*auto_flags, f"--arm={arm}", "--recut=0.9"])
    data = data_of(cfg)
    machines = [CPU, *(SimpleNamespace(device=CPU.device, rank=rank, world=2) for rank in (0, 1))]
    batches, *shares = (Batches(data.streams["train"], cfg, m, data.tokenizer.spellings) for m in machines)
    for step in range(5):
        plain, cut = batches.at(step), batches.at(step, recut=True)
        assert not torch.equal(plain, cut) and torch.equal(shares[1].at(step, recut=True), cut[1::2])
        for rows in zip(plain, cut, strict=True):
            whole, start = (b"".join(data.tokenizer.spellings[i] for i in row) for row in rows)
            assert whole.startswith(start)


def test_a_users_model_is_compared_under_auto(auto_flags, in_process):
    arms = f"--arms=bpe-trained,{ROOT / 'examples/smear.py'}"
    answer = compare.main([*auto_flags, arms, "--seeds=1"])
    results = [result_in(row["runs"][0]) for row in answer["arms"].values()]
    assert all(run["bits_per_char"] < run["stock_bits_per_char"] for run in results)
    assert all(run["calibration"]["temperature"] != 1 for run in results)
    with pytest.raises(cli.InputError, match="--tflops"):
        compare.main([*auto_flags[:2], arms, "--minutes=2"])


def test_minutes_become_the_tflops_that_fill_them_and_a_resumed_run_keeps_those(data, monkeypatch, capsys):
    rehearse = timing.rehearse

    def at_a_known_pace(cfg, arm, data, machine, seconds):
        return rehearse(cfg, arm, data, machine)._replace(step_seconds=100, scoring_seconds=450)

    monkeypatch.setattr(timing, "rehearse", at_a_known_pace)
    monkeypatch.setitem(timing.FIRST_GUESS, "cpu", 1e-5)
    argv = ["--preset=auto", f"--data={data}", "--device=cpu"]
    interrupted(monkeypatch, 5, [*argv, "--minutes=60", "--compile=false"])
    flag = re.search(r"(--tflops=\S+) in place of", capsys.readouterr().out)[1]
    monkeypatch.delattr(timing, "rehearse")
    resumed = train.main([*argv, "--minutes=60", "--resume"])
    assert resumed["steps"] == 31 and resumed["test"] == train.main([*argv, flag])["test"]
    with pytest.raises(cli.InputError, match="--minutes"):
        train.main([*argv, flag, "--minutes=2"])


def test_the_compressors_score_is_what_the_text_adds_to_its_file(data):
    import pyppmd

    splits = corpus.load(str(data))
    known, text = ((data / f"{name}.txt").read_bytes() for name in ("train", "test"))
    sizes = [len(pyppmd.compress(some, max_order=6, mem_size=512 << 20)) for some in (known + text, known)]
    assert compressor.bits_after(known, text, "I", 6) == pytest.approx(8 * np.subtract(*sizes), abs=64)
    assert compressor.ending(splits["train"], 300) == known[-301:].partition(b"\n")[2]


def test_shakespeare_is_scored_on_its_last_tenth_blank_lines_and_all(auto_flags, prose, monkeypatch):
    text = "".join(f"{line} \n" + "\n" * (i % 3) for i, line in enumerate(prose))
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    monkeypatch.setattr(urllib.request, "urlopen", lambda *_, **__: io.BytesIO(text.encode()))
    with pytest.raises(cli.InputError, match="not nanoGPT's"):
        corpus.load("shakespeare")
    monkeypatch.setattr(downloads, "SHAKESPEARE_SHA256", hashlib.sha256(text.encode()).hexdigest())
    read = {name: "".join(line + "\n" for line in split) for name, split in corpus.load("shakespeare").items()}
    cut = int(0.9 * len(text))
    assert read["test"] == text[cut:] and text[:cut].startswith(read["train"] + read["valid"])
    assert train.main([*auto_flags, "--data=shakespeare", "--steps=2"])["test"]["chars"] == len(text) - cut


def test_without_a_network_shakespeare_says_where_a_copy_goes(offline, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    with pytest.raises(cli.InputError, match=r"save a copy as cache.lexicon.shakespeare\.txt"):
        corpus.load("shakespeare")


def test_a_users_model_cannot_show_the_future_to_the_copy_head_alone(auto_flags):
    Path("mine.py").write_text("""
import lexicon
class Mine(lexicon.GPT):
    def hidden(self, ids, table):
        return super().hidden(ids, table).roll(-1, 1)
    def forward(self, ids, targets=None, table=None):
        h = super().hidden(ids, self.table())
        return h @ self.table().T if targets is None else self.head_loss(h, table, targets)
def model(config, embedding):
    return Mine(config, embedding)
""")
    assert train.main([*auto_flags, "--arm=mine.py", "--copy=0", "--steps=1"])["bits_per_char"] > 2
    with pytest.raises(cli.InputError, match="sees later tokens"):
        train.main([*auto_flags, "--arm=mine.py"])


@pytest.mark.parametrize("loss", ["self.head_loss(h, table, y)", "torch.nn.functional.cross_entropy(h @ table.T, y)"])
def test_a_users_own_loss_runs_under_auto(auto_flags, loss):
    Path("mine.py").write_text(f"""
import lexicon, torch
class Mine(lexicon.GPT):
    def forward(self, ids, targets=None, table=None):
        if targets is None:
            return super().forward(ids)
        h, y = self.hidden(ids, table)[:, 1:].flatten(0, 1), targets[:, 1:].flatten()
        return {loss}
def model(config, embedding):
    return Mine(config, embedding)
""")
    result = train.main([*auto_flags, *NOISY, "--arm=mine.py"])
    assert result["bits_per_char"] < result["stock_bits_per_char"]


def test_no_unit_dies_of_a_strong_decay(auto_flags):
    dead = []
    for name, more in {"even": [], "plain": ["--even_units=false"]}.items():
        train.main([*auto_flags, "--steps=150", "--weight_decay=6", "--copy=0", f"--out={name}", *more])
        sizes = lexicon.load(name)[0].blocks[0].mlp_in.weight.norm(dim=1)
        dead.append((sizes < 0.05 * sizes.max()).sum().item())
    assert dead[0] == 0 < dead[1]
