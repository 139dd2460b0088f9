"""An export's model card. It says how the model was made, and quotes none of its text."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lexicon.run import origins
from lexicon.settings import FLAGS, INPUT, PLACE, Config
from lexicon.training.arm_file import split_settings

IN_ENGLISH = "demo", "shakespeare", "wikitext"


def language_of(cfg: Config) -> str:
    """`en` is also the language of every run that was given none."""
    is_known = cfg.language != "en" or cfg.by("language") == "flag" or cfg.data in (*IN_ENGLISH, "wikipedia")
    return cfg.language if is_known else ""


def command_of(cfg: Config) -> str:
    """The flags that repeat the run. A path keeps only its last name, since the rest is of the user's machine."""
    given = [name for name, flag in FLAGS.items() if cfg.by(name) == "flag" and flag.role != PLACE]
    values = {name: getattr(cfg, name) for name in ("preset", "arm", "data", *given)}
    for name, value in values.items():
        if FLAGS[name].role == INPUT and isinstance(value, str):
            values[name] = Path(value).name
    values["arm"] = cfg.arm.removeprefix(f"{Path(split_settings(cfg.arm)[0]).parent}/")
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return shlex.join(["python", "train.py", *flags])


def facts_of(result: Mapping[str, Any]) -> dict[str, str]:
    size = f"{result['train_chars']:,} characters" if "train_chars" in result else f"{result['train_tokens']:,} tokens"
    stock = result.get("stock_bits_per_char", result["bits_per_char"])
    facts = {"Training text": f"{size}, in {result['paragraphs']:,} paragraphs"}
    facts["Compute"] = f"{result['flops'] / 1e12:.3g} TFLOPs"
    facts["Test bits per character, in transformers"] = f"{stock:.4f}"
    if "stock_bits_per_char" in result:
        facts["The same with the copy head, in lexicon"] = f"{result['bits_per_char']:.4f}"
    return facts


def write_card(
    meta: Mapping[str, Any], result: Mapping[str, Any] | None, name: str, language: str, about: str, has_code: bool
) -> str:
    """`result` is None for a run that is unfinished. `has_code` is whether the tokenizer is code in the folder."""
    cfg = origins.config_of(meta["config"])
    language = language or language_of(cfg)
    facts = {"Language": language or "Not given. Add it here, and as `language` above", "Model": about}
    facts |= facts_of(result) if result else {"Scores": "None, since the run was unfinished"}
    rows = "".join(f"| {fact} | {value} |\n" for fact, value in facts.items())
    tags = f"language: {json.dumps(language)}\n" if language else ""
    folder, trust = json.dumps(name, ensure_ascii=False), ", trust_remote_code=True" if has_code else ""
    return f"""---
{tags}library_name: transformers
pipeline_tag: text-generation
# license:
---

# {name}

A small language model, trained with lexicon. A lower score is better, and scores compare only on the same text.

| | |
|---|---|
{rows}| Licence | To be filled in by the model's owner, here and as `license` above |

It was trained by this command:

```sh
{command_of(cfg)}
```

A newline starts and ends a paragraph. From the folder above this one:

```python
from transformers import pipeline

generate = pipeline("text-generation", {folder}{trust})
print(generate("\\n", max_new_tokens={min(cfg.block_size - 1, 30)}, do_sample=True)[0]["generated_text"])
```

`lexicon.LanguageModel({folder})` also scores lines and finishes words, with the copy head if there is one.
"""
