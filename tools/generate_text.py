#!/usr/bin/env python3
"""Continue a prompt with a trained GPT-2, through examples/generate.cpp.

Needs transformers. A model that is not a folder is downloaded from the Hugging Face Hub.
"""

import argparse
import importlib
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Command = Sequence[str | Path]

BUILD_AND_RUN = (sys.executable, Path(__file__).resolve().parent / "dev", "run", "generate")
# What examples/gpt2.hpp takes for granted.
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
PROMPTS = (
    "The lighthouse keeper opened the door and",
    "Paris",
    "A graph records the kernels that a program launches, so that all of them can be launched again"
    " at once. That saves the time which the host would spend on each of them, and it matters most"
    " when the kernels are short. In a language model,",
    "Thanks for reading, and see you next",
)


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    count: int
    stop: int
    top_k: int = 1
    top_p: float = 1
    temperature: float = 1
    seed: int = 0


def load(name: str) -> tuple[Any, Any]:
    """The model, in float32 on the CPU, and its tokenizer."""
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(name)
    for key, wanted in ARCHITECTURE.items():
        if (found := getattr(config, key, None)) != wanted:
            raise ValueError(f"{name} has {key} {found!r}, but the example needs {wanted!r}")
    model = transformers.GPT2LMHeadModel.from_pretrained(name).float().eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)


def export(model: Any, path: Path) -> None:
    """Writes a plain dict of tensors, which `torch::pickle_load` reads."""
    weights = {"heads": torch.tensor(model.config.n_head)}
    for name, weight in model.transformer.named_parameters():
        turned = name.startswith("h.") and weight.dim() == 2  # transformers keeps [in, out].
        weights[name] = (weight.T if turned else weight).detach().contiguous()
    torch.save(weights, path)


def generate(example: Command, request: Request) -> list[int]:
    """`example` is the program and its file of weights."""
    sampling = (request.top_k, request.top_p, request.temperature, request.seed)
    words = map(str, (request.count, request.stop, *sampling, *request.prompt))
    done = subprocess.run([*example, *words], stdout=subprocess.PIPE, text=True, check=True)
    return [int(word) for word in done.stdout.splitlines()[-1].split()]


def greedy_reference(model: Any, request: Request) -> list[int]:
    prompt = torch.tensor([request.prompt])
    text = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=request.count,
        eos_token_id=request.stop,
        pad_token_id=request.stop,
    )
    return [int(token) for token in text[0, len(request.prompt) :]]


def check(model: Any, example: Command, requests: Sequence[Request]) -> bool:
    """Compares greedy tokens with transformers'. The first request comes again with one of its own
    tokens as the stop token, so that one text ends early whatever the model."""
    first = requests[0]
    tokens = greedy_reference(model, first)
    passed = True
    for request in (*requests, Request(first.prompt, first.count, tokens[len(tokens) // 2])):
        ids, expected = generate(example, request), greedy_reference(model, request)
        end = f"stop token {request.stop}" if ids[-1] == request.stop else "the count"
        verdict = "equal transformers'" if ids == expected else f"DIFFER: {ids}, not {expected}"
        print(f"Prompt of {len(request.prompt)}: {len(ids)} tokens, up to {end}, {verdict}")
        passed &= ids == expected
    return passed


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", help="the text to continue")
    add("--model", default="distilbert/distilgpt2", help="a name or folder; default: %(default)s")
    add("--count", type=int, default=60, help="the most tokens to add; default: %(default)s")
    add("--top-k", type=int, default=50, help="1 is greedy; default: %(default)s")
    add("--top-p", type=float, default=0.95, help="default: %(default)s")
    add("--temperature", type=float, default=0.8, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--check", action="store_true", help="compare greedy tokens with transformers' on the CPU")
    add("--program", type=Path, help="the built example; by default tools/dev builds it")
    add("--weights", type=Path, help="keep the exported weights in this file")
    return parser.parse_args()


def run(args: argparse.Namespace, weights: Path) -> bool:
    model, tokenizer = load(args.model)
    export(model, weights)
    example = [*([args.program.resolve()] if args.program else BUILD_AND_RUN), weights]
    stop = tokenizer.eos_token_id
    texts = PROMPTS if args.prompt is None else [args.prompt]
    prompts = [tokenizer.encode(text) or [tokenizer.bos_token_id] for text in texts]
    if args.check:
        return check(model, example, [Request(prompt, args.count, stop) for prompt in prompts])
    sampling = (args.top_k, args.top_p, args.temperature, args.seed)
    ids = generate(example, Request(prompts[0], args.count, stop, *sampling))
    print(tokenizer.decode([*prompts[0], *ids], skip_special_tokens=True))
    return True


def main() -> int:
    args = parse()
    if importlib.util.find_spec("transformers") is None:
        sys.exit(f"{sys.executable} has no transformers; install it with pip")
    try:
        with tempfile.TemporaryDirectory() as folder:
            return 0 if run(args, args.weights or Path(folder, "weights.pt")) else 1
    except subprocess.CalledProcessError as error:
        sys.exit(f"the example failed with status {error.returncode}")
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
