"""Every flag of train.py, declared once: its default, its help, its range, and the value that older runs imply."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

from lexicon.cli import require

Values = dict[str, Any]  # flag -> value

METHOD = "method"  # a flag that makes a run the run that it is
INPUT = "input"  # one that names what a run reads. A hash of the content stands for it, so that files may move
PLACE = "place"  # one that says how and where a run goes. A resumed run may change it


class Flag(NamedTuple):
    help: str
    role: str = METHOD
    choices: tuple[str, ...] = ()
    least: float | None = None  # of a number. Without this, it must be above 0
    below: float = 2**62
    older: Any = MISSING  # what runs from before this flag did, if that is not its default


def flag(default: Any, help: str, **more: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(help, **more)})


@dataclass(frozen=True)
class Config:
    """The settings of one run. The defaults are the study preset's."""

    # What to train, and on what.
    arm: str = flag("affine", "portable-best, which we recommend, or another arm; or your .py file or tokenizer.json")
    preset: str = flag("study", "auto for the best model; study, cpu, small, large or tiny; --data=demo implies tiny")
    data: str = flag("wikitext", "demo, shakespeare, wikitext, wikipedia, a file or a folder", role=INPUT)
    paras: int | None = flag(None, "use the first N training paragraphs; by default all", role=INPUT)
    hold_out: str = flag("stretches", "of a text without splits", role=INPUT, choices=("stretches", "end"), older="end")
    seed: int = flag(0, "of the initial weights, the batches and a null's shuffle", least=0)
    language: str = flag("en", "an ISO 639-1 code: which dictionary an arm gets, and which Wikipedia", role=INPUT)
    source: str = flag("", "simplemma, voikko, pymorphy3 or a file; by default ours for en, else simplemma", role=INPUT)
    dictionary: str = flag("", "a forest file, in place of one from --source", role=INPUT)
    init: str = flag("", "a finished run to go on from, with its tokenizer and its model", role=INPUT)

    # The model.
    vocab: int = flag(16000, "the most tokens, the separator and the 256 bytes included", least=257, below=1_000_001)
    rank: int = flag(32, "of each operator's U and V")
    trunk: str = flag("gpt2", "GPT-2's block, or Qwen3's", choices=("gpt2", "modern"))
    n_layer: int = flag(6, "transformer blocks")
    n_head: int = flag(6, "attention heads")
    n_embd: int = flag(384, "width")
    block_size: int = flag(512, "context, in tokens")
    copy: int = flag(0, "how many earlier tokens the copy head sees; 0 for no copy head", least=0, below=2**15 + 1)
    dropout: float = flag(0.0, "of the input, and of what each block adds to it", least=0, below=0.9)
    table_dropout: float = flag(0.0, "of the shared table's parts, or of another table's entries", least=0, below=0.9)
    recut: float = flag(0.0, "the chance that training cuts a rare token in two", least=0, below=1)
    calibrate: bool = flag(False, "fit a temperature, and the copy head's trust, on the validation split")

    # The optimiser.
    batch_size: int = flag(24, "windows a step, over all processes")
    windows: str = flag("random", "drawn with replacement, or each token once a pass", choices=("random", "passes"))
    optimizer: str = flag("adamw", "muon takes the trunk's matrices, and AdamW the rest", choices=("adamw", "muon"))
    lr: float = flag(6e-4, "AdamW's peak learning rate")
    table_lr: float = flag(0.0, "the same for the table's vectors; 0 takes --lr", least=0)
    muon_lr: float = flag(0.02, "Muon's peak learning rate")
    even_units: bool = flag(False, "Muon moves all units of a layer alike, so that a strong decay kills none")
    beta2: float = flag(0.999, "AdamW's decay of the squared gradient", below=1)
    weight_decay: float = flag(0.1, "at small and large it follows the text, unless --repeat_decay is given", least=0)
    repeat_decay: float = flag(0.0, "more weight decay for each pass over the text, up to 0.5 more", least=0)
    decay_gains: bool = flag(True, "whether the decay also falls on the norms' gains and on biases")
    grad_clip: float = flag(1.0, "the gradient's largest norm; 0 for no limit", least=0)
    final_lr: float = flag(0.0, "trapezoid: the share of its peak at which the rate ends", least=0, below=1)
    average: float = flag(0.0, "score a moving average of the weights, over this share of the run", least=0, below=1)
    negatives: int = flag(0, "most steps take the softmax over a sample of this many tokens; 0 takes all", least=0)

    # The length: --steps, or else --tflops, or else --passes.
    schedule: str = flag("onecycle", "constant stops with the score", choices=("onecycle", "trapezoid", "constant"))
    steps: int | None = flag(None, "updates")
    tflops: float | None = flag(None, "a budget for the trunk, the head and building the table")
    passes: float | None = flag(2.0, "over the arm's own tokens; constant ignores this")
    spend: float | None = flag(None, "TFLOPs in place of that length; on a small text, the preset may choose it")
    minutes: float | None = flag(None, "wall time for the whole command, which chooses --tflops", role=PLACE)
    warmup: int = flag(200, "constant: warm-up steps", least=0)
    eval_every: int = flag(250, "constant: steps between scores")
    patience: int = flag(5, "constant: stop after this many scores with no gain")

    # How and where.
    device: str = flag("auto", "auto, cpu, cuda[:N] or mps", role=PLACE)
    dtype: str = flag("auto", "auto takes bf16 where the hardware has it", role=PLACE, choices=("auto", "fp32", "bf16"))
    compile: bool = flag(False, "torch.compile; unless given, it is on for GPU runs that repay it", role=PLACE)
    micro_batch: int = flag(0, "windows in one forward pass, to bound memory; 0 picks by device", role=PLACE, least=0)
    save_every: float = flag(60.0, "seconds between checkpoints", role=PLACE, least=0)
    cache: str = flag("runs/.shards", "where tokenized corpora are kept", role=PLACE)
    out: str = flag("", "the run's folder; by default a new one under runs/", role=PLACE)
    resume: bool = flag(False, "go on from the folder's checkpoint, with its config", role=PLACE)

    # No flags: these say how the others came about.
    base: str = ""  # the BASE of an arm's file
    chosen_by: dict[str, str] = field(default_factory=dict)  # flag -> preset, arm, init, text or flag; else the default
    departures: list[str] = field(default_factory=list)  # the flags by which the user changed the method

    def with_values(self, by: str, **values: Any) -> "Config":
        return replace(self, **values, chosen_by=self.chosen_by | dict.fromkeys(values, by))

    def by(self, name: str) -> str:
        return self.chosen_by.get(name, "default")

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.block_size

    @property
    def budget(self) -> float | None:
        """The run's TFLOPs, if they are what sets its length."""
        return self.spend or self.tflops


FLAGS: dict[str, Flag] = {declared.name: declared.metadata["flag"] for declared in fields(Config) if declared.metadata}
DEFAULTS: Values = {name: value for name, value in asdict(Config()).items() if name in FLAGS}
OLDER: Values = {
    name: DEFAULTS[name] if declared.older is MISSING else declared.older for name, declared in FLAGS.items()
}
LENGTHS = "steps", "tflops", "passes"
DECAYS = "weight_decay", "repeat_decay"


def check(cfg: Config) -> None:
    for name, declared in FLAGS.items():
        value = getattr(cfg, name)
        if declared.choices:
            require(value in declared.choices, f"unknown --{name}={value}; choose from {', '.join(declared.choices)}")
        elif type(value) in (int, float):
            require(abs(value) < 2**62, f"--{name} must be a finite number, and less than 2^62")
            require(value < declared.below, f"--{name} must be less than {declared.below:,}")
            if declared.least is None:
                require(value > 0, f"--{name} must be above 0")
            else:
                require(value >= declared.least, f"--{name} must be {declared.least} or more")
    require(cfg.negatives != 1, "--negatives must be 0, or 2 or more")
    require(cfg.n_embd % cfg.n_head == 0, f"--n_embd={cfg.n_embd} must be a multiple of --n_head={cfg.n_head}")
    even_heads = cfg.n_embd // cfg.n_head % 2 == 0
    require(even_heads or cfg.trunk == "gpt2", "rotary positions need heads of even width; change --n_embd or --n_head")


def unused_lengths(config: Mapping[str, Any]) -> Values:
    """None for each length that an earlier one, or the schedule, leaves without effect."""
    if config["steps"]:
        return {"tflops": None, "passes": None}
    return {"passes": None} if config["tflops"] or config["schedule"] == "constant" else {}


def negatives_of(config: Mapping[str, Any]) -> int:
    """The size of a run's samples. It takes none if they would save little, or if its end is not known."""
    return config["negatives"] if 2 * config["negatives"] < config["vocab"] and config["schedule"] != "constant" else 0


def method_of(config: Mapping[str, Any]) -> Values:
    """What makes a stored config's run the run that it is, whichever release stored it."""
    method = {name: config.get(name, OLDER[name]) for name, declared in FLAGS.items() if declared.role == METHOD}
    method |= unused_lengths(method)
    spend = None if method["spend"] == method["tflops"] else method["spend"]
    return method | {"spend": spend, "negatives": negatives_of(method)}
