"""`generate` for an exported morph run. export.py copies it to custom_generate/generate.py in the model's folder.

transformers assumes that a token only adds text, but an operator rewrites the word before it. So here a word is
streamed, and searched for stop strings, only once it has ended, and no operator may rewrite the prompt's last word.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, LogitsProcessorList, StoppingCriteriaList


class Continuation:
    """The rules for the tokens that follow a batch of prompts. Call `allow` first."""

    def __init__(self, tokenizer: Any, stop_strings: list[str]) -> None:
        self.tokenizer, self.stop_strings = tokenizer, stop_strings
        self.prompt_length: int | None = None

    def allow(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.prompt_length is None:
            self.prompt_length = input_ids.shape[1]
        scores = scores.clone()
        for row, ids in enumerate(input_ids.tolist()):
            if self.tokenizer.settled(ids) < self.prompt_length:
                scores[row, self.tokenizer.operator_ids] = -torch.inf
        return scores

    def has_stopped(self, input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        stopped = []
        for ids in input_ids.tolist():
            prompt = self.tokenizer.decode(ids[: self.prompt_length])
            text = self.tokenizer.decode(ids[: self.tokenizer.settled(ids)])
            stopped.append(any(stop in text[max(len(prompt) - len(stop) + 1, 0) :] for stop in self.stop_strings))
        return torch.tensor(stopped, device=input_ids.device)


class WholeWords:
    """Stands before a streamer, and holds back the tokens of a word until it has ended."""

    def __init__(self, streamer: Any, tokenizer: Any) -> None:
        self.streamer, self.tokenizer = streamer, tokenizer
        self.held: list[int] | None = None

    def put(self, ids: Tensor) -> None:
        if self.held is None:  # the prompt comes first
            self.streamer.put(ids)
            self.held = []
            return
        self.held += ids.flatten().tolist()
        self.release(self.tokenizer.settled(self.held))

    def release(self, count: int) -> None:
        if self.held and count:
            self.streamer.put(torch.tensor(self.held[:count]))
            del self.held[:count]

    def end(self) -> None:
        self.release(len(self.held or []))
        self.streamer.end()


def generate(*args: Any, model: Any, **kwargs: Any) -> Any:
    if not hasattr(model, "morph_tokenizer"):  # this file runs only if its folder is trusted
        model.morph_tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=True)
    config = kwargs.get("generation_config") or model.generation_config
    stop_strings = kwargs.pop("stop_strings", None) or config.stop_strings or []
    if config.stop_strings:  # transformers' own search must not run beside ours
        kwargs["generation_config"] = copy.deepcopy(config)
        kwargs["generation_config"].stop_strings = None

    rules: Any = Continuation(model.morph_tokenizer, [stop_strings] if isinstance(stop_strings, str) else stop_strings)
    kwargs["logits_processor"] = LogitsProcessorList([*(kwargs.get("logits_processor") or []), rules.allow])
    if stop_strings:
        criteria = [*(kwargs.get("stopping_criteria") or []), rules.has_stopped]
        kwargs["stopping_criteria"] = StoppingCriteriaList(criteria)
    if kwargs.get("streamer"):
        kwargs["streamer"] = WholeWords(kwargs["streamer"], model.morph_tokenizer)
    return type(model).generate(model, *args, **kwargs)
