"""The rules that choose the Gluon kernels' shapes. Tuned on an H100."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    """Each computing warp group takes 64 rows of a tile."""

    groups: int
    width: int
    stages: int  # Depth of the rings of streamed tiles.
    residents: int  # Depth of the ring of what an item keeps throughout: queries, or keys and values.
    programs: int = 1  # On each multiprocessor.
    items: int = 3  # Long rows are split until each program has about this many.

    @property
    def registers(self) -> int:
        """For each thread at launch. The loading warp counts as a group, and gives most of its share up."""
        return 65536 // (128 * (self.groups + 1) * self.programs) // 8 * 8


# By head size and grain. Finer grains, and a backward pass that is not listed, go to the portable kernels.
FORWARD = {
    (64, 128): Config(1, 64, 3, 2, programs=3),
    (64, 64): Config(1, 64, 3, 2, programs=3),
    (128, 128): Config(2, 128, 2, 2),
    (128, 64): Config(1, 64, 2, 2, programs=2),
    (256, 128): Config(2, 64, 2, 1),
}
# What the tuner tries besides, by head size.
FORWARD_CANDIDATES = {
    64: (Config(2, 128, 4, 2), Config(1, 64, 3, 2, programs=3), Config(1, 128, 2, 2, programs=2)),
    128: (Config(2, 128, 2, 2), Config(2, 64, 4, 2), Config(1, 64, 2, 2, programs=2)),
    256: (Config(2, 64, 2, 1),),
}
BACKWARD = {
    (64, 128): Config(2, 64, 4, 4),
    (128, 128): Config(2, 64, 2, 3),
    (128, 64): Config(1, 64, 2, 2, programs=2),
}
