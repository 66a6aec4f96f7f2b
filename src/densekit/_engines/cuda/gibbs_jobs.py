"""Configurations of the jobs in `_native/cuda/draws.cuh` and `learning.cuh`."""

from dataclasses import dataclass

from densekit._engines.cuda.jobs import Config, Job, Reader, View


@dataclass(kw_only=True)
class Side(Config):
    """The last three are offsets into the padded parameters."""

    hidden: bool
    unit: str
    count: int
    levels: int
    width: int
    biases: int
    centres: int
    base: int


@dataclass(kw_only=True)
class Draw(Reader):
    code = "Draw"
    side: Side
    site: int
    #: The rows that are not padding, or 0 for those of the batch.
    rows: int
    adds_biases: bool
    anneals: bool
    #: 0 if the sigmoid is computed.
    texture_reach: int
    texture_density: int
    #: 1 if the means are the data's part of the gradient, -1 if the chains', and otherwise 0.
    sign: int
    #: With that -1, the number of persistent chains.
    chains: int
    marks_sample: bool
    stores_sample: bool = True
    sample: View | None
    mean: View | None
    streams: View | None
    betas: View | None
    tally: View | None
    known: View | None
    total: View | None
    present: View | None


@dataclass(kw_only=True)
class RowJob(Job):
    """A block for each row of `inputs`. It takes softmax units `span` at a time."""

    inputs: View
    span: int


@dataclass(kw_only=True)
class DrawRows(RowJob):
    code = "DrawRows"
    epilogue: Draw


@dataclass(kw_only=True)
class Marginal(RowJob):
    code = "Marginal"
    summed: Side
    own: Side
    given: View
    out: View


@dataclass(kw_only=True)
class Centre(Job):
    code = "Centre"
    side: Side
    stack: View


@dataclass(kw_only=True)
class Ascend(Reader):
    code = "Ascend"
    visible: Side
    hidden: Side
    momentum: bool
    centred: bool
    whole: bool = True
    top: int = 0
    left: int = 0


@dataclass(kw_only=True)
class Exchange(Job):
    code = "Exchange"
    chains: int
    temperatures: int
    site: int
    state: View
    tally: View
    betas: View
