"""Score a run with an outside scorer, lm-evaluation-harness, through its export, and print that beside our figure.

    python experiments/harness.py runs/my-run --data=book.txt

It needs pip install '.[harness]'. The text goes to the harness as one document, so it should be a few MB at most.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow.parquet
import torch
import torch.nn.functional as F
from lexicon.model import GPT

from lexicon import cli, evaluate, export, hardware
from lexicon.flags import Options, read_options
from lexicon.run import finished
from lexicon.training import scoring

data = ""  # wikitext, demo, a file or a folder; by default the run's own
split = ""  # as in evaluate.py


def ask_harness(run: str, text: str, scratch: Path) -> float:
    with redirect_stdout(sys.stderr):
        export.main([run, f"--out={scratch / 'model'}"])
    pyarrow.parquet.write_table(pyarrow.table({"text": [text]}), scratch / "text.parquet")
    task = {"task": "text", "dataset_path": "parquet", "test_split": "test", "output_type": "loglikelihood_rolling"}
    task |= {"doc_to_text": "", "doc_to_target": "text"}
    rest = {"dataset_kwargs": {"data_files": {"test": "text.parquet"}}, "metric_list": [{"metric": "bits_per_byte"}]}
    (scratch / "text.yaml").write_text(json.dumps(task | rest), encoding="utf-8")
    flags = "--model=hf --model_args=pretrained=model --tasks=text --include_path=. --device=cpu --batch_size=32"
    command = [sys.executable, "-m", "lm_eval", *flags.split(), "--output_path=scores"]
    local = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(scratch / "cache")}
    done = subprocess.run(command, cwd=scratch, env=local, stdout=sys.stderr)  # apart: it has an `evaluate` of its own
    cli.require(done.returncode == 0, "lm-evaluation-harness failed, with the message above")
    (scores,) = scratch.glob("scores/*/results*.json")
    return json.loads(scores.read_text(encoding="utf-8"))["results"]["text"]["bits_per_byte,none"]


@torch.no_grad()
def bits_in_its_windows(model: GPT, ids: torch.Tensor) -> float:
    """The harness's windows do not overlap, but for the last, which reaches back to be full. ids[0] is not scored."""
    context, nats = model.config.block_size, 0.0
    for first in range(1, len(ids), context):
        targets = ids[first : first + context]
        window = ids[: first + len(targets) - 1][-context:]
        nats += F.cross_entropy(model(window[None])[0, -len(targets) :], targets, reduction="sum").item()
    return nats / math.log(2)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv, folder=True)
    cli.require(find_spec("lm_eval"), "lm-evaluation-harness is not installed; run pip install '.[harness]'")
    model, tokenizer, meta = finished.load_model(cfg.folder)
    text = evaluate.choose_text(Options(**vars(cfg), language=""), meta)
    ids = [i for paragraph in text for i in tokenizer.encode_paragraph(paragraph)]
    with tempfile.TemporaryDirectory() as scratch:
        theirs = ask_harness(cfg.folder, "".join(paragraph + "\n" for paragraph in text), Path(scratch))
    ours = scoring.total_bits(model, np.array(ids), tokenizer.separator, hardware.Machine(torch.device("cpu")))
    alike = bits_in_its_windows(model, torch.tensor([tokenizer.separator, *ids]))
    print(f"{cfg.folder} on {cfg.data or meta['config']['data']}: {text.bytes:,} bytes, {len(ids):,} tokens")
    print(f"bits/byte {ours / text.bytes:.6f}  evaluate.py, in windows that overlap by half")
    print(f"bits/byte {alike / text.bytes:.6f}  our model, in the harness's windows")
    print(f"bits/byte {theirs:.6f}  lm-eval {version('lm_eval')}, on the export")


if __name__ == "__main__":
    cli.run(main)
