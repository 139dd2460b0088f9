import shutil
from pathlib import Path

import pytest
from conftest import ROOT, interrupted, result_in, write_lines

import lexicon
from lexicon import cli, corpus, evaluate, train

HERE = ["--device=cpu", "--dtype=fp32", "--batch_size=8", "--steps=10"]


@pytest.fixture
def new_text():
    return f"--data={write_lines(Path('new.txt'), list(corpus.read_demo())[2000:2600])}"


def test_a_run_goes_on_with_the_first_ones_tokens_and_weights(auto_run, auto_flags, new_text):
    still = ["--lr=1e-9", "--table_lr=1e-9", "--muon_lr=1e-9", "--calibrate=false"]
    result = train.main([f"--init={auto_run}", new_text, *HERE, *still, "--out=run"])
    (first, old), (second, new) = lexicon.load(auto_run), lexicon.load("run")
    assert new.to_json() == old.to_json() and second.config.n_embd == first.config.n_embd
    assert result["config"]["preset"] == "auto" and result["init_sha256"]
    afresh = train.main([*auto_flags, new_text, *HERE])
    went_on = train.main([f"--init={auto_run}", new_text, *HERE])
    assert went_on["bits_per_char"] < result["bits_per_char"] < 0.95 * afresh["bits_per_char"]


@pytest.mark.parametrize("arm", ["affine", "morph-best", ROOT / "examples/capitals.py", ROOT / "examples/smear.py"])
def test_any_arm_goes_on_and_resumes_without_the_first_run(flags, arm, new_text, monkeypatch):
    train.main([*flags, f"--arm={arm}", "--out=first", *(["--source=simplemma"] if arm == "morph-best" else [])])
    argv = ["--init=first", new_text, f"--arm={arm}", *HERE]
    whole = train.main(argv)
    interrupted(monkeypatch, 5, [*argv, "--out=run"])
    shutil.rmtree("first")
    assert train.main([*argv, "--out=run", "--resume"])["test"] == whole["test"]
    assert lexicon.LanguageModel("run", str(arm)).tokenizer.vocab_size == whole["vocab_size"]


def test_text_that_any_earlier_run_was_trained_on_is_never_held_out(auto_run, new_text, prose):
    both = write_lines(Path("both.txt"), prose[:400] + list(corpus.read_demo())[3000:4500])
    train.main([f"--init={auto_run}", new_text, *HERE, "--out=second"])
    for folder in auto_run, "second":
        with pytest.raises(cli.InputError, match=r"was trained on \d+ paragraphs of the valid split"):
            train.main([f"--init={folder}", f"--data={both}", *HERE])
    with pytest.raises(cli.InputError, match="training text"):
        evaluate.main(["second", f"--data={write_lines(Path('old.txt'), prose[:100])}"])


@pytest.mark.parametrize(("flag", "cause"), [("--n_embd=64", "n_embd=32"), ("--arm=free", "arm="), ("--init=x", "x")])
def test_what_cannot_be_kept_is_refused(auto_run, new_text, flag, cause):
    before = result_in(auto_run)
    with pytest.raises(cli.InputError, match=cause):
        train.main([f"--init={auto_run}", new_text, *HERE, flag])
    assert result_in(auto_run) == before and not list(Path().glob("runs/*/checkpoint.npz"))
