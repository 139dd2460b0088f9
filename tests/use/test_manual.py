import re
import shlex
from pathlib import Path

from conftest import ROOT, write_lines

import lexicon
from lexicon import corpus


def test_every_example_of_the_page_runs(capsys):
    demo, names = list(corpus.read_demo()), {}
    write_lines(Path("text.txt"), demo[:900]), write_lines(Path("new.txt"), demo[2000:2600])
    page = (ROOT / "docs/USING.md").read_text(encoding="utf-8")
    for kind, code in re.findall(r"(?s)```(sh|python)\n(.*?)```", page):
        if kind == "python":
            exec(code, names)
        for line in code.splitlines() if kind == "sh" else []:
            _, script, *argv = shlex.split(re.sub(r"--minutes=\d+", "--tflops=0.05 --device=cpu", line))
            getattr(lexicon, script.removesuffix(".py")).main(argv)
    printed = capsys.readouterr().out
    assert "\nthe class is an object\n" in printed and "\nattribute\t" in printed and '{"text": ' in printed
    assert Path("model.gguf").read_bytes()[:4] == b"GGUF" and 'language: "en"' in Path("my-model/README.md").read_text()
