"""Every threshold that decides a verdict, each with its reason."""

LEAST_LOSS_SCALE = 1000
"""A loss that is multiplied by this much is being scaled. The weight of a term is seldom so large."""
LEAST_POWER_OF_TWO_LOSS_SCALE = 8
"""A dynamic loss scale is halved until it works, so a small one is still a power of two."""
SKIPS_OF_A_COLLAPSE = 30
"""A scale that was halved this often has fallen by nine orders of magnitude."""

LOSS_GROWTH, WEIGHT_GROWTH = 1000.0, 100.0
"""A healthy run's loss and largest weight never grow by these factors while they grow geometrically."""
LEAST_GROWTH_RATE = 1.1
"""Growth by less than this factor a step is a drift, and no divergence."""

LEAST_LEAP = 100.0
"""A loss that grows this much in one step, from calm steps and on weights that barely moved, met a bad batch."""
LEAST_LUNGE = 3.0
"""An update that moves the weights this many times as far as any before it may be why the next loss is high."""
RESTLESS_MOVE = 0.15
"""After an update that moves the weights by this share of their size, any leap of the loss may be its doing. Healthy
runs of small models stay under 0.12, and nine in ten that diverge pass it in the 16 steps before their first spike."""
LEAST_RISE, RISE_SHARE = 2.0, 0.15
"""A figure was already rising if the step before a spike was this many times the usual, and this share of the way up
on a log scale. A batch that is merely hard does not excuse a leap of many orders of magnitude."""

SPIKE_HISTORY = 256
"""The steps that a figure is compared with. Of so many, the largest is a fair sample of the tail."""
SPIKE_FACTORS = 10.0, 100.0
"""A spike is this many times the largest recent value: the first in a smooth run, up to the second in a rough one."""
SPIKE_TAIL_FACTOR = 4.0
"""Between those two, the factor is this many times the furthest that a step has stood out from its neighbours."""
SPIKE_START_STEPS, SPIKE_START_FACTOR = 32, 10.0
"""A hard batch or new data can take a converged run back to where its first steps were, and a few times beyond."""
UNTRAINED = 2.0
"""A resumed run has not shown its first steps. With normalised data, their loss and gradients are about this."""
SPIKES_IN_A_ROW = 5
"""So many are a change and no accident. It is below the default of max_skips, and new data loses four batches."""
SPIKE_SHARE, SPIKE_SHARE_STEPS = 0.25, 32
"""The same for spikes that alternate with ordinary steps, as when a second data set is mixed in."""
PULL_OF_A_TARGET, PULL_OF_AN_OUTPUT = 0.1, 1.0
"""The change of the loss as the model's output is scaled, over the loss. For a squared error it is 2 if the output
is far too large, and near 0 if the target is."""
NEAR_SPIKE, NEAR_SPIKE_STEPS = 10.0, 1024
"""Spikes within this factor of the limit are a part of the data, such as a rare class, if `SPIKES_IN_A_ROW` of them
come within these steps. Skipping them all would keep the model from ever learning them."""
LEAST_EXCESS = 4.0, 10.0
"""An input, an activation or a row has a part in a spike if it is this many times that of a healthy batch: the first
for a small spike, up to the second for a large one. Healthy batches differ by a factor of 2 or 3."""
SPIKE_QUIET_STEPS = 8
"""No warning follows another sooner. The wait doubles while spikes keep coming, so a million steps give under 20."""

VARIANCE_OVERFLOW = 2.0**64
"""The root of float32's limit. Fused norms sum their squares in float32."""
ROUNDING_ERRORS = 4
"""One op is off by an epsilon or two of its largest result. A larger difference from the wider result is an error."""
NEGLIGIBLE_QUOTIENT = 16
"""This divided by a format's limit is about its smallest normal number, so 0 is as good an answer."""

READS_BEFORE_A_TEST_IS_PAST = 4096
"""A program may test each of a model's tensors before it raises. An error after more reads has another reason."""
MOST_TURNS_ON_NAN = 1100
"""A loop that halves its step until a NaN is gone has come to a step of 0 by then, even in float64."""
READS_BEFORE_NUMPY_KEEPS_IT = 4096
"""A value that has not come back from NumPy after this many other reads has left for good."""
STEPS_OF_A_TRAIL = 256
"""Ops and reads for which a wrong finite number is followed. A program that discards one does so much sooner."""

MOST_ORIGINS = 12
"""In one tensor. Telling them apart costs one rerun of an op for each."""
MOST_ELEMENTS = 1 << 24
"""Of a tensor that is copied to follow its elements. Larger ones are judged by their counts."""

# Those of training health.
FIRST_SAMPLED_UPDATES, SAMPLE_PERIOD = 5, 41
"""An optimizer's first updates are sampled, and then one in so many. That leaves time to confirm a fault within 50
steps, and a prime does not fall in step with a cycle of the data."""
CONFIRMATIONS = 3
"""Samples in a row that must show a loss of updates or gradients. One odd batch costs a run nothing."""
MOST_OF_AN_UPDATE = 2 / 3
"""Pure bfloat16 at rates that work loses under a third, and at the usual rates of fine-tuning over four fifths."""
FROZEN_SHARE = 0.9
"""A parameter that loses this much of its update is called frozen."""
LEAST_PART_OF_A_MODEL = 0.1
"""An optimizer that holds fewer of the trained elements, such as only the norms, gets a warning and no finding."""
MISSED_ROUNDINGS = 16
"""If stochastic rounding would have moved this many weights that stood still, the optimizer does not round that way."""
CONVERGED = 0.1
"""Updates that shrank to this share at the same rate did so because the gradients did. Adam's settle at 0.2."""
FLUSHED_SHARES = 0.05, 1 / 3
"""Of the gradient that is flushed, for a warning and a finding. A softmax that keeps only its target loses half."""
FLUSHED_MEDIAN = 2
"""Zeros were flushed if the typical gradient beside them is at most this many times float16's smallest number."""
UNDERFLOWED_SHARES = 0.005, 0.05
"""Of the weights whose second moment underflowed, for a warning and for a finding. In float32 there are none."""
OVERSIZED_STEP, HARMFUL_STEP = 4, 100
"""Times the largest step that Adam's arithmetic allows. The first leaves room for rounded moments and changing betas.
The second is more than float16 with eps=1e-4 can reach, which trains, though not as it was told to."""

# Those of `compare`. An error is a relative L2 distance.
LEAST_DIFFERENCE = 2e-5
"""Outputs that are nearer agree, unless both runs were widened. Float32's rounding stays near 1e-6."""
LEAST_DISAGREEMENT = 2e-6
"""The same for the outputs of widened runs, and for a result on the way, whose error later ops may amplify."""
LEAST_DIFFERENCE_IN_FLOAT64 = 1e-10
"""The same for programs that compute in float64 alone. It has no shadow, so a million epsilons are allowed."""
NOISE_OF_WIDE_RUNS, NOISE_OF_REAL_RUNS = 8, 4
"""Two runs agree within this many times their measured noise, which is one sample of the rounding."""
NOISE_OF_A_ZERO = 16
"""A value that is truly zero shrinks with the epsilon of its format, give or take this factor."""
UNMEASURED_EPSILONS = 8
"""Where no shadow fits, rounding is taken to explain this many epsilons. SmolLM2-135M in bfloat16 needs 5."""
ERROR_LEAP = 4
"""Past a quantization, an op whose result is this many times as far off as its operands did more than pass that on."""
MOST_ERROR_OF_ROUNDING = 0.5
"""A result that is further off has little left of its value, however coarse its format."""
MOST_ERROR_OF_REARRANGED = 1e-4
"""A few sums tell less than a sketch, so they must match this closely however noisy the result."""
NEAR_MISS = 0.7
"""Unrelated results of one norm are 1.4 apart. Nearer than half of that, two are taken for counterparts."""
STANDARD_ERRORS = 6
"""A trend in a quantized layer's error is no chance at this many. A model has hundreds of layers, each with several."""
NEAR_TIES = 8
"""A choice is a near tie within this many epsilons. A comparison may flip as many epsilons of its elements."""


def healthy_error(kind: str, epsilon: float) -> float:
    """What one line's rounding may cost an output. Healthy lines cost under 1 epsilon, and faulty ones 8 or more.

    ReLU's corner and Adam's division turn an error of epsilon in a few elements into whole ones, which adds up to its
    root. In any format, Adam makes whole steps of a gradient that is only noise.
    Float32 has digits to spare, so less than 1e-4 never matters. Float8 has none, and 25% is 10 times what one
    cast to it costs.
    """
    limits = {"gradient": 1.5 * epsilon**0.5, "update": max(3 * epsilon**0.5, 0.2), "scores": 8 * epsilon}
    return min(max(limits.get(kind, min(4 * epsilon, 0.25)), 1e-4), MOST_ERROR_OF_ROUNDING)


def spread_error(epsilon: float) -> float:
    """What the rounding of many lines together may cost. It grows with a model's depth."""
    return min(max(32 * epsilon, 0.01), NEAR_MISS)
