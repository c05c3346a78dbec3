"""Exports models with an example's Python script, and has the example compare with Python.

The models are small and random, unless --trained asks for one from the Hugging Face Hub. The test
is skipped if transformers is missing, or if the trained model cannot be downloaded.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SKIPPED = 77
SCRIPTS = {"embed": "export_encoder.py", "continue_text": "export_decoder.py"}
TRAINED = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "continue_text": "distilbert/distilgpt2",
}
SMALL = {"vocab_size": 200, "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
GATED = {"intermediate_size": 128, "num_key_value_heads": 2}
# Each has the class of a model, further options of its configuration, and those of the script.
RANDOM = {
    "embed": [
        ("BertModel", {"intermediate_size": 128}, []),
        ("BertModel", {"intermediate_size": 128}, ["--dtype=float16"]),
    ],
    "continue_text": [
        ("LlamaForCausalLM", {**GATED, "initializer_range": 0.3}, []),
        ("Qwen3ForCausalLM", {**GATED, "initializer_range": 0.3}, []),
        ("GPT2LMHeadModel", {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}, []),
    ],
}


def save_random_model(kind, options, folder):
    """Its tokenizer knows the words of the scripts."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, kind)
    model_class(model_class.config_class(**SMALL, **options)).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(vocab_size=200, special_tokens=["?"])
    words.train([str(EXAMPLES / script) for script in SCRIPTS.values()], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    tokenizer.save_pretrained(folder)


def can_download(name):
    import transformers

    try:
        transformers.AutoModel.from_pretrained(name)
    except OSError as error:
        print(f"skipped: {name} could not be downloaded: {error}")
        return False
    return True


def passes(example, model, options):
    with tempfile.TemporaryDirectory() as folder:
        export = [sys.executable, EXAMPLES / SCRIPTS[example.name], folder, "--model", model]
        return subprocess.call(export + options) == 0 and subprocess.call([example, folder]) == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", type=Path, help="the built program")
    parser.add_argument("--trained", action="store_true")
    args = parser.parse_args()
    example = args.example.resolve()

    if not all(importlib.util.find_spec(package) for package in ("torch", "transformers")):
        print(f"skipped: {sys.executable} lacks torch or transformers")
        return SKIPPED
    if args.trained:
        if not can_download(TRAINED[example.name]):
            return SKIPPED
        return 0 if passes(example, TRAINED[example.name], []) else 1

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        runs = []
        for number, (kind, configuration, options) in enumerate(RANDOM[example.name]):
            folder = Path(scratch, str(number))
            save_random_model(kind, configuration, folder)
            runs.append(pool.submit(passes, example, folder, options))
        return 0 if all([run.result() for run in runs]) else 1


if __name__ == "__main__":
    sys.exit(main())
