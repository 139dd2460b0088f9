"""The device, its precision, and this process's place among those that torchrun started."""

import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lexicon.cli import hint, require

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
MICRO_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 32768}  # tokens in one forward pass, unless --micro_batch says
COMPILE_FLOPS = 5e15  # from about here on, a GPU run saves more time than it takes to compile


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0
    world: int = 1

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def sum(self, value: Any) -> Any:
        """A number, or a list of them, summed over all ranks."""
        if self.world == 1:
            return value
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        return total.tolist()

    def from_first(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.world > 1:
            dist.broadcast_object_list(box)
        return box[0]

    @contextmanager
    def first_goes_first(self) -> Iterator[None]:
        """One process on each machine runs the block, and so fills the caches, before the others do."""
        first = os.environ.get("LOCAL_RANK", "0") == "0"
        if not first:
            self.sum(0)
        yield
        if first:
            self.sum(0)

    def micro_batch(self, block_size: int) -> int:
        return max(MICRO_TOKENS[self.device.type] // block_size, 1)

    def worth_compiling(self, flops: float) -> bool:
        return flops / self.world > COMPILE_FLOPS and has_triton(self.device)

    def wrap(self, model: torch.nn.Module, compiled: bool, graphs: bool) -> Callable[..., torch.Tensor]:
        """The model's forward pass for training: shared among the ranks, and compiled if asked."""
        if self.world > 1:
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        if not compiled:
            return model
        cuda = self.device.type == "cuda"
        require(not cuda or has_triton(self.device), "--compile needs Triton, and a GPU from Volta on")
        graphs = graphs and cuda and self.world == 1  # a graph reuses its output, so it must run once a step
        return torch.compile(model, mode="reduce-overhead" if graphs else None, dynamic=False)

    def describe(self) -> dict[str, Any]:
        cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if cuda else cpu_features().get("cpu_name", platform.machine())
        dtype = next(name for name, dtype in DTYPES.items() if dtype == self.dtype)
        threads = torch.get_num_threads()
        return {"device": self.device.type, "name": name, "dtype": dtype, "threads": threads, "processes": self.world}


def cpu_features() -> dict[str, Any]:
    if hasattr(torch.cpu, "get_capabilities"):
        return dict(torch.cpu.get_capabilities())
    return {"avx512_bf16": torch.cpu._is_avx512_bf16_supported()}  # older torch


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 is in the hardware. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and any(cpu_features().get(name) for name in ("avx512_bf16", "amx_bf16"))


def has_triton(device: torch.device) -> bool:
    """Whether torch.compile can write kernels for a GPU."""
    return device.type == "cuda" and bool(find_spec("triton")) and torch.cuda.get_device_capability(device)[0] >= 7


def memory(device: torch.device) -> float:
    """The device's bytes in all, or infinity where that is unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")


def keep_freed_memory() -> None:
    """By default glibc hands each freed tensor back to the kernel, and the next step pays to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def count_gpus() -> int:
    """The CUDA devices that torch can use. device_count() also counts those whose driver or chip is too old for it."""
    if not torch.cuda.is_available():
        return 0
    built_for = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(0)
    if not torch.version.hip and 10 * major + minor < min(built_for, default=0):
        hint(f"this build of torch is too new for {torch.cuda.get_device_name(0)}, so it is not used")
        return 0
    return torch.cuda.device_count()


def pick_device(name: str) -> torch.device:
    counts = {"cuda": count_gpus, "mps": lambda: int(torch.backends.mps.is_available()), "cpu": lambda: 1}
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count())
    kind, _, index = name.partition(":")
    require(
        kind in counts and (index or "0").isdecimal(), f"unknown --device={name}; choose auto, cpu, cuda[:N] or mps"
    )
    number = int(index or (os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else 0))
    require(
        number < counts[kind](), f"this machine has no device {kind}:{number}; use --device=cpu, or fewer processes"
    )
    return torch.device(kind, number) if kind == "cuda" else torch.device(kind)


@contextmanager
def start(device_name: str, dtype_name: str = "fp32") -> Iterator[Machine]:
    require(dtype_name in ("auto", *DTYPES), f"unknown --dtype={dtype_name}; choose auto, fp32 or bf16")
    keep_freed_memory()
    device = pick_device(device_name)
    dtype = DTYPES.get(dtype_name) or (torch.bfloat16 if has_bf16(device) else torch.float32)
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world > 1:
        require(device.type != "mps", "several processes cannot share MPS; use --device=cpu")
        # The others wait while one rank tokenizes, which for a large corpus takes hours.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=24))
    yield Machine(device, dtype, rank, world)
    if world > 1:  # not after an error: NCCL would wait here for ranks that wait for this one, and torchrun ends them
        dist.destroy_process_group()
