"""The rules of the Gauss-Newton steps, for both back ends. `cpu_fitting` has the method."""

BACKGROUND_CELL = 4
MOST_STEPS, MOST_BENDING_STEPS, CONJUGATE_STEPS = 30, 8, 60
#: In pixels of the level: at the finest, at the others, and of a field's mean step.
SETTLED, ROUGHLY_SETTLED, BEND_SETTLED = 0.002, 0.01, 0.01
FIRST_STRIDE, LEAST_STRIDE, MOST_STRIDE = 0.9, 0.4, 3.0
FEWEST_PIXELS = 64
#: A coarser level's answer is kept if the finer one's variance is this many times as large.
WORSE = 2.0
#: Of the Hessian's mean diagonal.
DAMPING, ANCHORING = 1e-6, 1e-3
#: Likewise, the penalty on curvature: with no noise, per unit of disagreement, and at most.
LEAST_STIFFNESS, NOISE_STIFFNESS, MOST_STIFFNESS = 0.03, 6.0, 1.5
#: A cell's weight halves at these multiples of the median misfit, and of the usual one.
FLOOR, OUTLYING = 4.0, 12.0
#: The least misfit, as a share of the mean contrast.
CONTRAST_FLOOR = 1e-4
