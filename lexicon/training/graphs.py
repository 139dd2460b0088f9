"""A whole step as one CUDA graph. A small model would otherwise leave a GPU idle while Python starts its kernels."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lexicon.hardware import Machine
from lexicon.model import GPT, FactoredEmbedding
from lexicon.settings import Config, negatives_of
from lexicon.training import arm_file
from lexicon.training.optim import Optimizers

WARM_UP = 3  # steps that run as usual, in which the optimisers make their state


def can_record(model: GPT, cfg: Config, machine: Machine) -> bool:
    """Whether steps differ in nothing but their batch, their noise and their rates. A user's code might."""
    ours = isinstance(model.embedding, FactoredEmbedding | nn.Embedding) and not arm_file.is_file(cfg.arm)
    steady = cfg.preset == "auto" and cfg.schedule == "trapezoid" and not negatives_of(vars(cfg))
    return machine.device.type == "cuda" and machine.world == 1 and ours and steady


class Recorded:
    """`update`, which is recorded once and then played again."""

    def __init__(self, update: Callable[[Tensor], Tensor], optimizers: Optimizers, machine: Machine) -> None:
        self.update, self.calls = update, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        for optimizer in optimizers.values():
            for group in optimizer.param_groups:
                group["lr"], group["capturable"] = torch.zeros((), device=machine.device), True

    def __call__(self, batch: Tensor) -> Tensor:
        self.calls += 1
        if self.calls <= WARM_UP:  # on the stream that will record, as torch asks
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                loss = self.update(batch)
            torch.cuda.synchronize()
            return loss
        if self.calls == WARM_UP + 1:
            self.batch = batch.clone()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.loss = self.update(self.batch)
        self.batch.copy_(batch)
        self.graph.replay()
        return self.loss
