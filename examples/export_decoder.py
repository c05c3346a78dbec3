#!/usr/bin/env python3
"""Export a language model of transformers with a static cache, for examples/continue_text.cpp.

The folder gets decoder.pt2, which is the model with its cache, and answers.pt, which holds some
prompts together with the tokens that transformers generates for them. Run this where the C++
program will run: the file is for the GPU if there is one, and for the CPU otherwise.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

CACHE_LENGTH = 256
NEW_TOKENS = 30
PROMPTS = (
    "The lighthouse keeper opened the door, " * 10 + "and then",
    "A list of things to pack for a week in the mountains:",
    "Paris",
)


def export(model: Any, path: Path) -> None:
    model.generation_config.cache_implementation = "static"
    decoder = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=CACHE_LENGTH)
    # nativert reads a wrong part of a weight that shares its memory with another.
    for weight in (*decoder.parameters(), *decoder.buffers()):
        weight.data = weight.data.clone()

    positions = torch.arange(3, device=model.device)
    example = {"input_ids": positions.unsqueeze(0).clone(), "cache_position": positions}
    count = torch.export.Dim.DYNAMIC
    shapes = {"input_ids": {1: count}, "cache_position": {0: count}}
    with torch.no_grad():
        program = torch.export.export(decoder, (), example, dynamic_shapes=shapes)
    # nativert would compute results that nothing reads, and keep them until its next call.
    program.graph.eliminate_dead_code()
    torch.export.save(program, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder, or a name on the Hugging Face Hub; default: %(default)s",
    )
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    # In 16 bits, rounding often decides between two tokens, so that texts cannot be compared.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    model.to(device, torch.float32).eval()
    model.generation_config = transformers.GenerationConfig(use_cache=True, do_sample=False)

    answers = []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"].to(device)
        text = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)
        answers.append({"prompt": ids[0], "continuation": text[0, ids.size(1) :]})
        print(repr(tokenizer.decode(text[0])))

    args.folder.mkdir(parents=True, exist_ok=True)
    torch.save(answers, args.folder / "answers.pt")
    export(model, args.folder / "decoder.pt2")
    print(f"Exported {args.model} to {args.folder}, for {device}.")


if __name__ == "__main__":
    main()
