"""Only each sequence's last hidden state is read, so the last layer skips most of its work for the other tokens."""

import threading
from typing import Any

from torch import Tensor, nn

_ATTENTION = ("self_attn", "attention", "attn")
_PER_TOKEN = ("self_attn.q_proj", "self_attn.o_proj", "self_attn.dense", "attention.dense", "attn.c_proj", "mlp")
"""The parts that no other token depends on, by their names in the packable decoders."""


class _Wanted(threading.local):
    """The tokens that are read. transformers passes our arguments to the attention, but not to its projections."""

    rows: Tensor | None = None
    tokens = 0


_wanted = _Wanted()


def skip_unread(layer: nn.Module) -> list[Any]:
    """Hooks the layer so that it computes only the tokens that are read. Returns the hooks' handles."""
    attention = next((part for name, part in layer.named_children() if name in _ATTENTION), None)
    if attention is None:
        return []
    # Gradient checkpointing may recompute a layer without calling its own hooks, but it does call its submodules'.
    hooks = [attention.register_forward_pre_hook(_enter, with_kwargs=True)]
    for name, part in layer.named_modules():
        if name in _PER_TOKEN:
            hooks += [part.register_forward_pre_hook(_select), part.register_forward_hook(_spread)]
    return hooks


def _enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    attention, states = kwargs.get("last_attention"), args[0] if args else kwargs["hidden_states"]
    _wanted.rows, _wanted.tokens = attention and attention.rows, states.shape[1]
    return args, kwargs | ({"attention": attention} if attention else {})


def _select(_: nn.Module, args: tuple[Tensor]) -> Tensor | None:
    return None if _wanted.rows is None else args[0].index_select(1, _wanted.rows.to(args[0].device))


def _spread(_: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor | None:
    if _wanted.rows is None:
        return None
    return output.new_zeros(1, _wanted.tokens, output.shape[-1]).index_copy(1, _wanted.rows.to(output.device), output)
