"""Run one case. If it fails, find the features that the failure needs, and show it with those."""

import argparse

from .cases import Case, in_order
from .comparison import StockFails, check
from .features import FEATURES
from .routes import ROUTES


def fails(case):
    try:
        check(case)
    except StockFails:
        return False
    except Exception:
        return True
    return False


def smallest(case):
    for name in case.features:
        if fails(case.without(name)):
            case = case.without(name)
    return case


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.combinations", description=__doc__)
    parser.add_argument("route", choices=ROUTES)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(FEATURES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--long", action="store_true", help="as a case of the slow set")
    given = parser.parse_args()
    case = Case(ROUTES[given.route], in_order(given.features), given.seed, given.long)
    check(smallest(case) if fails(case) else case)
    print(f"{case} gives the stock model's results.")
