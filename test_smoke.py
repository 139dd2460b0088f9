"""The whole path on a tiny corpus, offline, in under a minute: `pytest test_smoke.py` or `python test_smoke.py`."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from lexicon import corpus
from lexicon.run import finished


def test_the_model_learns_and_its_folder_scores_and_samples(tmp_path: Path) -> None:
    def run(script: str, *args: str) -> str:
        command = [sys.executable, str(Path(__file__).resolve().with_name(script)), *args]
        env = os.environ | {"HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return done.stdout

    log = run("train.py", "--arm=affine", "--data=demo", "--out=run")
    score = json.loads((tmp_path / "run" / "result.json").read_text())["bits_per_char"]
    assert log.endswith(f"  seed 0 affine     bits/char {score:.4f}\n")

    # To beat the test split's own token frequencies, the model must have learned to use context.
    test, tokenizer = corpus.load("demo")["test"], finished.load_model(tmp_path / "run")[1]
    counts = Counter(token for paragraph in test for token in tokenizer.encode_paragraph(paragraph))
    assert score < -sum(n * math.log2(n / counts.total()) for n in counts.values()) / test.chars

    assert f"bits/char {score:.4f}" in run("evaluate.py", "run")
    assert len(run("sample.py", "run", "--prompt=The class").partition("The class")[2]) > 100


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        test_the_model_learns_and_its_folder_scores_and_samples(Path(folder))
    print("ok")
