# A first look: a small grid for each family. --model picks the families (svr by default).
# gamma is divided by the number of features.
- model: svr  # 18 candidates
  kernel: rbf
  C: [1, 10, 100]
  gamma: [0.25, 1, 4]
  epsilon: [0.05, 0.2]

- model: [tsvr, twsvr, twsvm]  # 18 candidates each
  kernel: rbf
  C: [0.1, 1]
  gamma: [0.25, 1, 4]
  ridge: [1e-4, 1e-2, 1]

- model: svc  # 12 candidates
  kernel: rbf
  C: [0.1, 1, 10, 100]
  gamma: [0.25, 1, 4]
