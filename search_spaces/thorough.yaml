# Four kernels and wide ranges: give it 200 trials or more for each family.
# --model picks the families (svr by default). gamma is divided by the number of features.
# Each kernel is searched on its own, without the parameters that it does not use, and a
# family ignores a parameter that it does not have.
- model: [svr, svc]
  kernel: [rbf, laplacian]
  C: {low: 0.01, high: 1e4, log: true}
  gamma: {low: 0.003, high: 100, log: true}
  epsilon: &epsilon {low: 0.001, high: 1, log: true}

# Polynomial kernels have large entries, so they need smaller C and gamma.
- model: [svr, svc]
  kernel: [linear, poly]
  C: {low: 0.001, high: 100, log: true}
  gamma: {low: 0.03, high: 1, log: true}
  degree: [2, 3]
  coef0: 1
  epsilon: *epsilon

# TSVR's epsilon does not change its predictions.
- model: [tsvr, twsvm]
  kernel: &kernels [rbf, laplacian, linear, poly]
  C: &C {low: 0.001, high: 100, log: true}
  gamma: &gamma {low: 0.01, high: 30, log: true}
  degree: [2, 3]
  coef0: 1
  ridge: &ridge {low: 1e-6, high: 100, log: true}

- model: twsvr
  kernel: *kernels
  C: *C
  gamma: *gamma
  degree: [2, 3]
  coef0: 1
  ridge: *ridge
  epsilon: *epsilon
