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
