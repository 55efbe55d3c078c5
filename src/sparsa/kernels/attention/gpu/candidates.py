"""The configurations that the tuner tries for the portable kernels."""

from dataclasses import replace

from sparsa.kernels.attention.gpu.config import Config


def alternatives(rule: Config) -> list[Config]:
    if rule.packed:
        found = [replace(rule, warps=2), replace(rule, stages=2), replace(rule, stages=4)]
    elif rule.gather > 1 or rule.height == rule.width <= 32:
        found = [replace(rule, stages=2), replace(rule, stages=4), replace(rule, gather=2 * rule.gather)]
        found += [replace(rule, warps=2 * rule.warps), Config(64, 64)]
    else:
        found = [Config(64, 32, stages=stages) for stages in (1, 3)] + [
            Config(64, 64, stages=stages) for stages in (2, 3)
        ]
        found += [Config(128, 64, warps=8, stages=2), Config(32, 32, warps=2)]
    return [config for config in found if config != rule] + [replace(rule, pieces=pieces) for pieces in (1, 8)]
