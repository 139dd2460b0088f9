"""These run the real llama.cpp, if its programs are on the PATH."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import AWKWARD, write_lines

import lexicon
from lexicon import cli, export, train

needs_llama = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")


def llama(program, *flags):
    command = [program, "-m", "model.gguf", *flags]
    return subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL, timeout=60).stdout


def with_vowel_signs():
    """Made-up words in Devanagari, Tamil and Thai."""
    rng, lines = random.Random(0), []
    for letters, signs in [("कखगमनरस", "ािीुे्"), ("கசடதபம", "ாிு்"), ("กขคงนม", "ิีุั้")] * 60:
        syllables = [letter + sign for letter in letters for sign in signs]
        lines.append(" ".join("".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(12)))
    return lines


@needs_llama
@pytest.mark.parametrize("more", [["--arm=gguf"], ["--arm=best-nodict"], ["--arm=bpe-trained", "--trunk=gpt2"]])
def test_llama_cpp_gives_our_ids_and_our_greedy_text(auto_flags, more, prose):
    lines = prose[:300] + (with_vowel_signs() if "--arm=gguf" in more else [])
    text = write_lines(Path("text.txt"), lines)
    train.main([*auto_flags, f"--data={text}", "--n_embd=64", "--steps=80", "--out=run", *more])
    export.main(["run", "--out=model.gguf"])
    lm = lexicon.LanguageModel("run")
    lines += prose[300:400] + AWKWARD[::2]
    ours = [lm.tokenizer.separator, *(i for line in lines for i in lm.tokenizer.encode_paragraph(line))]
    Path("prompt.txt").write_bytes("\n".join(lines).encode())
    assert json.loads(llama("llama-tokenize", "-f", "prompt.txt", "--no-escape", "--ids")) == ours[:-1]

    lm.model.copy_head = None
    for prompt in "The value of the", "If a class is":
        ids = [lm.tokenizer.separator, *lm.tokenizer.encode(prompt)]
        while len(ids) < 20 and lm.tokenizer.separator not in ids[1:]:
            ids.append(int(lm.reader(ids).probabilities().argmax()))
        # On a busy machine llama-completion often exits before it has printed all of its text.
        theirs = llama("llama-simple", "-n", "18", prompt).decode()
        assert theirs.lstrip("\n").startswith(lm.tokenizer.decode(ids[1:]).rstrip("\n"))


@pytest.mark.parametrize(("arm", "cause"), [("bpe-trained", "would split"), ("portable-best", "no plain BPE")])
def test_tokens_that_would_differ_there_are_refused(auto_flags, arm, cause):
    text = write_lines(Path("text.txt"), with_vowel_signs())
    train.main([*auto_flags, f"--arm={arm}", f"--data={text}", "--steps=1", "--out=run"])
    text.unlink()
    with pytest.raises(cli.InputError, match=f"{cause}.*--arm=gguf"):
        export.main(["run", "--out=model.gguf"])
    assert not Path("model.gguf").exists()


def test_a_file_is_never_overwritten(run):
    Path("model.gguf").write_text("mine")
    with pytest.raises(cli.InputError, match="exists"):
        export.main([str(run), "--out=model.gguf"])
    assert Path("model.gguf").read_text() == "mine"
