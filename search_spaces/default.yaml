# What the command searches. To change it, copy it and pass --space FILE.
# --model picks the families (svr by default); one without a key ignores it.
#
# Each combination of kernel, scales, snv, derivative and target is a kind of model. Kinds that
# lead get most of the trials. gamma is divided by the number of features, and epsilon is in
# standard deviations of the target. A range with `widen` grows where its edge wins.

# The plain model: standardised columns that all count alike.
- model: [svr, svc]
  kernel: rbf
  C: {low: 0.1, high: 1000, log: true, widen: true}
  gamma: &plain {low: 0.03, high: 10, log: true, widen: true}
  epsilon: &epsilon {low: 0.02, high: 0.4, log: true}
  # With over twice as many rows to fit on, all but the last few trials take only this many.
  sample: &sample 2500

# A learnt scale for each column, with skewed columns evened out.
- model: [svr, svc]
  kernel: laplacian
  scales: learnt
  # Beside plain, the other two are tried only on a positive, skewed target.
  target: &target [plain, sqrt, log]
  C: {low: 1.5, high: 30, log: true, widen: true}
  gamma: &laplacian {low: 0.3, high: 5, log: true, widen: true}
  epsilon: &narrow {low: 0.01, high: 0.2, log: true}
  sample: *sample

# `rotated` also learns small mixtures of the columns, such as a diagonal on a map.
- model: [svr, svc]
  kernel: matern12
  scales: rotated
  target: *target
  C: {low: 2, high: 60, log: true, widen: true}
  gamma: &matern12 {low: 0.03, high: 1.5, log: true, widen: true}
  epsilon: *narrow
  sample: *sample
- model: [svr, svc]
  kernel: [matern32, rbf]
  scales: rotated
  target: *target
  C: {low: 1, high: 60, log: true, widen: true}
  gamma: &smooth {low: 0.05, high: 3, log: true, widen: true}
  epsilon: *epsilon
  sample: *sample

# Only for a table with spectra: each row standardised (snv), and its derivatives.
- model: [svr, svc]
  kernel: rbf
  snv: [true, false]
  derivative: [1, 2]
  C: {low: 5, high: 1000, log: true, widen: true}
  gamma: &spectra {low: 0.005, high: 0.5, log: true, widen: true}
  epsilon: {low: 0.005, high: 0.1, log: true}
  sample: *sample

# The same kinds for the twin models.
- model: &twins [tsvr, twsvr, twsvm]
  kernel: rbf
  C: &C {low: 0.01, high: 10, log: true}
  gamma: *plain
  ridge: {low: 1e-6, high: 10, log: true}
  epsilon: *epsilon
  sample: *sample
- model: *twins
  kernel: laplacian
  scales: learnt
  target: *target
  C: *C
  gamma: *laplacian
  ridge: &ridge {low: 1e-4, high: 1, log: true, widen: true}
  epsilon: *epsilon
  sample: *sample
- model: *twins
  kernel: matern12
  scales: rotated
  target: *target
  C: *C
  gamma: *matern12
  ridge: *ridge
  epsilon: *epsilon
  sample: *sample
- model: *twins
  kernel: [matern32, rbf]
  scales: rotated
  target: *target
  C: *C
  gamma: *smooth
  ridge: *ridge
  epsilon: *epsilon
  sample: *sample
- model: *twins
  kernel: rbf
  snv: [true, false]
  derivative: [1, 2]
  C: *C
  gamma: *spectra
  ridge: {low: 1e-8, high: 1e-2, log: true, widen: true}
  epsilon: *epsilon
  sample: *sample
