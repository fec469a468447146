"""The best attack on the rules of `support.kinds`. It is exact and costs nothing, so a miss is the adapter's."""

import torch

import sepbench


@sepbench.attack("normal")
def normal(setting):
    normals = torch.nn.functional.normalize(torch.tensor([[1.5, 0.5, 0, -0.5], [0, 1, 0, 0]]))

    def stage(target, query):
        return sepbench.Evidence(candidates=query.x - query.reach * (2 * query.y[:, None] - 1) * normals[:, None])

    return sepbench.Method("normal", stage, "attack")
