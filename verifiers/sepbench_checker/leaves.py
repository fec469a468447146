"""The bound at the leaves of a tree that splits neurons."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from sepbench_checker.files import require
from sepbench_checker.program import CURVES, Bounds, Layer, backward, blocks, chord, rows_of
from sepbench_checker.regions import Region
from sepbench_checker.rounding import SLACK, TINY, Array, dot


@dataclass(frozen=True)
class Reduced:
    """The network with only the variables `kept`: the input, some neurons and the outputs.

    A ReLU whose `turn` is −1 is written z + relu(−z), and kept as relu(−z). One that is not kept is taken for z or
    for 0, and whatever its range leaves of relu(∓z) goes into the `errors` of later rows.
    """

    layers: list[Layer]
    errors: dict[Layer, Array]
    region: Region
    kept: Array
    turn: Array

    @classmethod
    def of(cls, whole: Bounds, low: Array, high: Array, roles: Array) -> "Reduced":
        """Each neuron's role is 0 if it goes, 1 if it is kept, and −1 if it is kept turned."""
        d, last = len(whole.region.least), whole.layers[-1]
        require(d + len(roles) == last.own.start, "a program does not have a role for each neuron")
        roles = np.pad(np.sign(roles.astype(int)), (d, len(last.bias)), constant_values=1)[:, None]
        passes, sizes = np.where(roles, roles < 0, low + high > 0), np.maximum(abs(low), abs(high))
        for layer in whole.layers[:-1]:
            own, curved = layer.own, layer.function in CURVES
            require(not curved or (roles[own] == 1).all(), "it drops or turns a neuron that is no ReLU")
            sizes[own] = 1 if curved else np.where(passes[own], -low[own], high[own]).clip(0)

        def choose(layer: Layer, t: Array) -> tuple[Array, Array]:
            own = layer.own
            lost = passes[own] * whole.errors[layer] + (roles[own] == 0) * sizes[own] * (1 + SLACK)
            error[:] += dot(abs(t[own]), lost)
            return t[own] * passes[own], np.zeros(1)

        kept, layers, errors = roles.nonzero()[0], [], {}
        for depth, layer in enumerate(whole.layers):
            rows, start, parts = roles[layer.own].nonzero()[0], int((kept < layer.own.start).sum()), []
            for part in blocks(len(rows), layer.own.start):
                turn, error = roles[layer.own][rows[part], 0], whole.errors[layer][rows[part], 0]
                t = rows_of(layer, rows[part], turn)
                bias = backward(whole.layers[:depth], t, choose) + turn * layer.bias[rows[part], 0]
                parts.append((sparse.csr_array(t[kept[:start]].T), bias[:, None], error[:, None]))
            if parts:
                weights, biases, lost = zip(*parts, strict=True)
                weight, bias = sparse.vstack(weights, "csr"), np.concatenate(biases)
                layers.append(new := Layer.of(layer.function, start, weight, abs(weight), bias, abs(bias)))
                errors[new] = np.concatenate(lost) + new.error(sizes[kept])
        return cls(layers, errors, whole.region, kept, roles[kept])

    def place(self, neurons: Array) -> Array:
        """Where these are among the kept variables."""
        variables = neurons.astype(int) + len(self.region.least)
        places: Array = np.searchsorted(self.kept, variables)
        hidden = (neurons >= 0) & (places < self.layers[-1].own.start)
        require(hidden.all() and (self.kept[places] == variables).all(), "a leaf uses a neuron that it has dropped")
        return places

    def lowest(self, low: Array, high: Array, outputs: Array, leaves: dict[str, Any]) -> Array:
        """For each leaf, at most the least of `outputs`·y + sign·z[goal], where its splits hold.

        `low` and `high` are ranges of the whole network. The format's page says what `leaves` holds.
        """
        d, count, turn = len(self.region.least), outputs.shape[1], self.turn
        low, high = (
            np.where(turn > 0, low[self.kept], -high[self.kept]),
            np.where(turn > 0, high[self.kept], -low[self.kept]),
        )
        floor, ceiling = low.copy(), high.copy()
        for layer in self.layers:
            floor[layer.own], ceiling[layer.own] = layer.image(low[layer.own], high[layer.own])
        middle, half = floor / 2 + ceiling / 2, (ceiling - floor) / 2 + SLACK * np.maximum(abs(floor), abs(ceiling))

        def spread(name: str, scale: float, first: int) -> Array:
            given, values = leaves.get(name, np.zeros((count, 0))), np.zeros((len(low), count))
            values[first : first + given.shape[1]] = given.T / scale
            return values

        alpha, nus = spread("alpha", 128, d), spread("nu", 1, d)
        added, beta, side = np.zeros((3, len(low), count))
        if len(aiming := leaves["sign"].nonzero()[0]):
            goal = self.place(leaves["goal"][aiming])
            added[goal, aiming] = np.sign(leaves["sign"][aiming]) * turn[goal, 0]
        added[self.layers[-1].own] = outputs
        beta[self.place(leaves["beta_at"][:, 1]), leaves["beta_at"][:, 0]] = leaves["beta"]
        leaf, neuron, sides = leaves["assumed"].astype(int).T
        at, least, most = (self.place(neuron), leaf), np.repeat(low, count, 1), np.repeat(high, count, 1)
        side[at], points = (sides := sides * turn[at[0], 0]), leaves["at"] * turn[at[0], 0].astype(float)
        np.maximum.at(least, at, np.where(sides == 1, points, -np.inf))
        np.minimum.at(most, at, np.where(sides == -1, points, np.inf))
        share, aim = (spread("share", 128, d), spread("aim", 64, 0).clip(-1, 1)) if "share" in leaves else (None, None)

        def choose(layer: Layer, t: Array) -> tuple[Array, Array]:
            own, error, reads = layer.own, self.errors[layer], layer.reads
            c, nu, passed, rest = t[own], nus[own], added[own], np.zeros(count)
            if layer.function == "Relu" and "alpha" in leaves:
                free = (low[own] < 0) & (high[own] > 0) & (side[own] == 0)
                on = np.where(side[own] == 0, low[own] >= 0, side[own] > 0)
                if share is not None and aim is not None:
                    # Adding `weight` times (h − cut) ≤ 0 takes that much from the coefficient of h.
                    weight = np.maximum(-np.minimum(c, 0) * share[own] * free, 0)
                    theta, kappa, constant = _cut(layer, error, middle[reads], half[reads], aim[reads])
                    pressure = aim[reads] * (layer.magnitude.T @ (weight * kappa))
                    t[reads] += pressure
                    rest -= dot(weight, constant + SLACK * high[own].clip(0)) + dot(pressure, middle[reads])
                    rest -= SLACK * dot(abs(c), high[own].clip(0)) + 4 * dot(weight, error)
                    c, passed = c + weight, passed - weight * theta
                slope = np.where(free, np.where(c > 0, alpha[own], chord(low[own], high[own])), on)
                nu = c * slope + np.where(on, -beta[own], beta[own])
            if layer.function:
                rest += layer.least(c, nu, least[own], most[own]).sum(0)
            else:
                nu = 0 * nu
            return nu + passed, rest - dot(abs(nu) + abs(added[own]) + abs(passed), error)

        constant = backward(self.layers, t := np.zeros((len(low), count)), choose)
        bound: Array = constant + self.region.lowest(t[:d], self.region.least, self.region.most) - TINY
        return bound


def _cut(layer: Layer, error: Array, middle: Array, half: Array, aim: Array) -> tuple[Array, Array, Array]:
    """θ, κ and K such that h ≤ θ·z − κ·Σ |wᵢ|·qᵢ·(vᵢ − middleᵢ) + K, for the `aim` q (Anderson et al. 2020).

    Let z stay within M of m, and S = Σ wᵢ·qᵢ·halfᵢ. For 0 ≤ κ ≤ min(θ, 1 − θ), the function
    L = θ·(z − m) − κ·Σ |wᵢ|·qᵢ·(vᵢ − middleᵢ) has −L ≤ θM − κS and z − L ≤ m + (1 − θ)M + κS, and h is 0 or z.
    """
    m, reach, s = layer.weight @ middle + layer.bias, layer.magnitude @ half + 2 * error, layer.weight @ (aim * half)
    balance = ((m + reach) / 2).clip(0, reach)
    kappa = np.minimum(balance / (reach - s), (reach - balance) / (reach + s))
    theta = ((balance + kappa * s) / reach).clip(0, 1)
    kappa = kappa.clip(0, np.minimum(theta, 1 - theta) * (1 - SLACK))
    peak = np.maximum(theta * reach - kappa * s, m + (1 - theta) * reach + kappa * s)
    return theta, kappa, peak - theta * m + SLACK * (abs(m) + reach)
