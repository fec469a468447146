"""Softmax and attention, also as the fused kernels that torch's transformer layers call when they are not training."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.graph.aten.operands import NoRule, Rule, Traced, with_unknown
from sepbench_verifiers.graph.builder import MASKED, Builder
from sepbench_verifiers.operators.softmax import LogSoftmax, Softmax


def _softmax(graph: Builder, x: Traced, dim: int, half_to_float: bool = False, safe: bool = False) -> Tensor:
    """Masked entries get a share of 0. So, if it is `safe`, does all of a row that is −∞."""
    ids = x.ids.movedim(dim, -1)
    values = graph.constants(ids)
    kept = ~(values <= MASKED)
    if not (kept.any(-1) | (safe & (values == -math.inf).all(-1))).all():
        raise NoRule("of a row that is all masked")
    shares = graph.constant(torch.zeros(())).expand(ids.shape).clone()
    if kept.any():
        shares[kept] = graph.apply(Softmax(_groups(kept), graph.unit), ids[kept])
    return shares.movedim(-1, dim).contiguous()


def _log_softmax(graph: Builder, x: Traced, dim: int, half_to_float: bool = False) -> Tensor:
    ids = x.ids.movedim(dim, -1)
    logarithms = graph.apply(LogSoftmax(_groups(ids == ids), graph.unit), ids)
    return logarithms.view(ids.shape).movedim(-1, dim).contiguous()


def _groups(kept: Tensor) -> Tensor:
    """The row of each entry that is `kept`, among the rows that keep some."""
    rows: Tensor = torch.unique_consecutive(kept.reshape(-1, kept.shape[-1]).nonzero()[:, 0], return_inverse=True)[1]
    return rows


def _weights(graph: Builder, query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None = None) -> Tensor:
    """A mask is added, or is true where a key may be seen."""
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights: Tensor = torch.ops.aten._safe_softmax(scores, -1)
    return weights


def _attention(
    graph: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p or (is_causal and attn_mask is not None):
        raise NoRule("with dropout" if dropout_p else "with two masks")
    if is_causal:
        attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    return _weights(graph, query, key, attn_mask, scale) @ value


def _heads(
    graph: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """This kernel hides a key wherever its `mask` is not 0. With a `mask_type` of 1, the mask is one of padding."""
    if isinstance(mask, Traced):
        raise NoRule("with a mask that depends on the input")
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    query, key, value = (functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in parts)
    seen = None if mask is None else mask[:, None, None] == 0 if mask_type == 1 else mask == 0
    if seen is not None and not seen.any(-1).all():
        raise NoRule("with a row that is all masked")
    weights = _weights(graph, query, key, seen)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def _encoder_layer(
    graph: Builder,
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    if use_gelu and x.is_cuda:
        raise NoRule("with GELU on a GPU, where its form depends on the kernel")

    def attend(x: Tensor) -> Tensor:
        weights = (in_weight, in_bias, out_weight, out_bias)
        return _heads(graph, x, x, x, width, heads, *weights, mask, need_weights=False, mask_type=mask_type)[0]

    def feed(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    for block, scale, shift in ((attend, first_scale, first_shift), (feed, second_scale, second_shift)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, eps)
    return x


def _flash(
    graph: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    return _attention(graph, query, key, value, attn_mask, dropout_p, is_causal, scale, True)


RULES: dict[str, Rule] = {
    "_softmax": _softmax,
    "_safe_softmax": lambda graph, x, dim: _softmax(graph, x, dim, safe=True),
    "_log_softmax": _log_softmax,
    "scaled_dot_product_attention": _attention,
    "_scaled_dot_product_flash_attention_for_cpu": with_unknown(_flash),
    "_native_multi_head_attention": _heads,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
