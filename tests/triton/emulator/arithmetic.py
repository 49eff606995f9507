"""The instructions that compute one value from others, on an array of threads."""

import operator

import numpy as np

from .ptx import TYPES

_PLAIN = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.inv,
    "div": operator.truediv,
    "abs": np.abs,
    "ex2": np.exp2,
    "sqrt": np.sqrt,
    "rcp": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "popc": lambda a: np.unpackbits(a[:, None].view(np.uint8), axis=1).sum(1),
}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def compute(name, modifiers, get, sources):
    """`get` reads one of the `sources` as a PTX type."""
    kind = modifiers[-1]
    if name == "cvt":
        return _convert(modifiers, [get(each, kind) for each in sources])
    if kind.endswith("x2"):
        pairs = [get(each, "b32").view(TYPES[kind[:-2]]).reshape(-1, 2) for each in sources]
        return pack([_same_type(name, modifiers, [p[:, k] for p in pairs]) for k in (0, 1)])
    if name == "selp":
        return np.where(get(sources[2], "pred"), get(sources[0], kind), get(sources[1], kind))
    if name in ("shl", "shr"):
        value = get(sources[0], kind)
        by = np.minimum(get(sources[1], "u32"), 64).astype(value.dtype)
        return value << by if name == "shl" else value >> by
    if name in ("mul", "mad") and modifiers[0] in ("wide", "hi"):
        return _long_product(modifiers[0], kind, get, sources)
    if name in ("bfe", "bfi"):
        values = [get(each, kind) for each in sources[:-2]]
        return _bit_field(values, *(int(each, 0) for each in sources[-2:]))
    if name in ("prmt", "shf"):
        low, high, control = (get(each, "b32").astype(np.uint64) for each in sources)
        return _from_pair(name, modifiers, low | high << 32, control).astype(np.uint32)
    return _same_type(name, modifiers, [get(each, kind) for each in sources])


def pack(parts):
    """One register from several narrower ones, the lowest first."""
    return np.stack(parts, 1).view(f"u{parts[0].itemsize * len(parts)}")[:, 0]


def _same_type(name, modifiers, values):
    dtype, is_float = values[0].dtype, "f" in modifiers[-1]
    if name == "setp":
        return _compare(modifiers[0], *values)
    if name in ("fma", "mad"):
        wide = np.longdouble if dtype.itemsize == 8 else np.float64
        a, b, c = (each.astype(wide) for each in values) if is_float else values
        return (a * b + c).astype(dtype)
    if name in ("min", "max"):
        ignores_nan = is_float and "NaN" not in modifiers
        return getattr(np, "f" + name if ignores_nan else name + "imum")(*values)
    if name == "div" and "full" in modifiers:  # A rounded reciprocal, and then a product.
        fraction, exponent = np.frexp(1 / values[1].astype(np.float64))
        reciprocal = np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)
        return (values[0] * reciprocal).astype(dtype)
    if name in ("div", "rem") and not is_float:
        rest = np.fmod(*values)
        return rest if name == "rem" else (values[0] - rest) // values[1]
    if "ftz" in modifiers and dtype == np.float32:
        values = [np.where(abs(v) < np.finfo(dtype).tiny, np.copysign(0, v), v) for v in values]
    return _PLAIN[name](*values).astype(dtype, copy=False)


def _compare(relation, a, b):
    has_nan = (a != a) | (b != b)
    if relation in ("nan", "num"):
        return has_nan if relation == "nan" else ~has_nan
    holds = getattr(operator, _UNSIGNED_COMPARISONS.get(relation, relation[:2]))(a, b)
    return holds | has_nan if relation.endswith("u") else holds & ~has_nan


def _convert(modifiers, values):
    target = modifiers[-2]
    if target.endswith("x2"):
        return pack([each.astype(TYPES[target[:-2]]) for each in reversed(values)])
    (value,) = values
    for mode in _ROUNDINGS.keys() & modifiers:
        value = _ROUNDINGS[mode](value)
    if "sat" in modifiers:
        value = np.nan_to_num(value).clip(0, 1)
    return value.astype(TYPES[target])


def _long_product(part, kind, get, sources):
    bits = 8 * TYPES[kind].itemsize
    wide = f"{kind[0]}{2 * bits}"
    a, b = (get(each, kind).astype(TYPES.get(wide, object)) for each in sources[:2])
    value = a * b if part == "wide" else (a * b >> bits).astype(TYPES[kind])
    for addend in sources[2:]:
        value = value + get(addend, wide if part == "wide" else kind)
    return value


def _bit_field(values, start, length):
    """Extract a field from one value, or insert the first of two into the second."""
    bits = 8 * values[0].itemsize
    if len(values) == 1:
        return values[0] << max(bits - start - length, 0) >> max(bits - length, start)
    mask = values[0].dtype.type(((1 << length) - 1) << start)
    return (values[0] << start) & mask | values[1] & ~mask


def _from_pair(name, modifiers, pair, control):
    """A funnel shift of two registers, or a choice of four of their bytes."""
    if name == "shf":
        by = control % 32 if "wrap" in modifiers else np.minimum(control, 32)
        return pair << by >> 32 if "l" in modifiers else pair >> by
    result = np.zeros_like(pair)
    for k in range(4):
        selector = control >> 4 * k
        byte = pair >> 8 * (selector & 7) & 255
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * k
    return result
