"""The primitives that a plan lists. Which of them are fused is each engine's choice.

A dropout `site` numbers a place where units are dropped: site i is the input of layer i. Its rate
is run-time data, like every other number that a search would vary. A Boltzmann machine's sites
number the places where it draws.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from densekit._math.formulas import Formula
from densekit._plan.boltzmann import Side
from densekit._plan.network import NO_PENALTY, Architecture, Layer, Penalty, Stage


@dataclass(frozen=True)
class Buffer:
    """A matrix of `width` columns, and of `rows` or else one for each `group` of the batch's.

    An `exact` buffer feeds no product, so it is never rounded to TF32 or bf16. Nor does one with a
    `dtype` of its own. A `carried` one is part of the state, and keeps its values between steps.
    """

    name: str
    width: int
    exact: bool = False
    rows: int | None = None
    dtype: str | None = None
    carried: bool = False
    group: int = 1


@dataclass(frozen=True)
class Gather:
    """out = dropout(scaled rows of the data). With a `coin` site, each is the chance of a 1."""

    out: Buffer
    site: int | None = None
    coin: int | None = None


@dataclass(frozen=True)
class Forward:
    """out = dropout(activation(x @ weights + biases)), and its derivative in `slope` if given."""

    layer: Layer
    x: Buffer
    out: Buffer
    activation: str | Formula
    site: int | None = None
    slope: Buffer | None = None


@dataclass(frozen=True)
class Mix:
    """Like `Forward`, for a stage that is not a product. Rows that are masked take no part in it.

    If it `tracks`, it moves a batch normalisation's running statistics.
    """

    stage: Stage
    layers: tuple[Layer, ...]
    x: Buffer
    out: Buffer
    activation: str | Formula
    site: int | None
    slope: Buffer | None
    batch_statistics: bool
    tracks: bool

    @property
    def steps(self) -> int:
        return self.out.group // self.x.group


@dataclass(frozen=True)
class RowLoss:
    """Adds up the rows' weighted losses; delta = their derivatives with respect to `scores`."""

    loss: str | Formula
    scores: Buffer
    delta: Buffer


@dataclass(frozen=True)
class Output:
    """Hands `source` to the caller, through the output activation of `loss` if one is named."""

    source: Buffer
    loss: str | None = None


@dataclass(frozen=True)
class Backward:
    """out = (delta @ weights.T) * slope.

    `gate` holds the slope itself if `activation` is None, or else that activation's output.
    """

    layer: Layer
    delta: Buffer
    out: Buffer
    gate: Buffer
    activation: str | None


@dataclass(frozen=True)
class Unmix:
    """Like `Backward`, through a `Mix`. scaled = delta times the values that it normalised."""

    mix: Mix
    delta: Buffer
    out: Buffer | None
    gate: Buffer | None
    activation: str | None
    scaled: Buffer | None


@dataclass(frozen=True)
class Gradient:
    """Adds x.T @ delta to the gradient of the weights, and delta's column sums to the `biases`'.

    A layer with no weights has no x. If it `looks_up`, x names rows of the weights or, for the
    stage `table`, positions among its entries.
    """

    layer: Layer
    x: Buffer | None
    delta: Buffer
    biases: bool = True
    looks_up: bool = False
    table: Stage | None = None


@dataclass(frozen=True)
class Update:
    """Uses up the layer's gradient: adds the L2 term, averages over the batch and takes a step."""

    layer: Layer
    optimizer: str
    weight_penalty: Penalty = NO_PENALTY
    bias_penalty: Penalty = NO_PENALTY
    decays_biases: bool = False
    has_biases: bool = True


@dataclass(frozen=True)
class MaxNorm:
    """Shrinks each unit's incoming weights to the largest norm allowed."""

    layer: Layer


@dataclass(frozen=True)
class Propagate:
    """out = the inputs of one side of a Boltzmann machine, biases included, given the other."""

    side: Side
    given: Buffer
    out: Buffer


@dataclass(frozen=True)
class Draw:
    """Draws one side's units from their inputs, and gives their means.

    At an inverse temperature beta, the inputs are base + beta * (inputs - base). Beta is 1 unless
    `betas` has one for each row, or the step `anneals`: from the first number of its schedule, for
    the visible side, to the second. The two sides' `tally` then gains the step's log weight; with
    `betas`, it gains the derivative of the log probability with respect to beta.
    """

    side: Side
    inputs: Buffer
    sample: Buffer | None
    mean: Buffer | None = None
    site: int = 0
    #: Where draws come from, if not from Philox.
    streams: Buffer | None = None
    texture: bool = False
    betas: Buffer | None = None
    anneals: bool = False
    tally: Buffer | None = None
    #: Values that take the sample's place wherever they are not NaN.
    known: Buffer | None = None
    #: What the means are added to.
    total: Buffer | None = None
    #: A softmax unit that is all zeros here is drawn as all zeros.
    present: Buffer | None = None


@dataclass(frozen=True)
class Repeat:
    """Runs `body` `count` times. Each time, the sites of its draws are higher by 2."""

    count: int
    body: tuple[Propagate | Draw, ...]


@dataclass(frozen=True)
class Exchange:
    """Offers each chain's state to the next temperature, and clears `tally`.

    Row t * `chains` + c is chain c at temperature t. The offers come from even t in even steps.
    """

    state: Buffer
    tally: Buffer
    betas: Buffer
    chains: int
    site: int


@dataclass(frozen=True)
class Contrast:
    """The likelihood's gradient: the statistics of the data less those of the chains.

    The first `chains` rows of `visible` count, and alike. If that is None, there is a chain for
    each row of the data, which has that row's weight.
    """

    data: Buffer
    data_means: Buffer
    visible: Buffer
    means: Buffer
    chains: int | None
    centred: bool


@dataclass(frozen=True)
class Ascend:
    """Uses up that gradient: adds the penalties, takes a step, and moves the hidden centres."""

    momentum: bool


@dataclass(frozen=True)
class Marginal:
    """out = the log of the unnormalised probability of `given`, with `side` summed out."""

    side: Side
    inputs: Buffer
    given: Buffer
    out: Buffer


Backprop = Forward | Mix | RowLoss | Backward | Unmix | Gradient | Update | MaxNorm
Gibbs = Propagate | Draw | Repeat | Exchange | Contrast | Ascend | Marginal
Primitive = Gather | Output | Backprop | Gibbs


_ROW = Buffer("", 0)


@dataclass(frozen=True)
class Plan:
    """What to do with each batch of at most `batch` rows."""

    network: Architecture
    batch: int
    primitives: tuple[Primitive, ...]
    #: Whether its batch is part of a larger one, so that draws depend on `Order.place`.
    placed: bool = False

    def __hash__(self) -> int:
        # Engines look a plan up on every call, and hashing each primitive would show in small ones.
        return hash((self.network.widths, self.batch, len(self.primitives)))

    def _counted(self) -> Iterator[tuple[Primitive, int]]:
        """Each primitive, with the number of times that a step runs it."""
        for p in self.primitives:
            yield from ((q, p.count) for q in p.body) if isinstance(p, Repeat) else [(p, 1)]

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """Every buffer, in the order of first use."""
        values = (value for p, _ in self._counted() for value in vars(p).values())
        return tuple(dict.fromkeys(value for value in values if isinstance(value, Buffer)))

    @cached_property
    def carried(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.buffers if buffer.carried)

    def shape(self, buffer: Buffer) -> tuple[int, int]:
        return buffer.rows or self.batch // buffer.group, buffer.width

    @cached_property
    def group(self) -> int:
        """The rows of the data for each row of targets, or else of the output."""
        loss = next((p.scores for p in self.primitives if isinstance(p, RowLoss)), None)
        return (
            loss or next((p.source for p in self.primitives if isinstance(p, Output)), _ROW)
        ).group

    @cached_property
    def optimizer(self) -> str | None:
        if any(isinstance(p, Ascend) for p in self.primitives):
            return "momentum"
        return next((p.optimizer for p in self.primitives if isinstance(p, Update)), None)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it trains all of some dense layers, with no formula or own penalty."""
        for p in self.primitives:
            match p:
                case Forward(activation=str()) | RowLoss(loss=str()):
                    pass
                case Gather(coin=None) | Backward() | Gradient(biases=True):
                    pass
                case Update() if p.weight_penalty == p.bias_penalty == NO_PENALTY:
                    pass
                case _:
                    return False
        updates = sum(isinstance(p, Update) for p in self.primitives)
        if updates != len(self.network.layers):
            return False
        last = self.primitives[updates]
        return isinstance(last, Forward) and last.site is None

    @cached_property
    def output(self) -> Buffer:
        return next(p.source for p in self.primitives if isinstance(p, Output))

    @cached_property
    def length(self) -> int:
        """The number of primitives that a step runs."""
        return sum(count for _, count in self._counted())

    @cached_property
    def flops_per_row(self) -> int:
        """The arithmetic of a step's products, for each row of a full batch."""
        first, total = self.network.layers[0], 0
        for p, count in self._counted():
            if isinstance(p, Forward | Backward | Gradient):
                rows = self.shape(p.x if isinstance(p, Forward) else p.delta)[0]
                sparse = isinstance(p, Gradient) and p.looks_up  # it costs only its update
                total += (min(rows, 30) if sparse else rows) * p.layer.fan_in * p.layer.fan_out
            elif isinstance(p, Mix):
                total += 10 * self.shape(p.out)[0] * p.out.width
            elif isinstance(p, Propagate):
                total += count * self.shape(p.given)[0] * first.fan_in * first.fan_out
            elif isinstance(p, Contrast):
                total += (self.batch + (p.chains or self.batch)) * first.fan_in * first.fan_out
        return max(1, 2 * total // self.batch)
