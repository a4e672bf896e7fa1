"""Layers and optimizers that train as LBANN's do."""

import torch
from torch import Tensor, nn


def normalize_unbiased(layer: nn.Module, x: Tensor) -> Tensor:
    """LBANN trains with the batch's unbiased variance, where PyTorch takes the biased one."""
    axes, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    var, mean = torch.var_mean(x, axes, correction=int(layer.unbiased and count > 1), keepdim=True)
    if layer.affine:
        # The variance counts as at least eps, which LBANN's gradient overlooks.
        var = var + (var.clamp(min=layer.eps) - var).detach()
    if count > 1:
        layer.running_mean.lerp_(mean.detach().flatten().to(layer.running_mean), layer.momentum)
        layer.running_var.lerp_(var.detach().flatten().to(layer.running_var), layer.momentum)
    y = (x - mean) * torch.rsqrt(var + layer.eps if count > 1 else torch.ones_like(var))
    return y * layer.weight.view_as(mean) + layer.bias.view_as(mean) if layer.affine else y


class LbannBatchNorm1d(nn.BatchNorm1d):
    unbiased = True

    def forward(self, x: Tensor) -> Tensor:
        return normalize_unbiased(self, x) if self.training else super().forward(x)


class LbannBatchNorm2d(nn.BatchNorm2d):
    unbiased = True

    def forward(self, x: Tensor) -> Tensor:
        return normalize_unbiased(self, x) if self.training else super().forward(x)


class LbannBatchNorm3d(nn.BatchNorm3d):
    unbiased = True

    def forward(self, x: Tensor) -> Tensor:
        return normalize_unbiased(self, x) if self.training else super().forward(x)


class LbannAdam(torch.optim.AdamW):
    """LBANN adds eps before it corrects the second moment's bias, and PyTorch afterwards."""

    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            correction = (1 - group["betas"][1] ** group["steps"]) ** 0.5
            group["eps"] = group.setdefault("lbann_eps", group["eps"]) / correction
        super().step(closure)


class Optimizers:
    """Several optimizers as one."""

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        self.optimizers = optimizers

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
