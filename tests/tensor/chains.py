"""Random programs of sparse operations, as source text, and their comparison with `torch.compile`."""

import random
import re
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F

import sparsa
from sparsa.functional.pointwise import RULES
from tests.tensor.examples import example

# `a` is the last result, `b` an earlier one, and `a`'s shape is `(*L, M, N)`. Braces hold what is worked out when the
# program is written: `S`, `D`, `P`, `K` and `I` add a sparse, dense, pattern, mask or index input, and `C` chooses.
POINTWISE = """
    {F}(a) ; {F}(a * 0.1) ; {F}(a, {C(0.5, 2)}) ; {F}(a, b) ; {F}(a, {S()}) ; {F}(a, {D(N)}) ; {F}(a, {D(*L, M, N)})
    {F}(a, 0.5, 2.0) ; {F}(a, a.cos(), a.exp()) ; {F}(a > 2, {S()} > 2) ; F.dropout(a, 0.3)
"""
COMBINING = """
    a + {S()} ; a * {S()} ; a - b ; a * b ; a / (a.abs() + 1) ; 2 - a ; a * {D()} ; a + {D(M, 1)} ; a * {D(2, *L, 1, N)}
    a + {S(2, *L, M, N)} ; a * {S(*[1] * len(L), M, N)} ; torch.where(a > 2, a, {S()}) ; a.masked_fill({K(M, N)}, 0.5)
    a.masked_fill(b > 2, {D()}) ; a * {K(M, N)} ; a + a.pattern.sample({D(M, N)}) ; a * torch.ones_like(a)
"""
WRITING = """
    a.mul_(2) ; a.add_({S()}) ; a.mul_({D(N)}) ; a.clone().add_({S()}) ; (a * 2).relu_() ; (a + 1).mul_(b)
    a.clone().copy_({S()}) ; torch.zeros_like(a).add_(a)
"""
VIEWS = "a.mT ; a.mT ; a.T ; a.mH ; a.adjoint() ; a.transpose(-1, -2) ; a.clone() ; a.detach() ; a.float().to(a.dtype)"
LEADING = """
    a[0] ; a[0:1] ; a[[1, 0]] ; a[None] ; a[:, -1] ; a.unsqueeze({C(0, -3)}) ; a.squeeze(0) ; a.flatten(0, -3)
    a.expand(2, {L and "*a.shape[:-2], " or ""}-1, -1) ; a.broadcast_to({tuple(max(2, x) for x in L) + (M, N)})
    a.reshape(-1, {M}, {N}) ; a.view(1, -1, {M}, {N}) ; a.unflatten(0, (1, -1)) ; a.permute(1, 0, 3, 2)
    a.{C("movedim", "moveaxis", "swapaxes", "swapdims")}(0, 1) ; a.unbind(0)[-1] ; a.select(0, 1)
    a.index_select(0, {I()}) ; torch.stack([a, b]) ; torch.stack([a, {S()}]) ; torch.cat([a, a * 2])
"""
CUTTING = """
    a[..., 1:, :] ; a[..., ::2] ; a[..., [2, 0], :] ; a.narrow({dim}, 0, 2) ; a.index_select({dim}, {I()})
    a.{C("split", "chunk", "tensor_split")}(2, {dim})[-1] ; a.split_with_sizes([1, {N - 1}], -1)[1]
    torch.{C("cat", "concat", "concatenate")}([a, {S()}], {dim}) ; a.repeat({[C(1, 2) for _ in (*L, M, N)]})
    a.repeat_interleave(2, {dim}) ; sparsa.split_heads(a, 2) ; sparsa.merge_heads(a)
    a.gather({dim}, ({S()} > 3).long()) ; a.scatter_add(-1, (a > 3).long(), a) ; a.scatter(-1, (a > 3).long(), 1.5)
    a.{C("triu", "tril")}({C(-2, 0, 1)}) ; torch.block_diag(a, {S()}) ; torch.kron(a, {S(2, 3)})
"""
PATTERNS = """
    a.reblock({C(1, 2, 4, 16)}) ; a.with_pattern({P(M, N)}) ; a.with_pattern({P(*L, M, N)}) ; a.with_pattern(b.pattern)
    {P(M, N)}.sample(a.to_dense()) ; a.pattern.sample({D(*L, M, N)}) ; a.pattern.mT.sample({D(N, M)})
    sparsa.BlockSparseTensor(a.values().sin(), a.pattern) ; sparsa.SparseCSRTensor.from_dense(a.to_dense())
    a.with_pattern(a.pattern {C("|", "&")} {P(M, N)}) ; a.with_pattern({P(M, N)}.reblock({C(1, 8)}))
    sparsa.outer_add(a.sum(-1), {D(N)}, a.pattern) ; a.with_pattern({K(M, N)}.pattern)
"""
ROWS = """
    torch.{C("vstack", "hstack")}([a, a])
    a.softmax({dim}) ; a.log_softmax({dim}) ; F.layer_norm(a, ({N},), {D(N)}, {D(N)}) ; F.rms_norm(a, ({N},))
    sparsa.masked_matmul(a @ {D(N, 3)}, {D(3, N)}, {C("a", "a.pattern", "a > 2")}) ; a @ {S(N, 5)} ; a @ b.mT
    sparsa.masked_matmul(a @ {D(N, 3)}, {D(3, N)}, {C(P, K)(M, N)}) ; sparsa.matmul(a, a.mT, pattern={P(M, M)})
    a * a.{C("sum", "mean")}({dim}, keepdim=True) ; sparsa.map_rows(torch.sin, a) ; F.normalize(a, dim={dim})
    a.with_values(a.values().cos()) ; torch.sparse.sampled_addmm(a, {D(M, 3)}, {D(3, N)})
"""
DENSE = """
    a.to_dense() ; a.values() ; a @ {D(N, 3)} ; {D(2, M)} @ a ; a @ {D(N)} ; a.mv({D(N)}) ; a.mm({D(N, 2)})
    a.bmm({D(*L, N, 2)}) ; torch.addmm({D(2)}, a, {D(N, 2)}) ; F.linear({D(3, N)}, a, {D(M)})
    sparsa.matmul(a, {D(N, 2)}, reduce={C("mean", "amax", "amin")!r}) ; a.sum() ; a.norm()
    torch.linalg.vector_norm(a, 1)
    a.{C("sum", "mean", "amax", "logsumexp")}({dim}).clamp(min=-9) ; a[..., 0, :] ; a.count_nonzero() ; (a > 3).any()
    a.{C("max", "min")}({dim}).values.clamp(-9, 9) ; a.amin({dim}).clamp(max=9) ; a.{C("argmax", "argmin")}({dim})
    a.topk(1, {dim}).values.clamp(min=-9) ; a.diagonal(1, -2, -1) ; a.trace() ; a.nonzero() ; a[..., [0, 2], [3, 1]]
    torch.linalg.norm(a, 1, {dim}) ; torch.linalg.matrix_norm(a, {C(1, "fro")!r}) ; torch.linalg.diagonal(a)
    a.norm(dim={dim}) ; a.count_nonzero({dim}) ; torch.einsum('...ij,ki->...kj', a, {D(2, M)})
    a.sum(-1) * torch.{C("equal", "allclose")}(a, b)
    F.scaled_dot_product_attention({D(*L, M, 4)}, {D(*L, N, 4)}, {D(*L, N, 4)}, {C("a", "a > 2")})
"""
STEPS = [POINTWISE, COMBINING, WRITING, VIEWS, LEADING, CUTTING, PATTERNS, ROWS]
FUNCTIONS = [f"{'torch' if hasattr(torch, x) else 'F'}.{x}" for x in RULES if hasattr(torch, x) or hasattr(F, x)]


class Input(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    seed: int
    learns: bool


def build(spec, dtype, device, variant=0):
    """An input. Variant 1 has another pattern, and variant 2 another block size too."""
    rng, (kind, shape) = random.Random(spec.seed), spec[:2]
    torch.manual_seed(spec.seed + variant)
    if kind == "dense":
        return (torch.rand(shape, dtype=dtype, device=device) + 0.5).requires_grad_(spec.learns)
    if kind == "index":
        return torch.randint(2, (3,), device=device)
    if kind == "mask":
        return sparsa.masks.from_dense(torch.rand(shape, device=device) < 0.6)
    split, flip, whole = rng.randint(0, len(shape) - 2), rng.random() < 0.2, rng.random() < 0.3
    block_size, densities = rng.choice([1, 1, 2, 4, 4]) * (1 + (variant == 2)), rng.sample([0.1, 0.3, 0.5, 0.8], 3)
    size, density = shape[-2:][::-1] if flip else shape[-2:], densities[variant] * (rng.random() > 0.03)
    sparse, dense, _ = example(shape[:split], shape[split:-2], size, block_size, device, density, dtype)
    if whole:
        sparse = sparsa.BlockSparseTensor.from_dense(dense, block_size, shared=split > 0)
    sparse = sparse.mT if flip else sparse
    return sparse.pattern if kind == "pattern" else sparse.detach().requires_grad_(spec.learns)


class Program:
    """Each line is run as it is written, and dropped if it raises or gives a value that is not finite."""

    def __init__(self, seed, device):
        self.rng = rng = random.Random(seed)
        self.device, self.dtype = device, rng.choice([torch.float64, torch.float64, torch.float32])
        self.trains, self.inputs, self.lines = rng.random() < 0.7, [], []
        shape = (*rng.choice([(), (), (2,), (3,), (1,), (2, 2), (2, 1)]), *rng.choice([(8, 8), (7, 10), (4, 12)]))
        first = rng.choice(["{S()}", "{S()}", "{P(M, N)}.sample({D(*L, M, N)})"])
        self.lines.append(f"v0 = {self._spelled(first, shape, 0)}")
        self.values = self._run()
        for _ in range(rng.randint(1, 4)):
            self._add(rng.choice(STEPS), sparse=True)
        if rng.random() < 0.6:
            self._add(DENSE, sparse=False)
        self.results = [at for at in range(len(self.lines) - 1) if rng.random() < 0.25] + [len(self.lines) - 1]
        self.used = [rng.random() < 0.7 for _ in self.results]

    def _spelled(self, template, shape, last):
        rng, (*lead, height, width) = self.rng, shape

        def maker(kind):
            def add(*size):
                learns = self.trains and rng.random() < 0.8
                self.inputs.append(
                    Input(kind, size or (shape if kind == "sparse" else ()), rng.getrandbits(30), learns)
                )
                return f"x{len(self.inputs) - 1}"

            return add

        names = dict(zip("SDPKI", map(maker, ("sparse", "dense", "pattern", "mask", "index")), strict=True))
        names |= {"L": lead, "M": height, "N": width, "C": lambda *x: rng.choice(x), "F": rng.choice(FUNCTIONS)}
        text = eval(f"f'''{template}'''", names | {"dim": rng.randrange(-len(shape), 0)})
        return re.sub(r"\bb\b", f"v{rng.randint(0, last)}", re.sub(r"\ba\b", f"v{last}", text))

    def _add(self, templates, sparse):
        count, last = len(self.inputs), len(self.lines) - 1
        for _ in range(20):
            template = self.rng.choice(re.split(r" ; |\n +", templates.strip()))
            text = self._spelled(template, tuple(self.values[-1].shape), last)
            self.lines.append(f"v{last + 1} = {text}")
            try:
                values = self._run()
                if sparse and not values[-1].is_floating_point():
                    self.lines[-1] = f"v{last + 1} = ({text}).to(v0.dtype)"
                    values = self._run()
                is_sparse, numbers = isinstance(values[-1], sparsa.SparseTensor), values[-1].to_dense()
                lacks_derivative = self.trains and "floor_divide" in text  # Dense tensors do not compile either.
                is_small = 0 < numbers.numel() < 4000 and numbers.abs().max() < 1e4
                if is_sparse == sparse and is_small and not lacks_derivative:
                    self.values = values
                    return
            except (TypeError, ValueError, IndexError, RuntimeError, AttributeError):
                pass
            del self.lines[-1], self.inputs[count:]

    def _run(self):
        return self.function(range(len(self.lines)))(*self.arguments())

    def source(self, results):
        head = f"def chain({', '.join(f'x{at}' for at in range(len(self.inputs)))}):"
        return "\n    ".join([head, *self.lines, f"return [{', '.join(f'v{at}' for at in results)}]"])

    def function(self, results):
        exec(self.source(results), names := {"torch": torch, "F": F, "sparsa": sparsa, "__name__": __name__})
        return names["chain"]

    def arguments(self, variant=0):
        return [build(spec, self.dtype, self.device, variant) for spec in self.inputs]

    def observe(self, function, arguments):
        """The results, the inputs afterwards and their gradients. Some results stay out of the loss."""
        torch.manual_seed(0)
        results = function(*arguments)
        leaves = [x for x, spec in zip(arguments, self.inputs, strict=True) if spec.kind in ("sparse", "dense")]
        seen = [_plain(x) for x in (*results, *leaves)]
        terms = [x.to_dense().sin().sum() for x, used in zip(results, self.used, strict=True) if used]
        learners = [x for x in leaves if x.requires_grad and x.is_leaf]
        if any(term.requires_grad for term in terms):
            grads = torch.autograd.grad(sum(terms), learners, allow_unused=True)
            # A compiled graph gives 0 to an input that only an unused result depends on.
            seen += [(x.detach() * 0 if g is None else g).to_dense() for x, g in zip(learners, grads, strict=True)]
        return seen


def _plain(x):
    if not isinstance(x, sparsa.SparseTensor):
        return x.detach().clone()
    return x.detach().to_dense(), x.pattern.to_dense().expand(x.shape), x.pattern.block_size, x.values().count_nonzero()


def check(seed, backend, device="cpu"):
    """One random program gives the same under `torch.compile`, in one or two calls."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = Program(seed, device)
    rng, function = program.rng, program.function(program.results)
    variants = [0, *rng.choice([[], [], [], [1], [2]])]
    torch.compiler.reset()
    options = {"fallback_random": True} if backend == "inductor" else None
    compiled = torch.compile(function, backend=backend, dynamic=seed % 10 == 9 or None, options=options)
    if not program.trains and seed % 2:
        function, compiled = map(torch.inference_mode(), (function, compiled))
    for variant in variants:
        arguments, eager_first = program.arguments(variant), rng.random() < 0.4
        try:
            expected = program.observe(function, program.arguments(variant))
        except (ValueError, IndexError, RuntimeError):
            # Other patterns may not fit, or backward may need a value that was overwritten.
            continue
        try:
            if eager_first:  # This fills the patterns' tables.
                with torch.no_grad():
                    function(*[x.clone() if type(x) is not sparsa.Pattern else x for x in arguments])
            tolerance = {"atol": 1e-3, "rtol": 1e-3} if program.dtype == torch.float32 else {}
            torch.testing.assert_close(program.observe(compiled, arguments), expected, equal_nan=True, **tolerance)
        except Exception as error:
            error.add_note(f"seed {seed}, variant {variant}, used {program.used}\n{program.source(program.results)}")
            error.add_note("\n".join(f"x{at}: {str(x)[:110]!r}" for at, x in enumerate(arguments) if len(x.shape) > 1))
            raise
