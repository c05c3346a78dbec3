"""Interatomic potentials in float32. Each gives the energy of some atoms, from their positions and
a list of the pairs that are neighbours. A simulation needs the gradient of that energy."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CUTOFF = 5.0
SPECIES = 8

Energy = Callable[[Tensor, Tensor, Tensor], Tensor]


def liquid(atoms: int, neighbours: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gives positions, species and pairs. Each atom is paired with its nearest neighbours, most of
    which lie within the cutoff. The pairs are sorted by their first atom."""
    density = 1.5 * neighbours / (4 / 3 * math.pi * CUTOFF**3)
    positions = torch.rand(atoms, 3) * (atoms / density) ** (1 / 3)
    nearest = torch.cdist(positions, positions).topk(neighbours + 1, largest=False).indices[:, 1:]
    pairs = torch.stack([torch.arange(atoms).repeat_interleave(neighbours), nearest.flatten()])
    return positions, torch.randint(1, SPECIES, (atoms,)), pairs


def schnet() -> Energy:
    """The layers of PyTorch Geometric's SchNet, with the neighbour list as an input."""
    from torch_geometric.nn.models import SchNet

    model = SchNet(cutoff=CUTOFF).eval().requires_grad_(False)

    def energy(positions: Tensor, species: Tensor, pairs: Tensor) -> Tensor:
        distances = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=-1)
        expanded = model.distance_expansion(distances)
        features = model.embedding(species)
        for interaction in model.interactions:
            features = features + interaction(features, pairs, distances, expanded)
        return model.lin2(model.act(model.lin1(features))).sum()

    return energy


class EquivariantLayer(nn.Module):
    """Multiplies each neighbour's features by the spherical harmonics of its direction, with
    weights that depend on its distance. The sum over the neighbours goes through a gate."""

    def __init__(self, features: Any, harmonics: Any, channels: int, radial_inputs: int) -> None:
        from e3nn import nn as layers
        from e3nn import o3

        super().__init__()
        self.gate = layers.Gate(
            f"{channels}x0e",
            [functional.silu],
            f"{2 * channels}x0e",
            [torch.sigmoid],
            f"{channels}x1o + {channels}x2e",
        )
        results: list[tuple[int, Any]] = []
        paths = []
        for i, (count, left) in enumerate(features):
            for k, (_, right) in enumerate(harmonics):
                for result in left * right:
                    if result in self.gate.irreps_in:
                        paths.append((i, k, len(results), "uvu", True))
                        results.append((count, result))
        messages, places, _ = o3.Irreps(results).sort()
        self.product = o3.TensorProduct(
            features,
            harmonics,
            messages,
            [(i, k, places[result], *rest) for i, k, result, *rest in paths],
            shared_weights=False,
        )
        widths = [radial_inputs, 64, 64, self.product.weight_numel]
        self.radial = layers.FullyConnectedNet(widths, functional.silu)
        self.before = o3.Linear(features, features)
        self.after = o3.Linear(messages.simplify(), self.gate.irreps_in)
        self.skip = o3.Linear(features, self.gate.irreps_in)

    def forward(self, features: Tensor, pairs: Tensor, harmonics: Tensor, basis: Tensor) -> Tensor:
        messages = self.product(self.before(features)[pairs[1]], harmonics, self.radial(basis))
        sums = messages.new_zeros(len(features), messages.shape[1]).index_add(0, pairs[0], messages)
        neighbours = len(messages) / len(features)
        return self.gate(self.after(sums / math.sqrt(neighbours)) + self.skip(features))


def equivariant(channels: int = 32, depth: int = 3, radial_inputs: int = 8) -> Energy:
    """A network of e3nn's layers, with features up to degree 2."""
    import e3nn
    from e3nn import o3

    # Inductor cannot look into TorchScript, which e3nn would otherwise use.
    e3nn.set_optimization_defaults(jit_mode="eager")
    harmonics = o3.SphericalHarmonics([0, 1, 2], normalize=True, normalization="component")
    embedding = nn.Embedding(SPECIES, channels)
    features = o3.Irreps(f"{channels}x0e")
    layers = nn.ModuleList()
    for _ in range(depth):
        layer = EquivariantLayer(features, harmonics.irreps_out, channels, radial_inputs)
        layers.append(layer)
        features = layer.gate.irreps_out
    readout = o3.Linear(features, "0e")
    nn.ModuleList([embedding, layers, readout]).eval().requires_grad_(False)
    frequencies = torch.arange(1, radial_inputs + 1) * math.pi / CUTOFF

    def energy(positions: Tensor, species: Tensor, pairs: Tensor) -> Tensor:
        vectors = positions[pairs[1]] - positions[pairs[0]]
        distances = vectors.norm(dim=1, keepdim=True)
        envelope = (1 - (distances / CUTOFF).clamp(max=1) ** 2) ** 2
        basis = torch.sin(frequencies * distances) / distances * envelope
        directions = harmonics(vectors)
        x = embedding(species)
        for each in layers:
            x = each(x, pairs, directions, basis)
        return readout(x).sum()

    return energy
