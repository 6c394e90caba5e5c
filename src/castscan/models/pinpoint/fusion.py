"""Conv-BN fusion for a backbone's early layers, whose large feature maps dominate the cost on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAX_FUSED_STRIDE = 4  # later layers need their batch norm to converge quickly
_MAX_FROZEN_STRIDE = 2


class FusedConv(nn.Module):
    """A convolution fused with its frozen batch norm, which saves one pass over the feature map."""

    weight: Tensor
    bias: Tensor
    gain: Tensor

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, *, is_trainable: bool) -> None:
        super().__init__()
        assert norm.running_var is not None and norm.running_mean is not None
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        shift = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
        self.register_buffer("gain", gain.detach().view(-1, 1, 1, 1))
        for name, value in (("weight", conv.weight.detach()), ("bias", (norm.bias - shift * gain).detach())):
            setattr(self, name, nn.Parameter(value) if is_trainable else nn.Buffer(value))
        self.stride, self.padding, self.dilation, self.groups = conv.stride, conv.padding, conv.dilation, conv.groups

    def forward(self, features: Tensor) -> Tensor:
        return F.conv2d(
            features, self.weight * self.gain, self.bias, self.stride, self.padding, self.dilation, self.groups
        )


def fuse_early_layers(backbone: nn.Module, channel_count: int) -> None:
    """Fuse the early conv-BN pairs in place. A forward pass with hooks finds the pairs in any architecture."""
    input_size, module_names = 64, {module: name for name, module in backbone.named_modules()}
    conv_outputs: list[tuple[nn.Conv2d, Tensor]] = []
    norm_inputs: list[tuple[nn.BatchNorm2d, Tensor]] = []
    hooks = []
    for module in module_names:
        if type(module) is nn.Conv2d:
            hooks.append(module.register_forward_hook(lambda conv, _, output: conv_outputs.append((conv, output))))
        elif isinstance(module, nn.BatchNorm2d):
            hooks.append(module.register_forward_pre_hook(lambda norm, args: norm_inputs.append((norm, args[0]))))
    with torch.no_grad():
        backbone.eval()(torch.zeros(1, channel_count, input_size, input_size))
    for hook in hooks:
        hook.remove()
    conv_by_output_id = {id(features): conv for conv, features in conv_outputs}
    for norm, features in norm_inputs:
        if (conv := conv_by_output_id.get(id(features))) and (
            stride := input_size // features.shape[-1]
        ) <= _MAX_FUSED_STRIDE:
            backbone.set_submodule(module_names[conv], FusedConv(conv, norm, is_trainable=stride > _MAX_FROZEN_STRIDE))
            # timm's norm layers include the activation.
            backbone.set_submodule(module_names[norm], getattr(norm, "act", nn.Identity()))
    backbone.train()
