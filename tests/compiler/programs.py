"""Seeded random programs: what the passes fuse, with writes, views, draws and mode switches among the steps.

Every dense value is a cube, so any two can meet and any transpose fits.
"""

import random

import torch
import torch.nn.functional as F

import sparsa

SIDE = 4
ARGUMENTS = "x, y, cache, spare, count, a, b, c, mask"


@torch.library.custom_op("sparsa_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, addend: torch.Tensor) -> None:
    total.add_(addend)


NAMES = {"torch": torch, "F": F, "sparsa": sparsa, "accumulate": torch.ops.sparsa_tests.accumulate, "SIDE": SIDE}

# In a step, `{new}` is a fresh name, `{it}` the latest result, `{any}` a dense value, and `{other}` a separate one.
ACTIVATIONS = ["F.relu({it})", "{it}.relu_()", "F.silu({it}, True)", "F.gelu({it})", "F.silu({it})"]
RESIDUALS = ["{it} + {other}", "{other} + {it}", "{it}.add_({other})", "{other}.add_({it})", "{it} + {other}[0, 0]"]
DROPOUTS = ["F.dropout({it}, 0.5, False)", "F.dropout({it}, 0.5)"]
VIEWS = [
    "{any}.mT",
    "{any}.transpose(0, 1)",
    "{any}.view(-1, SIDE).view(SIDE, SIDE, SIDE)",
    "{any}.transpose(0, 1).reshape(SIDE, -1).unflatten(1, (SIDE, SIDE))",
    "{any}.contiguous()",
    "{any}.detach()",
    "{any}[:]",
]
DISTURBANCES = [
    *(f"{{new}} = {view}" for view in VIEWS),
    "cache[:2] = {any}[2:]",
    "cache[...] = {any}",
    "cache.copy_({any})",
    "{any}[1] = 0.5",
    "{any}[:, 0] += {other}[1]",
    "{any}.mT[0].mul_(2)",
    "{any}.reshape(-1)[::3].zero_()",
    "{any} *= 0.5",
    "{any}.clamp_(-0.5, 0.5)",
    "F.hardtanh({any}, -0.5, 0.5, True)",
    "F.leaky_relu({any}, inplace=True)",
    "torch.add({other}.detach(), 1, out=spare)",
    "torch._foreach_mul_([{any}, count], 2)",
    "accumulate(spare, {other}.detach())",
    "F.batch_norm({other}, spare[0, 0], count, training=True)",
    "F.embedding(torch.arange(2), spare[0], max_norm=0.1)",
    "with torch.no_grad(): a.bias.add_(1)",
    "with torch.no_grad(): b.values.mul_(2)",
    "with torch.no_grad(): {new} = c({any})",
    "{new} = torch.rand(SIDE, SIDE, SIDE, dtype=x.dtype)",
    "{new} = F.dropout({any}, 0.5)",
    "spare.normal_()",
]
SPARSE_DISTURBANCES = ["cache[...] = {it}.to_dense()", "{it}.mul_(2)", "{new} = {it}.to_dense()"]


def inputs(seed):
    generator = torch.manual_seed(seed)
    x, y, cache, spare = (torch.randn(SIDE, SIDE, SIDE, dtype=torch.float64, generator=generator) for _ in range(4))
    dense = [torch.nn.Linear(SIDE, SIDE, bias, dtype=torch.float64) for bias in (True, True, False)]
    layers = [sparsa.nn.SparseLinear.from_dense(layer, 0.25, 1 + seed % 2) for layer in dense]
    mask = torch.ones(SIDE, SIDE).tril()
    pattern = sparsa.masks.from_dense(mask.bool()).pattern
    count = torch.ones(SIDE, dtype=torch.float64)
    return x.requires_grad_(), y.transpose(0, 1).requires_grad_(), cache, spare, count, *layers, pattern


class _Writer:
    """Runs each step as it is written, and keeps those that PyTorch accepts."""

    def __init__(self, seed):
        self.random, self.lines, self.results = random.Random(seed), [], []
        self.scope = NAMES | dict(zip(ARGUMENTS.split(", "), inputs(seed), strict=True))
        self.dense, self.unrest = ["spare", "cache", "y", "x"], self.random.choice([0.05, 0.2, 0.4])

    def pick(self):
        return self.random.choice(self.dense[-2:] if self.random.random() < 0.6 else self.dense)

    def _memory(self, name):
        return self.scope[name].untyped_storage().data_ptr()

    def write(self, step, it="x"):
        """Returns the name of the step's result, or `it` if there is none."""
        new, target = f"v{len(self.lines)}", self.pick()
        taken = {self._memory(name) for name in (target, it, "spare") if name in self.dense}
        other = self.random.choice([name for name in self.dense if self._memory(name) not in taken] or ["(x + 1)"])
        line = step.format(new=new, it=it, any=target, other=other)
        try:
            exec(line, self.scope)
        except RuntimeError:
            return it
        self.lines.append(line)
        if "{new}" not in step:
            return it
        if not isinstance(self.scope[new], sparsa.SparseTensor):
            self.dense.append(new)
        return new

    def step(self, it, choices, chance=1.0):
        if self.random.random() < chance:
            it = self.write("{new} = " + self.random.choice(choices), it)
            while self.random.random() < self.unrest:
                on_sparse = it not in self.dense and self.random.random() < 0.3
                self.write(self.random.choice(SPARSE_DISTURBANCES if on_sparse else DISTURBANCES), it)
        return it

    def layer(self, it):
        it = self.step(it, ["a({it})", "b({it})", "c({it})", "F.linear({it}, c.weight)"])
        return self.step(self.step(self.step(it, ACTIVATIONS, 0.6), DROPOUTS, 0.15), RESIDUALS, 0.4)

    def two_layers(self, it):
        hidden = self.step(self.step(it, ["a({it})"]), ACTIVATIONS)
        return self.step(self.step(hidden, ["b({it})", "c({it})"]), RESIDUALS, 0.4)

    def siblings(self, it):
        parts = [self.step(self.step(it, [f"{name}({{it}})"]), VIEWS, 0.3) for name in self.random.sample("abc", 2)]
        return self.step(parts[0], [f"{{it}} * {parts[1]}", f"{{it}}.add_({parts[1]} * 2)", "{it}.sin()"])

    def joined(self, it):
        other = self.random.choice([self.layer, str])(self.pick())
        parts = f"[{self.step(self.step(it, ['b({it})', 'c({it})']), ACTIVATIONS, 0.3)}, {other}]"
        return self.step(it, [f"torch.cat({parts}, -1)[..., 2:6]", f"torch.stack({parts}).sum(0)"])

    def attention(self, it):
        it = self.step(it, ["sparsa.masked_matmul({it}, {any}.mT, mask)"])
        it = self.step(it, ["{it} * 0.5", "{it}.div_(2)", "{it} * {any}[..., :1]"], 0.5)
        it = self.step(it, ["{it} + {any}[:, :1]", "{it} + mask.sample({any})"], 0.4)
        it = self.step(it, ["{it}.softmax(-1)", "torch.softmax({it}, -1)", "F.silu({it})"])
        return self.step(self.step(it, DROPOUTS[:1], 0.2), ["{it} @ {any}"])


def source(seed):
    """The text of a function `program`, which takes `inputs(seed)` and returns some of its values."""
    writer = _Writer(seed)
    parts = [writer.layer, writer.two_layers, writer.siblings, writer.joined, writer.attention, writer.attention]
    results = [part(writer.pick()) for part in writer.random.choices(parts, k=writer.random.choice([1, 1, 2]))]
    if writer.random.random() < 0.5:
        writer.write(writer.random.choice(DISTURBANCES))
    results += [name for name in writer.dense[4:] if writer.random.random() < 0.1] + writer.dense[-1:]
    returned = ", ".join(name for name in dict.fromkeys(results) if name in writer.dense)
    return "\n    ".join([f"def program({ARGUMENTS}):", *writer.lines, f"return [{returned}]"])
