#!/usr/bin/env python3
"""Export a sentence encoder for examples/embed.cpp.

The folder gets encoder.pt2, which is the model, and answers.pt, which holds some requests together
with Python's answers to them. Run this where the C++ program will run: the file is for the GPU if
there is one, and for the CPU otherwise.
"""

import argparse
from pathlib import Path

import torch
import transformers
from torch import Tensor

REQUESTS = (
    ["The GPU is waiting for its next kernel."],
    ["A graph launches all of them at once.", "Paris", "What is the capital of France?"],
    [f"Sentence number {number} has {'many ' * number}words." for number in range(11)],
    ["This one goes on and on. " * 20, "This one does not."],
)


class Encoder(torch.nn.Module):
    """Gives a unit vector for each sentence, and the state of each token."""

    def __init__(self, transformer: torch.nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        states = self.transformer(input_ids=ids, attention_mask=mask).last_hidden_state
        weights = mask.unsqueeze(-1)
        mean = (states.float() * weights).sum(1) / weights.sum(1).clamp(min=1)
        return torch.nn.functional.normalize(mean), states


def export(model: Encoder, ids: Tensor, mask: Tensor, path: Path) -> None:
    # nativert reads a wrong part of a weight that shares its memory with another.
    for weight in (*model.parameters(), *model.buffers()):
        weight.data = weight.data.clone()

    shape = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    with torch.no_grad():
        program = torch.export.export(model, (ids, mask), dynamic_shapes=(shape, shape))
    # nativert would compute results that nothing reads, and keep them until its next call.
    program.graph.eliminate_dead_code()
    torch.export.save(program, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a folder, or a name on the Hugging Face Hub; default: %(default)s",
    )
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = Encoder(transformers.AutoModel.from_pretrained(args.model))
    model.to(device, getattr(torch, args.dtype)).eval()

    answers = []
    for sentences in REQUESTS:
        batch = tokenizer(sentences, padding=True, return_tensors="pt").to(device)
        ids, mask = batch["input_ids"], batch["attention_mask"]
        with torch.no_grad():
            vectors, states = model(ids, mask)
        answers.append({"ids": ids, "mask": mask, "vectors": vectors, "states": states})

    args.folder.mkdir(parents=True, exist_ok=True)
    torch.save(answers, args.folder / "answers.pt")
    # torch.export takes a size of 1 in its example for a constant, so the example has several rows.
    export(model, answers[1]["ids"], answers[1]["mask"], args.folder / "encoder.pt2")
    print(f"Exported {args.model} to {args.folder}, in {args.dtype} for {device}.")


if __name__ == "__main__":
    main()
