"""Which combinations are run: a covering array of all pairs, and random larger ones."""

import random
from dataclasses import dataclass, replace
from itertools import combinations

from . import networks, routes
from .features import FEATURES
from .networks import Design
from .routes import Route

# Each design costs a few kernels, so the quick cases share these. Every model has one of the first
# kind, which takes a mask, and whose output may be written to.
_IMAGE_DESIGNS = (
    Design("batch", "relu", residual=True),
    Design("instance", "silu", channels_last=True),
    Design("group", "silu", residual=True),
)
_OTHER_DESIGNS = (
    Design("layer", pre_add=True),
    Design("rms", "gelu"),
    Design("written rms", gate=True),
    Design("timm", "silu", channels_last=True),
    Design("torchvision", "sigmoid"),
)


@dataclass(frozen=True)
class Case:
    route: Route
    features: tuple[str, ...]  # In the order of `FEATURES`, which is that in which they act.
    seed: int
    is_long: bool = False  # Whether it has any design of block, and a third step.

    def __str__(self):
        return "-".join((self.route.name, *self.features, str(self.seed)))

    @property
    def command(self):
        words = [self.route.name, *self.features, "--seed", str(self.seed)]
        return f"python -m tests.combinations {' '.join(words)}{' --long' * self.is_long}"

    @property
    def steps(self):
        """The second has the changed settings, and the third has them changed back."""
        return 3 if self.is_long else 2

    @property
    def is_smooth(self):
        """In half precision some value is always within rounding of a kink, so there are none."""
        return self.has("Autocast")

    def has(self, name):
        assert name in FEATURES, name
        return name in self.features

    def in_group(self, group):
        return [name for name in self.features if FEATURES[name].group == group]

    def without(self, *names):
        return replace(self, features=tuple(each for each in self.features if each not in names))

    def designs(self):
        rng = random.Random(self.seed)
        if self.is_long:
            others = [*networks.TOKEN_NORMS, *networks.NORMS_WITH_ACTIVATION, "frozen"]
            kinds = (["batch", "instance", "group"], others)
            drawn = [_any_design(rng, rng.choice(self._usable(each))) for each in kinds]
        else:
            names = self._usable([design.norm for design in _OTHER_DESIGNS])
            others = [design for design in _OTHER_DESIGNS if design.norm in names]
            drawn = [rng.choice(_IMAGE_DESIGNS), rng.choice(others)]
        needed = [FEATURES[name].block for name in self.features if FEATURES[name].block]
        if self.route.backend and not self.is_long and (needed or len(self.features) <= 2):
            del drawn[1]  # Each block takes time to compile.
        designs = list(dict.fromkeys(drawn + needed))
        rng.shuffle(designs)
        return [design.smooth() if self.is_smooth else design for design in designs]

    def _usable(self, norms):
        if self.route.calls_functions:
            return [norm for norm in norms if norm in networks.NORMS_WITH_A_FUNCTION]
        return norms


def _any_design(rng, norm):
    activations = list(networks.ACTIVATIONS)
    if norm in networks.NORMS_WITH_ACTIVATION:
        activations.remove(None)
    pre_add, residual, gate, channels_last = (rng.random() < 0.4 for _ in range(4))
    return Design(norm, rng.choice(activations), pre_add, residual, gate, channels_last)


def in_order(names):
    return tuple(sorted(names, key=list(FEATURES).index))


def can_meet(one, other):
    first, second = FEATURES[one], FEATURES[other]
    are_alternatives = first.group is not None and first.group == second.group
    return not (are_alternatives or other in first.excludes or one in second.excludes)


def suited(route):
    return [name for name, feature in FEATURES.items() if feature.suits(route)]


def singles(names):
    return {frozenset([name]) for name in names}


def pairs(route):
    """All the pairs of features that can meet on `route`."""
    return {frozenset(pair) for pair in combinations(suited(route), 2) if can_meet(*pair)}


def covered(names):
    """The single features and the pairs that a case puts to the test, with nothing to hide them."""
    hiding = {name for name in names if FEATURES[name].hides_faults}
    subsets = (frozenset(each) for size in (1, 2) for each in combinations(names, size))
    return {subset for subset in subsets if hiding <= subset}


def covering(route, wanted, size):
    """Few cases of at most `size` features, which between them cover the sets in `wanted`."""
    rng, left, cases = random.Random(route.name), set(wanted), []
    candidates = list(in_order(set().union(*wanted)))
    for start in sorted(map(in_order, wanted)):
        if frozenset(start) not in left:
            continue
        names = list(start)
        while len(names) < size:
            rng.shuffle(candidates)
            gains = {name: _gain(names, name, left) for name in candidates}
            best = max(gains, key=gains.get)
            if not gains[best]:
                break
            names.append(best)
        left -= covered(names)
        cases.append(Case(route, in_order(names), rng.randrange(10_000)))
    return cases


def _gain(names, new, left):
    """How many of the sets that are `left` a case would cover, if it got the feature `new` too."""
    if new in names or FEATURES[new].hides_faults:
        return 0
    hiding = [name for name in names if FEATURES[name].hides_faults]
    if len(hiding) > 1:
        return 0
    sets = [(new, *hiding)] if hiding else [(new,), *((new, name) for name in names)]
    gain = sum(frozenset(each) in left for each in sets)
    return gain if gain and all(can_meet(name, new) for name in names) else 0


def quick():
    """Every feature on each main route, and every pair on the cheapest route that has it."""
    convert, functions = routes.EAGER
    backend, convert_backend, convert_aot = routes.COMPILED
    cases = covering(convert, singles(suited(convert)) | pairs(convert), size=5)
    of_functions = pairs(functions) - pairs(convert)
    cases += covering(functions, singles(suited(functions)) | of_functions, size=5)

    # A compilation costs as much as ten eager cases, so these are larger.
    def compiled(route, wanted):
        cases.extend(covering(route, wanted, size=10))

    for route in (backend, convert_aot):
        compiled(route, singles(name for name in suited(route) if not FEATURES[name].breaks_graph))
        compiled(route, singles(name for name in suited(route) if FEATURES[name].breaks_graph))
    compiled(backend, pairs(backend) - pairs(convert))
    compiled(convert_backend, pairs(convert_backend) - pairs(backend) - pairs(convert))
    functions_backend, functions_aot = routes.COMPILED_FUNCTIONS
    compiled(functions_backend, pairs(functions_backend) - pairs(backend) - pairs(functions))
    compiled(functions_aot, {frozenset(["Segments", "Coefficients"])})
    # A checkpoint is a graph of its own, which the back end must run with all that is in it.
    inside = [
        name for name, each in FEATURES.items() if not (each.breaks_graph or each.hides_faults)
    ]
    for route, others in (
        (backend, inside),
        (convert_backend, ["Masked"]),
        (convert_aot, ["Masked"]),
    ):
        compiled(route, pairs(route) & {frozenset(["Checkpoint", name]) for name in others})
    compiled(convert_backend, singles(["Masked", "RecomputeOption", "InputWrittenThroughData"]))
    return cases


def long(seed=0):
    """Random combinations of up to eight features, on models of any design."""
    rng, cases = random.Random(seed), []
    counts = {
        routes.EAGER: 200,
        routes.COMPILED: 30,
        routes.COMPILED_FUNCTIONS: 15,
        routes.INDUCTOR: 3,
    }
    for group, count in counts.items():
        for route in group:
            cases += [_any_case(rng, route) for _ in range(count)]
    return cases


def _any_case(rng, route):
    candidates, names = suited(route), []
    # anynorm's own features and checkpointing have the most ways to go wrong, so they come often.
    groups = ("recompute", "mask", "checkpoint")
    favoured = [name for name in candidates if FEATURES[name].group in groups]
    for name in rng.sample(favoured, rng.randint(0, 3)) + rng.sample(candidates, rng.randint(2, 5)):
        if name not in names and all(can_meet(name, other) for other in names):
            names.append(name)
    return Case(route, in_order(names), rng.randrange(10_000), is_long=True)
