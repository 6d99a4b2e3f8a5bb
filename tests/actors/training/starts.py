"""What a start from singular vectors must be, by an fp64 SVD of transformers' weights."""

from collections import defaultdict

import torch

from tests.actors.training.oracle import factor_names, weight_of


def decomposed(model, state):
    """Each matrix with its A and B. Experts that share an A are one below the other, and side by side for a B."""
    parameters = dict(model.named_parameters())
    factors = {key.removesuffix(".weight"): t.double() for key, t in state.items() if key.endswith(".weight")}
    stacks = defaultdict(list)
    for name, (a, b) in factor_names(factors).items():
        if name != "lm_head":
            stacks[a if b.startswith(name) else b].append((weight_of(parameters, name).double(), a, b))
    for common, members in stacks.items():
        weights, a_names, b_names = zip(*members, strict=True)
        if common.endswith("A"):
            yield common, torch.cat(weights), factors[common], torch.cat([factors[b] for b in b_names])
        else:
            yield common, torch.cat(weights, 1), torch.cat([factors[a] for a in a_names], 1), factors[common]


def assert_is_the_exact_start(model, state, init, scale):
    for name, weight, a, b in decomposed(model, state):
        u, s, vh = torch.linalg.svd(weight, full_matrices=False)
        best = u[:, : len(a)] * s[: len(a)] @ vh[: len(a)]
        if init == "pissa":
            found = scale * b @ a
            torch.testing.assert_close(a.norm(dim=1), b.norm(dim=0), rtol=1e-4, atol=0)
        else:
            found = weight @ a.T @ a
            torch.testing.assert_close(a @ a.T, torch.eye(len(a), dtype=torch.float64), rtol=0, atol=1e-5)
            assert not b.any()
        assert (found - best).norm() <= 1e-3 * best.norm(), name
        energy = weight.square().sum() - (weight - found).square().sum()
        assert abs(energy / best.square().sum() - 1) <= 1e-5, name
