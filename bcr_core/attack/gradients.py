"""Gradient normalisation and substitution."""

from torch import Tensor


def normalise_gradient(x: Tensor, mask: Tensor) -> Tensor:
    """Return `x` [3, height, width] with its gradient inside `mask` scaled to the norm of a mean absolute value's.

    Encoders, crops and the language model give gradients of very different norms. After scaling, each contributes
    equally, and a penalty's weight has the same effect on any image.
    """
    sqrt_value_count = (3 * mask.sum()).sqrt()
    output = x.view_as(x)
    output.register_hook(lambda grad: grad * mask / ((grad * mask).norm() * sqrt_value_count).clamp(min=1e-30))
    return output


def attach_gradient(value: Tensor, x: Tensor, gradient: Tensor) -> Tensor:
    """Return the scalar `value` as a function of `x` whose gradient is `gradient`."""
    return value + ((x - x.detach()) * gradient).sum()
