"""Functions for `coefficients`, in operators that every kind of array has."""


def standard(stats):
    """What the norms do by themselves."""
    return stats.mean, (stats.var + 1e-5) ** -0.5


def graph_norm(stats, alpha=0.75):
    rest = (1 - alpha) * stats.mean
    return alpha * stats.mean, (stats.var + rest * rest + 1e-5) ** -0.5


def uncentered(stats):
    """Restormer's: it divides by the deviation, but subtracts no mean."""
    return 0.0, (stats.var + 1e-5) ** -0.5


def pair_norm(stats):
    """Each statistic's scale depends on the others of its sample, and broadcasts."""
    return stats.mean, (stats.var.mean(-1)[..., None] + 1e-5) ** -0.5


def response(stats):
    """Global response norm's, with a weight of 1."""
    length = (stats.var * stats.count) ** 0.5
    return 0, 1 + length / (length.mean(-1)[..., None] + 1e-6)


def centered(stats):
    """The scale is a number, so the variance has no gradient."""
    return stats.mean, 2


def vanishing(stats):
    """Every scale is exactly 0 where the mean is negative, yet has a gradient."""
    return stats.mean / 2, stats.var - stats.var * (stats.mean < 0) * 1.0 + _zero(stats.var)


def _zero(array):
    if hasattr(array, "aval"):
        import jax

        return array - jax.lax.stop_gradient(array)
    return array - (array.detach() if hasattr(array, "detach") else array)


FUNCTIONS = [graph_norm, uncentered, pair_norm, centered, vanishing]
