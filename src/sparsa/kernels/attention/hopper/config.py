"""The rules that choose the Gluon kernels' shapes. Tuned on an H100."""

from dataclasses import dataclass

_TILE_SIZES = (32, 64, 96, 128, 160, 192, 256)  # each is one power of two, or the sum of two


@dataclass(frozen=True)
class Config:
    """Each computing warp group takes 64 rows of a tile."""

    groups: int
    width: int
    stages: int  # Depth of the rings of streamed tiles.
    residents: int  # Depth of the ring of what an item keeps throughout: queries, or keys and values.
    programs: int = 1  # On each multiprocessor.
    gives: str = ""  # The gradients of a backward launch. Only the fused kernel gives "qkv".
    items: int = 3  # Long rows are split until each program has about this many.
    staged: int = 128  # Features of the output that leave at a time.

    @property
    def by_keys(self) -> bool:
        return self.gives != "q"

    @property
    def gives_first(self) -> bool:
        return self.gives != "v"

    @property
    def gives_second(self) -> bool:
        return "v" in self.gives

    @property
    def registers(self) -> int:
        """For each thread at launch. The loading warp counts as a group, and gives most of its share up."""
        return min(65536 // (128 * (self.groups + 1) * self.programs) // 8 * 8, 168)

    @property
    def loader_registers(self) -> int:
        return 24 if self.gives else 24 + 8 * self.groups

    @property
    def group_registers(self) -> int:
        return (self.registers * (self.groups + 1) - self.loader_registers) // self.groups // 8 * 8


def tile_size(size: int) -> int:
    """The head size that kernels are compiled for."""
    return next(padded for padded in _TILE_SIZES if padded >= size)


def size_class(keys: int, values: int) -> int:
    """The key of the tables below. 160 stands for keys of up to 192 with values of up to 128."""
    widest = max(keys, values)
    return 64 if widest <= 64 else 128 if widest <= 128 else 256 if widest > 192 else 192 if values > 128 else 160


# In keys for each query. Shorter rows waste less in tiles of 64; longer ones repay the fused kernel's side passes.
SHORT_ROWS = {64: 1500}
LONG_ROWS = 1500
# With more, scattered blocks would add to the queries' gradient outside the L2 cache.
MOST_SUMMED_BYTES = 16 << 20

# By class of head size and by grain. Finer grains go to the portable kernels.
FORWARD = {
    (64, 128): Config(2, 128, 4, 2),
    (64, 64): Config(1, 64, 3, 2, 3),
    (128, 128): Config(2, 128, 2, 2),
    (128, 64): Config(1, 64, 2, 2, 2),
    (160, 128): Config(2, 128, 2, 1, staged=64),
    (160, 64): Config(1, 64, 2, 1, 2, staged=64),
    (192, 128): Config(2, 64, 2, 2),
    (192, 64): Config(1, 64, 3, 2),
    (256, 128): Config(2, 64, 2, 1),
    (256, 64): Config(1, 64, 2, 2),
}
FUSED = {64: Config(2, 128, 2, 3, gives="qkv"), 128: Config(2, 64, 2, 3, gives="qkv")}
PASSES = {
    (64, 128): (Config(2, 128, 3, 2, gives="q"), Config(2, 64, 4, 2, gives="kv")),
    (64, 64): (Config(1, 64, 2, 2, 3, "q"), Config(1, 64, 4, 2, 2, "kv")),
    (128, 128): (Config(2, 64, 3, 2, gives="q"), Config(2, 64, 3, 2, gives="kv")),
    (128, 64): (Config(1, 64, 2, 1, 2, "q"), Config(1, 64, 2, 1, 2, "kv")),
    (160, 128): (Config(2, 64, 3, 1, gives="q"), Config(2, 32, 4, 1, gives="kv")),
    (160, 64): (Config(1, 64, 3, 2, gives="q"), Config(1, 32, 4, 2, gives="kv")),
    (192, 128): tuple(Config(2, 64, 2, 1, gives=gives) for gives in "qkv"),
    (192, 64): tuple(Config(1, 64, 2, 2, gives=gives) for gives in "qkv"),
    (256, 128): (Config(2, 32, 3, 1, gives="q"), Config(2, 32, 3, 1, gives="k"), Config(2, 64, 2, 1, gives="v")),
    (256, 64): tuple(Config(1, 64, 2, 1, gives=gives) for gives in "qkv"),
}
