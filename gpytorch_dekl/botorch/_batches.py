"""Surrogates of several data sets as one batch, which is how BoTorch cross-validates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._weights import BlocksPlusLowRank, FullRank
from ..models import DEKL, constant_mean, from_weights
from ..variational import posterior_weights


class _OwnNetworks(nn.Module):
    """Runs each of B networks on its own points ``(..., B, N, D)``, and pads their features with zeros."""

    def __init__(self, networks: Sequence[nn.Module], out_features: int) -> None:
        super().__init__()
        self.networks, self.out_features = nn.ModuleList(networks), out_features
        self.batch_shape = torch.Size([len(networks)])

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(*torch.broadcast_shapes(x.shape[:-2], self.batch_shape), -1, -1)
        features = [network(points) for network, points in zip(self.networks, x.unbind(-3), strict=True)]
        return torch.stack([pad(each, (0, self.out_features - each.size(-1))) for each in features], dim=-3)


def as_batch(models: Sequence[DEKL]) -> DEKL:
    """Join models with constant means, each of which has features of its own."""
    size = max(model.num_features for model in models)
    posteriors = [BlocksPlusLowRank.of(posterior_weights(model)) for model in models]
    padded = [q.extended(size - q.mean.size(-1)).full_rank() for q in posteriors]
    mean_module = constant_mean(torch.stack([model.mean_module.constant for model in models]))
    network = _OwnNetworks([model.feature_network for model in models], size)
    weights = FullRank(torch.stack([q.mean for q in padded]), torch.stack([q.scale_tril for q in padded]))
    model = from_weights(network, weights, num_outputs=models[0].num_outputs, mean_module=mean_module)
    return model.requires_grad_(False).eval()
