"""`attend` as one operator, for `torch.compile`, which can't follow groups that the data decides.

The backward pass computes the attention again, since an operator can only keep tensors for it.
"""

from typing import Any

import torch
from torch import Tensor

from rlstore.ragged.attention import attend


@torch.library.custom_op("rlstore::attend", mutates_args=())
def opaque_attend(
    q: Tensor, k: Tensor, v: Tensor, q_lengths: Tensor, k_lengths: Tensor, causal: bool
) -> Tensor:
    return attend(q, k, v, q_lengths, k_lengths, causal).contiguous()


@torch.library.custom_op("rlstore::attend_backward", mutates_args=())
def _gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_lengths: Tensor,
    k_lengths: Tensor,
    causal: bool,
) -> list[Tensor]:
    # Torch turns autograd off inside an operator, beneath the reach of `enable_grad` alone.
    recording = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)
    with recording, torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        result = attend(inputs[0], inputs[1], inputs[2], q_lengths, k_lengths, causal)
        grads = torch.autograd.grad(result, inputs, grad, materialize_grads=True)
    return [x.contiguous() for x in grads]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.causal = inputs[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors, ctx.causal), None, None, None


opaque_attend.register_fake(lambda q, k, v, *rest: q.new_empty(*q.shape[:2], v.shape[2]))
_gradients.register_fake(lambda grad, *inputs: [x.new_empty(x.shape) for x in inputs[:3]])
opaque_attend.register_autograd(_backward, setup_context=_keep)
