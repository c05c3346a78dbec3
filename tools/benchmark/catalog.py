"""Every workload whose contenders run in separate processes, with its targets."""

from collections.abc import Sequence
from dataclasses import dataclass

EAGER, HAND, REPRISE = USUAL = ("eager", "hand-written", "reprise")
BMM, BARE = "hand-written bmm", "bare launch"
INDUCTOR, AUTOTUNED = INDUCTORS = ("inductor", "inductor max-autotune")
FAST = "reprise fast"
PREFETCH, ON_DEVICE = "hand-written prefetch", "reprise on device"
CALLABLES = "make_graphed_callables"
WITH_FAST = (*USUAL, FAST)
WITH_INDUCTOR = (*WITH_FAST, *INDUCTORS)

# Each is a program in programs/ that measures its rows in one process.
SUITES = (
    "disturbance",
    "overhead",
    "following",
    "breaks",
    "control_flow",
    "generation",
    "requests",
    "startup",
    "routes",
    "cost",
    "kernels",
    "kernels_cupy",
)
# The names in tools/export_models.py of the files that a suite loads.
SUITE_MODELS = {
    "startup": ("bert_6_layers",),
    "routes": ("bert_6_layers", "bert_6_layers_export", "bert_6_layers_aoti"),
}
# Each times the steps of a training loop as they follow each other.
LOOPS = ("gan", "upload", "block")
# Its workloads are in Python, and reach reprise through the bridge.
REAL_SIZES = "real-sizes"
PARTS = (
    "inference",
    "networks",
    "training",
    *LOOPS,
    "serving",
    *SUITES,
    REAL_SIZES,
    "compile_time",
)


@dataclass(frozen=True)
class Workload:
    part: str
    name: str
    title: str
    target: float
    contenders: tuple[str, ...] = WITH_INDUCTOR
    traced: bool = False
    group: str = ""
    """A name that selects all the rows of its table."""
    fast_target: float = 1
    """Of fast numerics and frozen weights, over Inductor."""
    downloads: bool = False
    """It needs the network, so only its own name selects it."""
    package: str = ""
    """A Python package without which it is skipped."""

    @property
    def key(self) -> str:
        return f"{self.part}:{self.name}"

    @property
    def program(self) -> str:
        if self.part == "networks" or self.group == "serving:buckets":
            return "inference"
        return "calls" if self.part == "overhead" else self.part


def real_size(name: str, package: str, target: float, fast_target: float) -> Workload:
    """Both targets are over Inductor."""
    contenders = (*INDUCTORS, HAND, REPRISE, FAST)
    return Workload(
        REAL_SIZES, name, name, target, contenders, fast_target=fast_target, package=package
    )


AVERAGED_WORKLOADS = (
    real_size("decode_135m", "", 1.2, 2.4),
    real_size("decode_1b", "", 1.4, 1.9),
    real_size("decode_1b_16", "", 1.05, 1.3),
    real_size("prefill_qwen", "transformers", 0.95, 1.2),
    real_size("bert_1", "transformers", 1.0, 1.4),
    real_size("bert_16", "transformers", 0.95, 1.1),
    real_size("whisper", "transformers", 0.95, 1.2),
    real_size("vit_8", "timm", 0.95, 1.1),
    real_size("swin_1", "timm", 1.0, 1.4),
    real_size("resnet_1", "timm", 1.15, 1.5),
    real_size("resnet_32", "timm", 1.1, 1.3),
    real_size("unet", "diffusers", 0.85, 1.3),
    real_size("gat", "torch_geometric", 1.0, 1.5),
    real_size("train_resnet", "timm", 1.05, 1.3),
    real_size("train_gpt", "transformers", 0.9, 1.2),
)
# For the geometric mean of all of those.
MEAN_TARGET = 1.0
MEAN_FAST_TARGET = 1.35
REAL_SIZE_WORKLOADS = (
    *AVERAGED_WORKLOADS,
    real_size("schnet", "torch_geometric", 0.85, 1.3),
    real_size("e3nn", "e3nn", 0.85, 1.3),
)

WORKLOADS = (
    Workload("inference", "ensemble", "Ensemble forces", 5, (*WITH_INDUCTOR, BMM), fast_target=5),
    Workload("inference", "googlenet", "GoogLeNet", 2, traced=True, fast_target=1.5),
    Workload("inference", "inception_v3", "Inception v3", 1.65, traced=True, fast_target=1.4),
    Workload("inference", "decode", "Decode step", 2, fast_target=1.2),
    Workload("inference", "bert", "BERT-base", 1.25, traced=True, fast_target=1.05),
    Workload("inference", "resnet50", "ResNet-50", 1.2, traced=True, fast_target=1.05),
    Workload("inference", "mobilenet_v3", "MobileNet v3", 1.3, traced=True, fast_target=1.1),
    Workload("inference", "recurrent", "Recurrent cell", 2.5),
    Workload("inference", "stencil", "Stencil", 2.5),
    *(
        Workload("networks", name, title, 1.2, traced=True)
        for name, title in (
            ("shufflenet_v2", "ShuffleNet v2 x1.0"),
            ("squeezenet", "SqueezeNet 1.1"),
            ("mobilenet_v2", "MobileNet v2"),
            ("efficientnet_b0", "EfficientNet-B0"),
            ("regnet", "RegNetY-400MF"),
            ("convnext_tiny", "ConvNeXt-T"),
            ("ghostnet", "GhostNet"),
            ("resnest", "ResNeSt-14"),
            ("resnet50_batch_32", "ResNet-50, batch 32"),
            ("deit", "DeiT-Ti"),
            ("distilbert", "DistilBERT"),
            ("gpt2_6_layers", "GPT-2, 6 layers"),
            ("llama_8_layers", "Llama, 8 layers"),
        )
    ),
    Workload(
        "networks", "resnet18_trained", "ResNet-18, trained", 1.2, traced=True, downloads=True
    ),
    Workload("training", "mlp", "MLP", 1.35, fast_target=1.4),
    Workload("training", "transformer", "Transformer encoder", 1.25, fast_target=1.1),
    Workload("training", "resnet18", "ResNet-18", 1.12, fast_target=1.05),
    Workload("gan", "pinned", "Pinned batches", 1, USUAL),
    Workload("gan", "pageable", "Pageable batches", 1, (EAGER, REPRISE)),
    Workload("upload", "large_batch", "24 MiB, pinned", 1, (HAND, PREFETCH, REPRISE, ON_DEVICE)),
    Workload("block", "mlp_block", "MLP", 1, (*USUAL, CALLABLES)),
    Workload("block", "encoder_block", "Transformer encoder", 1, (*USUAL, CALLABLES)),
    *(
        Workload("serving", name + suffix, title + more, 1, WITH_FAST, group="serving:server")
        for name, title in (("one_bucket", "Bucket 32"), ("three_buckets", "Buckets 8, 16, 32"))
        for suffix, more in (("", ""), ("_x4", "; 4 instances"))
    ),
    *(
        Workload("serving", f"rows_{n}", f"rows: {n}", 1, WITH_FAST, group="serving:buckets")
        for n in (4, 8, 16, 32)
    ),
    *(
        Workload("overhead", f"{name}_{n}", f"inputs: {n}", target, who, group=f"overhead:{name}")
        for name, target, who in (("host", 3, USUAL), ("back_to_back", 1.3, (HAND, BARE, REPRISE)))
        for n in (1, 4, 16)
    ),
    *REAL_SIZE_WORKLOADS,
)


@dataclass(frozen=True)
class Selection:
    workloads: list[Workload]
    """Those that have a program in programs/."""
    suites: list[tuple[str, str]]
    """Programs, each with the workload to run, or "" for all."""
    compile_time: bool
    real_sizes: list[Workload]

    @property
    def programs(self) -> list[str]:
        """Those of programs/*.cpp that have to be built."""
        suites = (part for part, _ in self.suites if part != "kernels_cupy")
        return sorted({*(each.program for each in self.workloads), *suites})


def select(names: Sequence[str]) -> Selection:
    """A name is PART, PART:WORKLOAD or a workload of `WORKLOADS`. No name selects every part."""
    chosen: set[Workload] = set()
    suites = []
    for name in dict.fromkeys(names or PARTS):
        part, _, workload = name.partition(":")
        found = {w for w in WORKLOADS if name and name in (w.part, w.group, w.key, w.name)}
        chosen |= {w for w in found if not w.downloads or name in (w.key, w.name)}
        if part in SUITES and not (found and workload):
            suites.append((part, workload))
        elif not found and name != "compile_time":
            known = [each.key for each in WORKLOADS if each.part == part] or PARTS
            raise ValueError(f"there is no benchmark {name}; choose from {', '.join(known)}")
    workloads = [each for each in WORKLOADS if each in chosen and each.part != REAL_SIZES]
    real_sizes = [each for each in REAL_SIZE_WORKLOADS if each in chosen]
    return Selection(workloads, suites, "compile_time" in (names or PARTS), real_sizes)
