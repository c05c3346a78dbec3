#!/usr/bin/env python3
"""Export torchvision, timm and transformers models, for tests and benchmarks.

All but one have random weights. Each becomes NAME.pt (TorchScript) and NAME.inputs (its arguments
for the torchscript example). A name that ends in `_export` or `_aoti` becomes NAME.pt2 instead,
which is a file of torch.export or an AOTInductor package. All these files record their device, so
models are exported on the GPU where there is one. Files that are up to date are kept.
"""

import argparse
import hashlib
import importlib
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Input:
    """Normal float32 values, or int64 values below `high`."""

    shape: tuple[int, ...]
    high: int | None = None

    def random(self, device: str) -> Tensor:
        if self.high is None:
            return torch.randn(self.shape, device=device)
        return torch.randint(self.high, self.shape, device=device)

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        return shape if self.high is None else f"{shape}:int64:{self.high}"


@dataclass(frozen=True)
class Model:
    make: Callable[[], nn.Module]
    inputs: tuple[Input, ...]
    trained: bool = False

    def example(self, device: str) -> tuple[Tensor, ...]:
        return tuple(each.random(device) for each in self.inputs)


class PlainOutputs(nn.Module):
    """Gives a transformers model's tensors as a tuple, which a trace can return."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(each for each in self.model(*inputs).values() if isinstance(each, Tensor))


def vision(name: str, size: int = 224, batch: int = 1, **options: Any) -> Model:
    def make() -> nn.Module:
        model: nn.Module = getattr(importlib.import_module("torchvision.models"), name)(**options)
        return model

    return Model(make, (Input((batch, 3, size, size)),))


def timm(name: str, trained: bool = False) -> Model:
    """Trained weights are downloaded from the Hugging Face Hub."""

    def make() -> nn.Module:
        model: nn.Module = importlib.import_module("timm").create_model(name, pretrained=trained)
        return model

    return Model(make, (Input((1, 3, 224, 224)),), trained)


def text(name: str, *inputs: Input, **options: Any) -> Model:
    def make() -> nn.Module:
        kind = getattr(importlib.import_module("transformers"), name)
        return PlainOutputs(kind(kind.config_class(use_cache=False, **options)))

    return Model(make, inputs)


def small_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 10))


SENTENCE = Input((1, 128), high=30522)
TOKENS = Input((2, 32), high=1000)
MASK = Input((2, 32), high=2)
SMALL = {"vocab_size": 1000, "num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4}

MODELS = {
    "googlenet": vision("googlenet", aux_logits=False, init_weights=False),
    "inception_v3": vision("inception_v3", 299, aux_logits=False, init_weights=False),
    "bert": text("BertModel", SENTENCE),
    "resnet50": vision("resnet50"),
    "mobilenet_v3": vision("mobilenet_v3_large"),
    "shufflenet_v2": vision("shufflenet_v2_x1_0"),
    "squeezenet": vision("squeezenet1_1"),
    "mobilenet_v2": vision("mobilenet_v2"),
    "efficientnet_b0": vision("efficientnet_b0"),
    "regnet": vision("regnet_y_400mf"),
    "convnext_tiny": vision("convnext_tiny", layer_scale=0.5),
    "ghostnet": timm("ghostnet_100"),
    "resnest": timm("resnest14d"),
    "deit": timm("deit_tiny_patch16_224"),
    "resnet18_trained": timm("resnet18.a1_in1k", trained=True),
    "resnet50_batch_32": vision("resnet50", batch=32),
    "bert_6_layers": text("BertModel", SENTENCE, Input((1, 128), high=2), num_hidden_layers=6),
    "distilbert": text("DistilBertModel", SENTENCE),
    "gpt2_6_layers": text("GPT2Model", SENTENCE, num_hidden_layers=6),
    "llama_8_layers": text(
        "LlamaModel",
        SENTENCE,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=8,
        num_attention_heads=8,
    ),
    "densenet": vision("DenseNet", 64, block_config=(2, 2, 2, 2)),
    "efficientnet": vision("efficientnet_b0", 96),
    "shufflenet": vision("shufflenet_v2_x0_5", 96),
    "convnext": vision("convnext_tiny", 64, layer_scale=0.5),
    "vit": vision(
        "VisionTransformer",
        64,
        image_size=64,
        patch_size=8,
        num_layers=2,
        num_heads=4,
        hidden_dim=128,
        mlp_dim=256,
    ),
    "gpt2": text("GPT2LMHeadModel", TOKENS, bos_token_id=0, eos_token_id=0, **SMALL),
    "llama": text("LlamaForCausalLM", TOKENS, intermediate_size=256, **SMALL),
    "t5": text("T5EncoderModel", TOKENS, MASK, d_ff=256, **SMALL),
    "mlp": Model(small_mlp, (Input((8, 64)),)),
}
# Each is the name of a model, and the route that it takes instead of TorchScript.
PROGRAMS = ("mlp_aoti", "bert_6_layers_aoti", "bert_6_layers_export")


def build(name: str, device: str) -> nn.Module:
    """The model in eval mode, with weights under which its outputs depend on its inputs."""
    torch.manual_seed(0)
    model = MODELS[name].make().requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() > 1 and not weight.any():  # Some classifiers start at zero.
            weight.normal_(std=0.02)
    model.to(device).eval()

    # With BatchNorm's initial statistics a deep net's signal dies out or explodes, so measure real
    # ones. The bias keeps most units active, so rounding errors grow little with depth.
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    if norms and not MODELS[name].trained:
        for norm in norms:
            norm.momentum = 1.0
            nn.init.ones_(norm.train().bias)
        model(torch.cat([MODELS[name].example(device)[0] for _ in range(4)]))
    return model.eval()


def first(outputs: Tensor | tuple[Tensor, ...]) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs[0]


def trace(name: str, device: str, path: Path) -> None:
    model = build(name, device)
    example, other = MODELS[name].example(device), MODELS[name].example(device)
    a, b = first(model(*example)), first(model(*other))
    if not (a - b).abs().max() > 0.01 * a.abs().max():
        raise ValueError("its outputs are not finite, or hardly depend on its inputs")
    jit: Any = torch.jit
    jit.trace(model, example, check_trace=False).save(str(path))
    path.with_suffix(".inputs").write_text(" ".join(map(str, MODELS[name].inputs)) + "\n")


def write_program(name: str, device: str, path: Path) -> None:
    """Writes a file for nativert, or has AOTInductor compile one."""
    model, _, route = name.rpartition("_")
    program = torch.export.export(build(model, device), MODELS[model].example(device))
    if route == "export":
        program.graph.eliminate_dead_code()
        torch.export.save(program, path)
        return
    inductor = importlib.import_module("torch._inductor")
    inductor.aoti_compile_and_package(
        program,
        package_path=str(path),
        # Both pay only when many packages are compiled.
        inductor_configs={"compile_threads": 1, "aot_inductor.precompile_headers": False},
    )


def export(name: str, folder: Path) -> str:
    """Runs in a process of its own: CUDA must not be touched before the fork."""
    warnings.simplefilter("ignore")  # The tracer warns of every shape that it makes a constant.
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    path = folder / (name + (".pt2" if name in PROGRAMS else ".pt"))
    stamp = path.with_suffix(".stamp")
    source = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    version = f"{source} {torch.__version__} {device}\n"
    if path.exists() and stamp.exists() and stamp.read_text() == version:
        return f"{path} is up to date"

    start = time.monotonic()
    stamp.unlink(missing_ok=True)
    with torch.no_grad():
        if name in PROGRAMS:
            write_program(name, device, path)
        else:
            trace(name, device, path)
    stamp.write_text(version)
    return f"{path} exported on {device} in {time.monotonic() - start:.0f} s"


def main() -> int:
    known = [*MODELS, *PROGRAMS]
    offline = [name for name in known if name in PROGRAMS or not MODELS[name].trained]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(known)}; default: all that need no download"
    )
    args = parser.parse_args()
    names = list(dict.fromkeys(args.names or offline))
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown model {unknown[0]}; choose from {', '.join(known)}")

    args.folder.mkdir(parents=True, exist_ok=True)
    workers = min(len(names), len(os.sched_getaffinity(0)))
    status = 0
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        jobs = {name: pool.submit(export, name, args.folder) for name in names}
        for name, job in jobs.items():
            if error := job.exception():
                print(f"could not export {name}: {error!r}", file=sys.stderr, flush=True)
                status = 1
            else:
                print(job.result(), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
