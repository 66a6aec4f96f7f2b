"""Configurations of the jobs in `_native/cuda`, and the source code that instantiates them.

Each dataclass becomes a C++ struct with the same fields. Generated code holds nothing else: only
numbers and the names of our own structs, never text from a user.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from densekit._engines.cuda.tuning import Shape
from densekit._engines.records import struct_name

KERNEL_NAME = "phase"


@dataclass(kw_only=True)
class Config:
    #: The template in `_native/cuda` that this configures, if any.
    code: ClassVar[str | None] = None

    def walk(self) -> Iterator["Config"]:
        """This configuration and all those inside it."""
        yield self
        for value in vars(self).values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Config):
                    yield from item.walk()


@dataclass(kw_only=True)
class Reader(Config):
    """Reads the memory called `name`: `early`, if the previous kernel does not write it."""

    name: str = field(metadata={"host_only": True})
    early: bool = False


@dataclass(kw_only=True)
class View(Reader):
    """A row-major matrix in global memory, `offset` bytes into the arena or the operands."""

    offset: int
    ld: int
    in_arena: bool = True
    #: Bytes to add in odd steps, for a buffer that has two copies.
    flip: int = 0
    #: Whether its elements have the parameters' type, rather than the operands'.
    exact: bool = False
    #: Whether its writer rounds it to TF32, where that is the precision.
    rounded: bool = False


@dataclass(kw_only=True)
class Layout(Config):
    """The `Plan` that `Frame` reads: sizes, and byte offsets into the arena."""

    precision: str
    rows: int
    loss_rows: int
    size: int
    slots: int
    #: From one model's arena to the next in a batch of them, or else 0.
    lane_bytes: int
    sites: int
    #: From this site, a buffer has a row for each sample, not for each of its steps.
    pooled_site: int
    penalty_parts: int
    task: int
    cursor: int
    steps: int
    dropouts: int
    indices: int
    row_losses: int
    penalties: int
    task_bytes: int
    step_bytes: int
    dropout_bytes: int
    placed: bool = field(default=False, metadata={"host_only": True})


@dataclass(kw_only=True)
class Node(Config):
    operation: str
    a: int
    b: int
    c: int
    constant: float


@dataclass(kw_only=True)
class Formula(Config):
    """Becomes the type `dk::Formula`, which stands where an activation's or a loss's name can."""

    nodes: list[Node]
    result: int
    derivative: int
    normalises: bool


@dataclass(kw_only=True)
class Activate(Reader):
    code = "Activate"
    activation: str | Formula
    #: Their offset, or -1 if there are none.
    biases: int
    group: int = 1
    width: int
    site: int
    out: View
    slope: View | None
    stores_out: bool


@dataclass(kw_only=True)
class Gate(Reader):
    code = "Gate"
    activation: str
    gates: View | None
    out: View
    stores_out: bool = True


@dataclass(kw_only=True)
class Accumulate(Reader):
    code = "Accumulate"
    offset: int
    ld: int


@dataclass(kw_only=True)
class Update(Accumulate):
    code = "Update"
    optimizer: str
    is_weight: bool
    l1: float
    l2: float
    #: Where this job's blocks start in the step's parts of the penalty.
    first_part: int
    #: Whether each warp has a part, which spares the block a barrier at its end.
    by_warps: bool = False

    @property
    def reports(self) -> bool:
        return bool(self.is_weight or self.l1 or self.l2)


#: Any configuration whose code has the members that `_native/cuda/epilogues.cuh` describes.
Epilogue = Reader


@dataclass(kw_only=True)
class Output(Config):
    code = "Output"
    loss: str | Formula
    width: int
    group: int
    #: How many of a warp's share a row.
    lanes: int = 32


@dataclass(kw_only=True)
class RowLoss(Output):
    code = "RowLoss"
    delta: View
    stores_delta: bool = True


@dataclass(kw_only=True)
class Job(Config):
    blocks: int
    shared_bytes: int = 0


@dataclass(kw_only=True)
class Begin(Job):
    code = "Begin"
    #: The blocks of `NumberRows` for each step, if it runs, and where they leave their weights.
    parts: int = 0
    weights: int = 0


@dataclass(kw_only=True)
class NumberRows(Job):
    code = "NumberRows"
    weights: int


@dataclass(kw_only=True)
class End(Job):
    code = "End"


@dataclass(kw_only=True)
class Gather(Job):
    code = "Gather"
    out: View
    width: int
    #: Whether the data is known to be dense, aligned float32. Code for every form is nine times as
    #: long, and slows the job that shares its kernel.
    plain: bool
    #: It writes zeros from `width` up to this.
    columns: int
    site: int
    coin: int
    marks: bool
    lanes: int
    quads: int
    ahead: int


@dataclass(kw_only=True)
class Operands(Config):
    """The product of `a`, m x k, and `b`, k x n. A k-major operand has k contiguous."""

    m: int
    n: int
    k: int
    a: View
    b: View
    a_k_major: bool
    b_k_major: bool

    @property
    def shape(self) -> Shape:
        return Shape(self.m, self.n, self.k)


@dataclass(kw_only=True)
class Product(Operands, Job):
    code = "Product"
    tile_m: int
    tile_n: int
    tile_k: int
    warps_m: int
    warps_n: int
    stages: int
    epilogue: Epilogue


@dataclass(kw_only=True)
class LibraryProduct(Operands):
    """A product by cuBLASLt, plus the parameters at `biases` and then a ReLU, if asked."""

    out: View
    biases: int | None = None
    relu: bool = False


@dataclass(kw_only=True)
class Finish(Job):
    code = "Finish"
    m: int
    n: int
    quads: int
    sums: View
    epilogue: Epilogue


@dataclass(kw_only=True)
class ColumnSums(Job):
    code = "ColumnSums"
    m: int
    columns: int
    delta: View
    epilogue: Epilogue


@dataclass(kw_only=True)
class SlabSums(Job):
    code = "SlabSums"
    m: int
    slab: int
    columns: int
    delta: View
    out: View
    gated: bool
    epilogue: Gate | None


@dataclass(kw_only=True)
class MaxNorm(Job):
    code = "MaxNorm"
    m: int
    n: int
    columns: int
    offset: int


@dataclass(kw_only=True)
class Rows(Job):
    code = "Rows"
    scores: View
    head: Output


@dataclass(kw_only=True)
class Tile(Config):
    """A matrix in shared memory: its offset in bytes, and its row stride in elements."""

    offset: int
    stride: int


@dataclass(kw_only=True)
class Copy(Config):
    origin: View
    to: Tile


@dataclass(kw_only=True)
class Link(Config):
    """One product of a chain: `rows`, of k columns, times `weights`, with k split in `parts`."""

    n: int
    k: int
    parts: int
    rows: Tile
    rounded: bool
    weights: Tile
    epilogue: Epilogue


@dataclass(kw_only=True)
class Up(Link):
    origin: View
    biases: Tile
    out: Tile
    slope: Tile | None
    keeps_slope: bool
    links_after: int


@dataclass(kw_only=True)
class Down(Link):
    gates: Tile


@dataclass(kw_only=True)
class Chain(Job):
    code = "Chain"
    rows: int
    sums: int
    copies: list[Copy]
    ups: list[Up]
    downs: list[Down]
    scores: Tile
    delta: Tile
    head: Output


@dataclass(kw_only=True)
class Phase(Config):
    """One kernel: jobs that do not depend on each other."""

    jobs: list[Job]
    writes: set[str] = field(default_factory=set, metadata={"host_only": True})
    blocks_per_sm: int = 1
    #: The blocks in each of its clusters.
    cluster: int = 1
    #: Whether its clusters wait for each other, so that all must run at once.
    together: bool = field(default=False, metadata={"host_only": True})

    @property
    def blocks(self) -> int:
        return sum(job.blocks for job in self.jobs)

    @property
    def shared_bytes(self) -> int:
        return max(job.shared_bytes for job in self.jobs)

    def source(self, layout: Layout) -> str:
        cluster = f"__cluster_dims__({self.cluster}, 1, 1)" * (self.cluster > 1)
        lines = [
            f'#include "cuda/{"placed" if layout.placed else "jobs"}.cuh"',
            *_struct("Plan", layout),
            *_struct("Phase", self),
            f"DK_KERNEL({KERNEL_NAME}, Plan, Phase::Jobs, Phase::blocks_per_sm, {cluster})",
        ]
        return "\n".join(lines) + "\n"


def _struct(name: str, config: Config) -> list[str]:
    body = []
    if config.code:
        body.append(f"template <class P, class C> using Code = dk::{config.code}<P, C>;")
    for member in fields(config):
        if not member.metadata.get("host_only"):
            body += _member(member.name, getattr(config, member.name))
    return [f"struct {name} {{", *(f"  {line}" for line in body), "};"]


def _member(name: str, value: Any) -> list[str]:
    title = struct_name(name)
    match value:
        case None:
            return [f"static constexpr bool has_{name} = false;"]
        case bool():
            return [f"static constexpr bool {name} = {str(value).lower()};"]
        case int():
            return [f"static constexpr auto {name} = {value};"]
        case float() if math.isfinite(value):
            return [f"static constexpr double {name} = {float(value)!r};"]
        case Formula():
            return [*_struct(f"{title}Nodes", value), f"using {title} = dk::Formula<{title}Nodes>;"]
        case str() if value.isidentifier():
            return [f"using {title} = dk::{struct_name(value)};"]
        case Config():
            return [f"static constexpr bool has_{name} = true;", *_struct(title, value)]
        case tuple() if all(type(item) is int for item in value):
            table = f"static const int at[] = {{{', '.join(map(str, value))}}};"
            return [f"static DK_INLINE int {name}(int i) {{ {table} return at[i]; }}"]
        case list():
            names = [f"{title}{i}" for i in range(len(value))]
            items = [line for pair in zip(names, value, strict=True) for line in _struct(*pair)]
            return [*items, f"using {title} = dk::List<{', '.join(names)}>;"]
    raise TypeError(f"{name}={value!r} cannot be part of a kernel.")
