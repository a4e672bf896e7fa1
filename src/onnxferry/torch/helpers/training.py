"""Layers and optimizers that train as LBANN's do."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class NormalizeBatch(torch.autograd.Function):
    """Batch normalization in training, with the batch's statistics as arguments."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var.rsqrt())
        return F.batch_norm(x, mean, var, weight, bias, eps=0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        grads = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, mean, inverse_std, True, 0.0, [True, True, True]
        )
        return *grads, None, None


def normalize_unbiased(layer: nn.Module, x: Tensor) -> Tensor:
    """LBANN trains with the batch's unbiased variance, where PyTorch takes the biased one."""
    axes, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    bias_factor = (count - 1) / count if layer.unbiased and count > 1 else 1.0
    with torch.no_grad():
        mean = x.mean(axes, keepdim=True, dtype=layer.running_mean.dtype)
        mean, var = mean.flatten(), (x - mean).square_().mean(axes) / bias_factor
        if count == 1:
            var.fill_(1)
        else:
            var.clamp_(min=layer.eps if layer.affine else 0)
            layer.running_mean.lerp_(mean, layer.momentum)
            layer.running_var.lerp_(var, layer.momentum)
    weight, bias = (layer.weight, layer.bias) if layer.affine else (torch.ones_like(var), torch.zeros_like(var))
    # The factor cancels in the result, and makes PyTorch's gradient that of the unbiased variance.
    return NormalizeBatch.apply(x, weight * bias_factor**0.5, bias, mean, (var + layer.eps) * bias_factor)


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
