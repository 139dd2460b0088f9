"""The wheel, the export, and the embedding in other people's models."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import harness
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from conftest import AWKWARD, ROOT, SMALL, script, write_lines
from lexicon.model import AffineEmbedding
from torch import nn
from torch.testing import assert_close

import lexicon
from lexicon import cli, export, sample, tokenize_words, train
from lexicon.run import finished
from lexicon.tokenizer import hf

GUIDE = (ROOT / "docs" / "ELSEWHERE.md").read_text(encoding="utf-8")
SNIPPETS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
(GENERATE,) = (snippet for snippet in SNIPPETS if "pipeline(" in snippet and "remote" not in snippet)
NANOGPT, TRANSFORMERS = (
    (ROOT / "tests/release/0.1.0" / name).read_text() for name in ("nanogpt.txt", "transformers.txt")
)
WORDS = [" walk", " walked", " Walked", "walked", " mice", " the"]


def ours(tokenizer, text):
    return [i for line in text.split("\n") for i in tokenizer.encode_paragraph(line)][:-1]


def awkward_texts(prose):
    rng = random.Random(0)
    bits = [*" \t\r\n'sd1.=-\u00a0\x1c\x85\u0301é\0Ġ", "  ", "'ll", " the", "in", "<|endoftext|>", "=" * 70, "a" * 70]
    noise = ["".join(rng.choices(bits, k=30)) for _ in range(300)]
    unicode = "".join(f"{chr(i)}ing the" for i in range(1, 0x34000, 23) if not 0xD800 <= i < 0xE000)  # new letters too
    return ["", " ", "\n".join(prose), *AWKWARD, *noise, unicode, " " * 200 + "x"]


@pytest.mark.parametrize(
    ("arm", "trunk"),
    [("affine", "gpt2"), ("bpe", "gpt2"), ("bpe-trained", "modern"), ("best", "modern"), ("portable-best", "modern")],
)
def test_an_exported_run_has_our_ids_and_our_logits(arm, trunk, flags, prose, request):
    if arm == "bpe":
        request.getfixturevalue("gpt2")
    train.main([*flags, f"--arm={arm}", f"--trunk={trunk}", "--n_layer=2", "--lr=0.03", "--out=run"])
    export.main(["run", "--out=hf"])
    model, tokenizer, _ = finished.load_model("run")
    theirs, raw = transformers.AutoTokenizer.from_pretrained("hf"), tokenizers.Tokenizer.from_file("hf/tokenizer.json")
    for text in awkward_texts(prose):
        ids = theirs(text).input_ids
        assert ids == ours(tokenizer, text) == raw.encode(text).ids and theirs.decode(ids) == text
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained("hf", output_loading_info=True)
    stock = transformers.GPT2LMHeadModel if trunk == "gpt2" else transformers.Qwen3ForCausalLM
    assert type(loaded) is stock and not any(report.values())
    assert len(theirs) == loaded.config.vocab_size and theirs.eos_token_id == tokenizer.separator
    ids = torch.tensor([ours(tokenizer, "\n".join(prose[:20]))[:32]])
    assert_close(loaded(ids).logits, model(ids), atol=2e-5, rtol=0)


def test_an_export_pads_with_a_token_of_its_own_and_no_other_class_misreads_it(run):
    export.main([str(run), "--out=hf"])
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained("hf"), ["A class\n", "The class is called twice\n"]
    batch = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)([tokenizer(text) for text in texts])
    assert [row[row >= 0].tolist() for row in batch["labels"]] == tokenizer(texts).input_ids
    classify = transformers.AutoModelForSequenceClassification.from_pretrained("hf")
    alone = classify(**tokenizer(texts[0], return_tensors="pt")).logits[0]
    assert_close(classify(**tokenizer(texts, padding=True, return_tensors="pt")).logits[0], alone)
    for other in transformers.GPT2Tokenizer, transformers.Qwen2Tokenizer:
        with pytest.raises(Exception, match="AutoTokenizer"):
            other.from_pretrained("hf")


def test_all_of_gpt2s_ranks_export_exactly(gpt2, prose):
    theirs = tokenizers.Tokenizer.from_str(json.dumps(hf.tokenizer_json(gpt2)))
    assert all(theirs.encode(text).ids == ours(gpt2, text) for text in awkward_texts(prose))


def test_a_pipeline_writes_what_sample_py_does_and_runs_to_the_end_of_the_context(run, capsys):
    export.main([str(run), "--out=runs/demo-gpt2"])
    exec(GENERATE, scope := {})
    capsys.readouterr()
    sample.main([str(run), "--prompt=A class", "--temperature=0", "--tokens=3"])
    (greedy,) = scope["generate"]("\nA class", do_sample=False, max_new_tokens=3, eos_token_id=None)
    assert greedy["generated_text"][1:] + "\n" == capsys.readouterr().out
    (long,) = scope["generate"](
        "A class", suppress_tokens=[scope["generate"].tokenizer.eos_token_id], return_tensors=True
    )
    assert len(long["generated_token_ids"]) == 32


@pytest.mark.skipif(not find_spec("lm_eval"), reason="needs the harness extra")
def test_the_outside_scorer_differs_from_ours_by_its_windows_alone(run, capfd):
    harness.main([str(run)])
    ours, alike, theirs = (float(line.split()[1]) for line in capfd.readouterr().out.splitlines()[-3:])
    assert ours == pytest.approx(json.loads((run / "result.json").read_text())["bits_per_byte"], abs=1e-6)
    assert abs(theirs - alike) < 1e-5 < abs(theirs - ours)


def test_export_refuses_operator_tokens_and_a_folder_in_use(flags, run):
    train.main([*flags, "--arm=lex-v6", "--steps=1", "--out=lex"])
    with pytest.raises(cli.InputError, match="several tokens"):
        export.main(["lex", "--out=hf"])
    assert not Path("hf").exists()
    mine = write_lines(Path("hf/config.json"), ["mine"])
    with pytest.raises(cli.InputError, match="not empty"):
        export.main([str(run), "--out=hf"])
    assert mine.read_text() == "mine\n"


@pytest.mark.parametrize("space", [" ", "Ġ", "▁"])
def test_each_spelling_of_a_space_ties_the_same_tokens_and_says_how_many(space, forest, capsys):
    others = ["<|endoftext|>", "<s>", "[UNKS]", "<0xC3>", "Ã", "\ufffd", "##ed", "", space, space * 2 + "walked"]
    embedding = AffineEmbedding.from_vocab([word.replace(" ", space) for word in WORDS] + others, forest, 8)
    assert {word: root for word, (_, root) in embedding.links.items()} == {1: 0, 2: 16, 3: 17, 4: 18}
    assert capsys.readouterr().err == "tied 4 of 16 tokens to their roots\n"


class Nano(nn.Module):
    """Laid out and called as nanoGPT is."""

    def __init__(self, vocab_size):
        super().__init__()
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(vocab_size, 16), "h": nn.Linear(16, 16)})
        self.lm_head = nn.Linear(16, vocab_size, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, x, y):
        logits = self.lm_head(self.transformer.h(self.transformer.wte(x)))
        return logits, F.cross_entropy(logits.flatten(0, 1), y.flatten())


def watched(ids, layers, logits_of, seen):
    """Batches for a snippet. After the last, check each path to the operators alone, and keep the logits."""
    yield from [ids] * 3
    embedding, head = layers()
    for cut in embedding, head:
        table = embedding.table().detach()
        hook = cut.register_forward_hook(
            lambda layer, args, _, table=table: table[args[0]] if layer is embedding else args[0] @ table.T
        )
        gradients = torch.autograd.grad(logits_of().square().sum(), list(embedding.parameters()))
        assert all(gradient.any() for gradient in gradients)
        hook.remove()
    assert embedding.U.any()
    seen.append(logits_of())


@pytest.mark.parametrize("table", ["AffineEmbedding", "FactoredEmbedding"])
def test_the_nanogpt_snippet_trains_the_operators_and_saves_a_plain_model(table):
    model, x, seen = Nano(len(WORDS)), torch.tensor([[0, 1, 4, 2]]), []
    batches = watched((x, x.flip(1)), lambda: (model.transformer.wte, model.lm_head), lambda: model(x, x)[0], seen)
    exec(NANOGPT.replace("AffineEmbedding", table), {"model": model, "tokens": WORDS, "batches": batches})
    plain = Nano(len(WORDS))
    plain.load_state_dict(torch.load("model.pt", weights_only=True))
    assert_close(plain(x, x)[0], *seen)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_transformers_snippet_trains_the_operators_and_saves_a_stock_model(family, prose):
    fitted = hf.tokenizer_json(tokenize_words.fit("bpe-trained", prose, 1000))
    backend = tokenizers.Tokenizer.from_str(json.dumps(fitted))
    tokenizer, seen = transformers.PreTrainedTokenizerFast(tokenizer_object=backend), []
    sizes = dict(vocab_size=1024, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    config = transformers.AutoConfig.for_model(family, **sizes, tie_word_embeddings=True)
    model, ids = (
        transformers.AutoModelForCausalLM.from_config(config).eval(),
        torch.tensor([tokenizer.encode(" objects are called")]),
    )
    batches = watched(
        ids, lambda: (model.get_input_embeddings(), model.get_output_embeddings()), lambda: model(ids).logits, seen
    )
    exec(TRANSFORMERS, {"model": model, "tokenizer": tokenizer, "batches": batches})
    assert_close(transformers.AutoModelForCausalLM.from_pretrained("my-model")(ids).logits, *seen)
    assert_close(model(ids).logits, *seen)


def test_in_a_clone_an_arm_gets_the_model_py_beside_it_and_we_keep_ours(flags):
    write_lines(Path("mine/model.py"), ["import torch", "def make(n, dim): return torch.nn.Embedding(n, dim)"])
    write_lines(
        Path("mine/arm.py"), ["import model", "def embedding(tokens, dim): return model.make(len(tokens), dim)"]
    )
    done = script("train.py", *flags, "--arm=mine/arm.py", "--steps=1")
    assert done.returncode == 0, done.stderr


def test_importing_the_package_or_the_tokenizers_does_not_import_torch():
    check = (
        "import sys, lexicon; lexicon.Morph, lexicon.tokenize_words, lexicon.corpus; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0


def test_the_wheel_is_one_package_that_runs_elsewhere_and_is_never_written_to(tmp_path, forest):
    def pip(*args):
        subprocess.run([sys.executable, "-m", "pip", "--quiet", *args, "--no-deps"], check=True)

    pip("wheel", ROOT, "--no-build-isolation", "--wheel-dir=dist")
    (wheel,), site, empty = Path("dist").glob("*.whl"), tmp_path / "site", tmp_path / "empty"
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"lexicon"}
    assert {f"lexicon/{path.name}" for path in ROOT.glob("*.py") if path.name != "test_smoke.py"} <= set(names)
    pip("install", wheel, f"--target={site}")
    before = {path: path.stat().st_mtime_ns for path in site.rglob("*")}
    for name in "model", "train", "evaluate", "cli":
        write_lines(empty / f"{name}.py", ["MINE = True"])

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, cwd=empty, env=env, capture_output=True, encoding="utf-8")
        return done.stdout if done.returncode == 0 else f"failed: {done.stderr}"

    command = site / "bin" / "lexicon"
    score = run(command, "train", "--arm=affine", "--data=demo", *SMALL, "--out=run").split()[-1]
    assert f"bits/char {float(score):.4f}" in run(command, "evaluate", "run")
    assert run(sys.executable, "-m", "lexicon", "sample", "run", "--prompt=A class").startswith("A class")
    assert run(command, "export", "run", "--out=hf").startswith("hf: ")
    assert run(command, "tokenize", "--data=demo", "--out=shards").startswith("train: ")
    write_lines(empty / "edges.tsv", ["teach\tteacher\tV\tN\ter\tsuffix"])
    assert run(command, "dictionary", "--forest=v3", "--morphynet=edges.tsv").startswith("dictionary")
    assert (empty / "dictionary" / "forest_v3.json").exists()
    shutil.copy(ROOT / "examples/ngrams.py", empty / "mine.py")
    table = run(command, "compare", "--arms=bpe-trained,mine.py", "--seeds=1", "--data=demo", *SMALL)
    assert "no verdict from one seed (untuned)" in table and (empty / "runs/compare/compare.png").exists()
    check = "import lexicon, model; m, t = lexicon.load('run'); print(type(m) is lexicon.GPT, t.kind, model.MINE)"
    assert run(sys.executable, "-c", check) == "True word True\n"
    assert run(command, "fly").startswith("failed: error: unknown command 'fly'")
    check = "import lexicon, model; print(model.MINE, lexicon.__file__, len(lexicon.load_dictionary()['parent']))"
    assert run(sys.executable, "-c", check) == f"True {site / 'lexicon' / '__init__.py'} {len(forest['parent'])}\n"
    assert before == {path: path.stat().st_mtime_ns for path in site.rglob("*")}
    assert lexicon.load_dictionary() == forest
