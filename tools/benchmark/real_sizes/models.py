"""The workloads, with random weights. Each imports its package only when it is built."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import decoder, potentials

# A ready mask spares transformers a look at the positions, for which the host would wait.
CAUSAL = {"attention_mask": {"full_attention": None}}
DECODER_135M = decoder.Shape(30, width=576, heads=9, key_heads=3, hidden=1536, vocabulary=49152)
DECODER_1B = decoder.Shape(16, width=2048, heads=32, key_heads=8, hidden=8192, vocabulary=128256)


@dataclass(frozen=True)
class Model:
    forward: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    trained: Sequence[Tensor] = ()
    """If there are such parameters, `forward` gives a loss, and the workload is its gradient."""
    gives_forces: bool = False
    """`forward` gives an energy, and the workload is its gradient by the first input."""

    @property
    def needs_autograd(self) -> bool:
        return bool(self.trained) or self.gives_forces

    def body(self, *inputs: Tensor) -> list[Tensor]:
        """What every contender runs."""
        if self.gives_forces:
            positions = inputs[0].detach().requires_grad_()
            return list(torch.autograd.grad(self.forward(positions, *inputs[1:]), positions))
        result = self.forward(*inputs)
        if not self.trained:
            return [result]
        gradients = torch.autograd.grad(result, self.trained)
        return [torch.cat([gradient.flatten() for gradient in gradients])]

    def compiled(self) -> "Model":
        return dataclasses.replace(self, forward=torch.compile(self.forward))


def decode(shape: decoder.Shape, batch: int) -> Model:
    step = decoder.decode_step(shape, batch)
    tokens = torch.randint(shape.vocabulary, (batch, 1))
    return Model(step, (tokens, torch.tensor([decoder.CONTEXT - 9])))


def from_timm(name: str, batch: int) -> Model:
    import timm

    model = timm.create_model(name).eval().to(torch.half, memory_format=torch.channels_last)
    images = torch.randn(batch, 3, 224, 224).to(torch.half, memory_format=torch.channels_last)
    return Model(model, (images,))


def from_transformers(kind: str, dtype: torch.dtype, **config: Any) -> nn.Module:
    import transformers
    import transformers.masking_utils

    # Under a capture or a compiler, transformers would otherwise make a mask that hides nothing.
    transformers.masking_utils._ignore_bidirectional_mask_sdpa = lambda *_, **__: True
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config))
    return model.eval().to(dtype)


def prefill_qwen() -> Model:
    tokens = torch.randint(1000, (1, 512))
    model = from_transformers(
        "qwen3",
        torch.bfloat16,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=12,
        num_attention_heads=16,
        num_key_value_heads=8,
        vocab_size=1000,
        use_cache=False,
    )
    return Model(lambda x: model(x, **CAUSAL).last_hidden_state, (tokens,))


def bert(batch: int) -> Model:
    tokens = torch.randint(1000, (batch, 128))
    model = from_transformers("bert", torch.half)
    return Model(lambda x: model(x).last_hidden_state, (tokens,))


def whisper() -> Model:
    spectrogram = torch.randn(1, 80, 3000).half()
    encoder = from_transformers(
        "whisper",
        torch.half,
        d_model=512,
        encoder_layers=6,
        encoder_attention_heads=8,
        decoder_attention_heads=8,
        encoder_ffn_dim=2048,
    ).encoder
    return Model(lambda x: encoder(x).last_hidden_state, (spectrogram,))


def unet() -> Model:
    import diffusers

    model = diffusers.UNet2DModel(
        sample_size=64,
        block_out_channels=(128, 256, 256),
        layers_per_block=1,
        attention_head_dim=64,
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    )
    model.eval().half()
    inputs = (torch.randn(2, 3, 64, 64).half(), torch.tensor([500, 500]))
    return Model(lambda images, timesteps: model(images, timesteps).sample, inputs)


def gat() -> Model:
    """A graph attention network, in float32."""
    from torch_geometric.nn.models import GAT

    model = GAT(64, 128, num_layers=4, heads=4, add_self_loops=False).eval()
    features = torch.randn(2000, 64)
    edges = torch.randint(2000, (2, 30000))
    return Model(model, (features, edges))


def forces(potential: Callable[[], potentials.Energy], atoms: int) -> Model:
    return Model(potential(), potentials.liquid(atoms, neighbours=30), gives_forces=True)


def training(model: nn.Module, loss: Callable[[Tensor], Tensor], batch: Tensor) -> Model:
    def forward(x: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return loss(x)

    return Model(forward, (batch,), list(model.parameters()))


def train_resnet() -> Model:
    import timm

    model = timm.create_model("resnet34").to(memory_format=torch.channels_last)
    images = torch.randn(32, 3, 128, 128).to(memory_format=torch.channels_last)
    return training(model, lambda x: model(x).float().logsumexp(1).mean(), images)


def train_gpt() -> Model:
    import transformers

    config = transformers.Qwen3Config(
        vocab_size=8192,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=6,
        num_attention_heads=6,
        num_key_value_heads=6,
        head_dim=64,
        use_cache=False,
    )
    model = transformers.Qwen3ForCausalLM(config)

    def loss(tokens: Tensor) -> Tensor:
        logits = model(tokens, **CAUSAL).logits
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    return training(model, loss, torch.randint(8192, (16, 256)))


MODELS: dict[str, Callable[[], Model]] = {
    "decode_135m": partial(decode, DECODER_135M, batch=1),
    "decode_1b": partial(decode, DECODER_1B, batch=1),
    "decode_1b_16": partial(decode, DECODER_1B, batch=16),
    "prefill_qwen": prefill_qwen,
    "bert_1": partial(bert, batch=1),
    "bert_16": partial(bert, batch=16),
    "whisper": whisper,
    "vit_8": partial(from_timm, "vit_base_patch16_224", batch=8),
    "swin_1": partial(from_timm, "swin_tiny_patch4_window7_224", batch=1),
    "resnet_1": partial(from_timm, "resnet50", batch=1),
    "resnet_32": partial(from_timm, "resnet50", batch=32),
    "unet": unet,
    "gat": gat,
    "train_resnet": train_resnet,
    "train_gpt": train_gpt,
    "schnet": partial(forces, potentials.schnet, atoms=1000),
    "e3nn": partial(forces, potentials.equivariant, atoms=500),
}


def build(name: str, device: str) -> Model:
    """Also sets the grad mode that the workload runs in."""
    torch.manual_seed(0)
    with torch.device(device):
        model = MODELS[name]()
    torch.set_grad_enabled(model.needs_autograd)
    return model
