import copy
import importlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import CPU, ROOT, SMALL, build, data_of, result_in, script, write_lines
from lexicon.model import AffineEmbedding
from torch.testing import assert_close

from lexicon import cli, hardware, presets, settings, tokenize_words, train
from lexicon.flags import constants_and_flags
from lexicon.run import arms, finished
from lexicon.training import optim, scoring
from lexicon.training.batches import Batches
from lexicon.training.step import make_update

WORD_ARMS = ["free", "translate", "linear", "affine", "shufroot"]


@pytest.fixture(scope="module")
def tokens(prose):
    return tokenize_words.fit("word", prose, 800).tokens


def test_arms_differ_in_nothing_but_the_table(tokens, forest):
    models = {arm: build(arm, tokens, forest) for arm in WORD_ARMS}
    free = models.pop("free")
    trunk = {name: value for name, value in free.state_dict().items() if not name.startswith("embedding")}
    for model in models.values():
        assert_close({name: model.state_dict()[name] for name in trunk}, trunk, rtol=0, atol=0)
        roots = [i for i in range(len(tokens)) if i not in model.embedding.links]
        assert len(roots) < len(tokens) - 50 and torch.equal(model.table()[roots], free.table()[roots])
    assert_close(list(models["shufroot"].parameters()), list(models["affine"].parameters()), rtol=0, atol=0)


def test_one_shuffle_does_not_serve_every_seed(tokens, forest):
    a, b = (build("shufroot", tokens, forest, f"--seed={s}") for s in "01")
    assert a.embedding.links != b.embedding.links


def test_arms_of_a_stream_get_the_same_batches(flags, monkeypatch):
    batches, batch_at = [], Batches.at
    monkeypatch.setattr(Batches, "at", lambda *args, **more: batches.append(batch_at(*args, **more)) or batches[-1])
    for arm in WORD_ARMS:
        train.main([*flags, f"--arm={arm}", "--steps=3"])
    by_arm = torch.stack(batches).unflatten(0, (len(WORD_ARMS), 3))
    assert (by_arm == by_arm[0]).all()


@pytest.mark.parametrize(
    "arm", [arm for arm in arms.ARMS if arm not in ("bpe", "morfessor") and not arm.startswith("proto")]
)
def test_a_run_ends_where_a_plain_loop_over_its_table_does(arm, flags):
    argv = [*flags, f"--arm={arm}", "--steps=4", "--schedule=constant", "--warmup=0", "--table_lr=0.02", "--lr=0.005"]
    result, cfg = train.main(argv), train.configure(argv)
    data = data_of(cfg)
    model = arms.build_model(arms.resolve(cfg.arm), cfg, data)
    vectors = {"embedding.weight", "embedding.E", "embedding.d"}
    groups = [{"params": p, "lr": 0.02 if name in vectors else 0.005} for name, p in model.named_parameters()]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1)
    for number in range(4):
        batch = Batches(data.streams["train"], cfg, CPU).at(number)
        F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    bits = scoring.total_bits(model, data.streams["test"], data.tokenizer.separator, CPU)
    assert result["test"]["bits"] == pytest.approx(bits, rel=1e-5)


@pytest.mark.parametrize("arm", ["free", "affine", "best"])
@pytest.mark.parametrize("micro_batch", [5, 16])
def test_a_step_is_the_plain_step_and_builds_the_table_once(arm, micro_batch, tokens, forest, monkeypatch):
    cfg = train.configure([*SMALL, f"--arm={arm}", f"--micro_batch={micro_batch}", "--grad_clip=0.1"])
    ours = build(arm, tokens, forest).double()
    plain, built, table = copy.deepcopy(ours), [], AffineEmbedding.table
    monkeypatch.setattr(AffineEmbedding, "table", lambda self: built.append(self) or table(self))
    train_step = make_update(ours, {"sgd": torch.optim.SGD(ours.parameters(), lr=1)}, cfg, CPU)  # Adam hides a scale
    optimizer = torch.optim.SGD(plain.parameters(), lr=1)
    for batch in torch.randint(len(tokens), (3, 16, 33)):
        loss = F.cross_entropy(plain(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        assert train_step(batch).item() == pytest.approx(loss.item())
    assert_close(ours.state_dict(), plain.state_dict())
    assert built.count(ours.embedding) == (3 if arm == "affine" else 0)


def test_the_optimiser_covers_every_parameter_once(tokens, forest):
    cfg = train.configure(SMALL)
    model = build("affine", tokens, forest)
    table, rest, *_ = optim.make_optimizers(model, cfg, CPU)["optimizer"].param_groups
    assert sorted(map(id, table["params"] + rest["params"])) == sorted(map(id, model.parameters()))
    assert id(model.embedding.E) in map(id, table["params"]) and (table["peak"], rest["peak"]) == (cfg.table_lr, cfg.lr)


def test_onecycle_is_torchs_and_constant_is_flat_after_its_warm_up():
    cfg, optimizer = train.configure([]), torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))])
    theirs, (group,) = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 354, pct_start=0.05), optimizer.param_groups
    for i in range(354):
        assert optim.onecycle(i, 354, cfg) == pytest.approx((group["lr"], group["betas"][0]))
        optimizer.step()
        theirs.step()
    assert [optim.constant(i, 0, cfg)[0] for i in (0, 99, 199, 9999)] == [1 / 200, 0.5, 1, 1]
    assert all(0 < optim.onecycle(i, n, cfg)[0] <= 1 for n in range(1, 50) for i in range(n))


def test_the_global_batch_does_not_depend_on_the_number_of_processes():
    cfg, stream = train.configure(SMALL), np.arange(1000)
    shares = [Batches(stream, cfg, hardware.Machine(CPU.device, rank=r, world=3)).at(7) for r in range(3)]
    assert sorted(torch.cat(shares).tolist()) == sorted(Batches(stream, cfg, CPU).at(7).tolist())


def test_a_flag_beats_its_preset_and_demo_implies_tiny():
    cfg = train.configure(["--n_layer=3", "--preset=cpu"])
    assert (cfg.n_layer, cfg.n_embd) == (3, presets.PRESETS["cpu"]["n_embd"])
    assert train.configure(["--data=demo"]).preset == "tiny"
    assert train.configure(["--data=demo", "--preset=study", "--lr=0.5"]).table_lr == 0.5


def test_a_whole_number_is_not_refused_because_the_default_is_a_float():
    assert train.configure(["--weight_decay=0", "--passes=1"]).weight_decay == 0


@pytest.mark.parametrize(("device", "touched"), [("cpu", False), ("auto", True)])
def test_device_cpu_leaves_a_gpu_alone(device, touched, monkeypatch):
    calls, answers = [], {"is_available": True, "device_count": 1, "get_device_capability": (9, 0), "set_device": None}
    for name, answer in (answers | {"get_device_name": "card", "get_arch_list": ["sm_90"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, answer=answer: calls.append(args) or answer)
    with hardware.start(device, "auto") as machine:
        assert (machine.describe()["name"] == "card", bool(calls)) == (touched, touched)


@pytest.mark.parametrize(("features", "dtype"), [({"avx2": True}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)])
def test_bf16_is_used_only_where_the_cpu_has_it(features, dtype, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_features", lambda: features)
    with hardware.start("cpu", "auto") as machine:
        assert machine.dtype == dtype


@pytest.mark.parametrize("arm", ["affine", "deriv-rot", "best"])
def test_bf16_scores_like_fp32(flags, arm):
    fp32, bf16 = (
        train.main([*flags, f"--arm={arm}", f"--dtype={dtype}"])["bits_per_char"] for dtype in ("fp32", "bf16")
    )
    assert 0 < abs(fp32 - bf16) < 0.01


def test_the_log_is_stdout_in_the_studys_layout(flags, tmp_path, capsys):
    train.main([*flags, "--out=run"])
    out, err = capsys.readouterr()
    assert out == (tmp_path / "run/train.log").read_text()
    head = r"\n--- 860 paragraphs ---\n  word tokens [\d,]+\n  vocab 800  roots \d+  inflected \d+  rank 8\n"
    assert re.fullmatch(head + r"(.*\n)*  seed 0 affine     bits/char \d\.\d{4}\n", out)
    assert "training" in err and "--preset=" not in err


def test_a_long_study_run_on_a_cpu_names_a_quick_preset_before_it_starts(data, monkeypatch, capsys):
    def stop(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(train, "make_step", stop)
    with pytest.raises(KeyboardInterrupt):
        train.main([f"--data={data}", "--device=cpu", "--steps=350"])
    assert "--preset=small" in capsys.readouterr().err


def test_a_corpus_shorter_than_the_context_does_not_reach_the_sampler(tmp_path):
    with pytest.raises(cli.InputError, match=r"too short.*--block_size"):
        train.main(["--preset=tiny", f"--data={write_lines(tmp_path / 'a.txt', map(str, range(20)))}"])


def test_an_empty_corpus_does_not_reach_the_vocabulary_builder(tmp_path):
    with pytest.raises(cli.InputError, match="is empty"):
        train.main([f"--data={write_lines(tmp_path / 'a.txt', [])}"])


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--arm=afine", "unknown --arm=afine; choose from bpe"),
        ("--ar=free", "unrecognized arguments: --ar=free"),
        ("--preset=big", "unknown --preset"),
        ("--schedule=linear", "unknown --schedule"),
        ("--device=tpu", "unknown --device"),
        ("--device=cuda:99", "no device cuda:99"),
        ("--vocab=1000001", "--vocab must be"),
        ("--lr=inf", "--lr must be a finite"),
        ("--n_embd=1000000", "more than this device's memory"),
        ("--trunk=new", "unknown --trunk"),
        ("--beta2=1", "less than 1"),
        ("--arm=best:seed=1", "nor a flag that one arm may have"),
        ("--paras=0", "--paras must be"),
        ("--lr=nan", "--lr must be"),
        ("--compile=maybe", "--compile"),
        ("--n_head=5", "multiple of --n_head"),
        ("--data=missing.txt", "no such file"),
        ("--dictionary=missing.json", "dictionary missing.json is missing"),
    ],
)
def test_a_bad_flag_is_refused_before_a_folder_is_made(flags, tmp_path, flag, cause):
    with pytest.raises(cli.InputError, match=cause):
        train.main([*flags, flag])
    assert not list(tmp_path.iterdir())


def test_a_nan_loss_ends_in_one_line_and_leaves_a_sound_checkpoint(flags, tmp_path):
    done = script("train.py", *flags, "--lr=1e12", "--save_every=0", "--out=run")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"error: the loss turned NaN.*--lr.*\n$", done.stderr)
    assert not (tmp_path / "run/result.json").exists()
    assert all(np.isfinite(array).all() for array in np.load("run/checkpoint.npz").values())


SCRIPTS = [path for path in [*ROOT.glob("*.py"), *ROOT.glob("experiments/*.py")] if b"def main(" in path.read_bytes()]


@pytest.mark.parametrize("path", sorted(SCRIPTS), ids=lambda path: path.stem)
def test_help_lists_every_constant_with_its_default(path, capsys):
    module = importlib.import_module(f"lexicon.{path.stem}" if path.parent == ROOT else path.stem)
    with pytest.raises(SystemExit):
        module.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    plain = {name: value for name, value in vars(module).items() if isinstance(value, str | int | float | None)}
    constants = {name: value for name, value in plain.items() if not name.isupper() and not name.startswith("_")}
    assert constants
    for name, value in constants.items():
        assert f"--{name} " in text and (
            value in (None, "") or f"(default:{value})".replace(" ", "") in text.replace(" ", "")
        )


@pytest.mark.parametrize(
    ("name", "value"),
    [("compile", True), ("beta2", 0.9), ("n_layer", 3), ("tflops", 2), ("preset", "cpu"), ("passes", 5), ("spend", 1)],
)
def test_an_edited_constant_works_as_its_flag_does(name, value, monkeypatch):
    by_flag = train.configure(["--data=demo", f"--{name}={value}"])
    monkeypatch.setattr(train, name, value, raising=False)
    assert train.configure(["--data=demo"]) == by_flag and getattr(by_flag, name) == value


def test_the_scripts_constants_are_the_defaults():
    constants = constants_and_flags(vars(train), [])[0]
    assert len(constants) > 40 and constants.items() <= settings.DEFAULTS.items()


def test_a_length_that_the_user_gives_replaces_the_presets(flags):
    result = train.main([flag for flag in flags if not flag.startswith("--steps")] + ["--passes=0.5"])
    assert result["steps"] == result["train_tokens"] // (2 * 16 * 32)


def test_a_tilde_is_the_home_folder(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    train.main([*flags, "--steps=1", "--out=~/x"])
    assert [path.name for path in tmp_path.iterdir()] == ["home"] and finished.load_model(tmp_path / "home/x")


def test_attention_that_sees_the_future_stops_the_run(flags, monkeypatch):
    monkeypatch.setattr(scoring, "attend", lambda q, k, v: v.mean(1, keepdim=True).expand_as(v))
    with pytest.raises(cli.InputError, match="sees later tokens"):
        train.main(flags)


@pytest.mark.parametrize(("available", "chip", "found"), [(False, (9, 0), 0), (True, (6, 1), 0), (True, (9, 0), 2)])
def test_only_a_gpu_that_torch_can_use_counts(available, chip, found, monkeypatch):
    answers = {"is_available": available, "device_count": 2, "get_device_capability": chip, "get_device_name": "card"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90a"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, answer=answer: answer)
    assert hardware.count_gpus() == found


def test_a_long_gpu_run_is_compiled_only_where_triton_is(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for spec in None, "found":
        monkeypatch.setattr(hardware, "find_spec", lambda name, spec=spec: spec)
        large = 0.99e12 * presets.LARGE["tflops"]  # a run of whole steps falls short of its budget
        assert hardware.Machine(torch.device("cuda")).worth_compiling(large) == bool(spec)


def test_the_log_and_the_result_give_the_passes_that_were_made(flags, capsys):
    result, log = train.main(flags), capsys.readouterr().out
    assert result["passes"] == 12 * 16 * 32 / result["train_tokens"] and result["config"]["passes"] is None
    assert f"12 steps make {result['passes']:.1f} passes" in log and '"passes": null' in log


def test_a_copy_of_the_script_records_its_own_hash(flags, run):
    code = (ROOT / "train.py").read_text(encoding="utf-8")
    for name, text in ("same", code), ("edited", code + "# edited"):
        Path(f"{name}.py").write_text(text, encoding="utf-8")
        runpy.run_path(f"{name}.py")["main"]([*flags, "--steps=1", f"--out={name}"])
    assert result_in("same")["code_sha256"] == result_in(run)["code_sha256"] != result_in("edited")["code_sha256"]
