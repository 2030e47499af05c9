"""L-BFGS and K-FAC, which turn a gradient into a better direction, and a line search along it.

Each method is a `tf.Module`, so putting it in a Trainer's state saves all that it remembers.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

Tensors = Sequence[tf.Tensor]


def line_search(
    loss_at: Callable[[Tensors], tf.Tensor],
    weights: Tensors,
    loss: tf.Tensor,
    gradients: Tensors,
    directions: Tensors,
) -> tf.Tensor:
    """The first of the rates 1, 1/2, 1/4 ... that lowers the loss enough (Armijo), or else 0."""
    slope = _dot(_flatten(gradients), _flatten(directions))

    def is_too_long(rate: tf.Tensor) -> tf.Tensor:
        moved = [w + rate * d for w, d in zip(weights, directions, strict=True)]
        return (rate > 0) & ~(loss_at(moved) <= loss + 1e-4 * rate * slope)  # NaN is too long.

    def halve(rate: tf.Tensor) -> list[tf.Tensor]:
        return [tf.where(rate > 1e-6, rate / 2, 0)]

    return tf.while_loop(is_too_long, halve, [tf.ones_like(loss)])[0]


class LBFGS(tf.Module):
    """Estimates the inverse Hessian from the last `history` moves and their changes of gradient."""

    def __init__(self, weights: Tensors, history: int) -> None:
        super().__init__()
        point = _flatten(weights)
        self.point, self.gradient = (_memory(start) for start in (point, tf.zeros_like(point)))
        # Newest first. Rows that are still zero have no effect.
        self.moves, self.changes = (_memory(tf.zeros([history, len(point)])) for _ in range(2))

    def directions(self, weights: Tensors, gradients: Tensors) -> list[tf.Tensor]:
        """Takes note of this point, and returns minus the estimate times the gradient."""
        self._remember(_flatten(weights), _flatten(gradients))
        pairs = list(zip(tf.unstack(self.moves), tf.unstack(self.changes), strict=True))
        rhos = [tf.math.reciprocal_no_nan(_dot(s, y)) for s, y in pairs]

        q, alphas = -self.gradient, []
        for (s, y), rho in zip(pairs, rhos, strict=True):
            alphas.append(rho * _dot(s, q))
            q -= alphas[-1] * y
        s, y = pairs[0]
        q *= tf.where(rhos[0] > 0, _dot(s, y) / _dot(y, y), 1)
        for (s, y), rho, alpha in reversed(list(zip(pairs, rhos, alphas, strict=True))):
            q += (alpha - rho * _dot(y, q)) * s

        parts = tf.split(q, [w.shape.num_elements() for w in weights])
        return [tf.reshape(part, w.shape) for part, w in zip(parts, weights, strict=True)]

    def _remember(self, point: tf.Tensor, gradient: tf.Tensor) -> None:
        move, change = point - self.point, gradient - self.gradient
        # A move along which the loss did not curve upwards would let directions point uphill.
        is_convex = _dot(move, change) > 1e-10
        for rows, new in ((self.moves, move), (self.changes, change)):
            rows.assign(tf.where(is_convex, tf.concat([new[None], rows[:-1]], 0), rows))
        self.point.assign(point)
        self.gradient.assign(gradient)


class KFAC(tf.Module):
    """Takes each dense layer's Fisher matrix for the Kronecker product of two small ones.

    They are running means of the second moments of the layer's inputs, and of the gradients at its
    outputs. Weights are matrices [inputs, outputs].
    """

    def __init__(self, weights: Tensors, damping: float, decay: float = 0.9) -> None:
        super().__init__()
        self.damping, self.decay = damping, decay
        self.count = _memory(0.0)
        self.factors = [[_memory(tf.zeros([side, side])) for side in w.shape] for w in weights]

    def observe(self, inputs: Tensors, errors: Tensors) -> None:
        """Takes each layer's inputs and output gradients, with a row for each example.

        For the Fisher matrix, the gradients must be for targets drawn from the model itself.
        """
        share = tf.maximum(1 / self.count.assign_add(1), 1 - self.decay)
        for factors, *seen in zip(self.factors, inputs, errors, strict=True):
            for factor, rows in zip(factors, seen, strict=True):
                count = tf.cast(tf.shape(rows)[0], rows.dtype)
                factor.assign_add(share * (tf.matmul(rows, rows, True) / count - factor))

    def directions(self, weights: Tensors, gradients: Tensors) -> list[tf.Tensor]:
        """Minus the damped inverse of each layer's Fisher matrix times its gradient."""
        directions = []
        for (a, g), gradient in zip(self.factors, gradients, strict=True):
            # The damping is shared between the factors in proportion to their scales.
            balance, root = tf.sqrt(_scale(a) / _scale(g)), self.damping**0.5
            half = _solve(a, root * balance, gradient)
            directions.append(-tf.transpose(_solve(g, root / balance, tf.transpose(half))))
        return directions


def _solve(factor: tf.Tensor, damping: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    damped = factor + damping * tf.eye(factor.shape[0])
    return tf.linalg.cholesky_solve(tf.linalg.cholesky(damped), right)


def _scale(factor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.linalg.diag_part(factor)) + 1e-12


def _memory(start: tf.Tensor) -> tf.Variable:
    return tf.Variable(start, trainable=False)


def _flatten(tensors: Tensors) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def _dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(a * b)
