"""The solver against an fp64 SVD on real weights, on each number of ranks. Exits with 1 if a bound is missed.

python -m benchmarks.svd_accuracy [--ranks 1 2 3 4]
"""

import argparse
import os
import sys
from collections import Counter

from benchmarks import matrices
from benchmarks.timing import print_table
from tests.actors.svd.oracle import CLEAR_GAP, ENERGY_BOUND, PRODUCT_BOUND, Optimum, solve_on_ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3, 4])
    counts = parser.parse_args().ranks
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rows, missed = [], False
    for name, load, rank in [("SmolLM2-135M", matrices.smollm2, 32), ("Granite experts", matrices.granite_experts, 16)]:
        weights = load()
        optima = [Optimum(weight, rank) for weight in weights]
        for count in counts:
            results = solve_on_ranks(count, [(weight, rank) for weight in weights])
            pairs = list(zip(optima, results, strict=True))
            energy = max(optimum.energy_missed(result) for optimum, result in pairs)
            products = [optimum.product_error(result) for optimum, result in pairs if optimum.gap >= CLEAR_GAP]
            routes = ", ".join(f"{n} {route}" for route, n in Counter(one.routes[0] for one in results).items())
            missed |= energy > ENERGY_BOUND or max(products) > PRODUCT_BOUND
            rows.append([name, rank, count, routes, f"{energy:.0e}", len(products), f"{max(products):.0e}"])
    header = ["Weights", "r", "Ranks", "Routes", "Worst energy missed", "With a gap ≥ 0.1%", "Their worst B·A error"]
    print_table("Accuracy against an fp64 SVD", header, rows)
    sys.exit(missed)


if __name__ == "__main__":
    main()
