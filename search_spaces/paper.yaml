# A C x epsilon x gamma grid of the kind that the screening framework of Pan, Pang, Wang and Xu
# (Neurocomputing, 2018) is made for; the values are ours. One kernel matrix serves a whole path
# of C, and the finer the path, the more samples each solution proves fixed for the next.
# --model picks the families (svr by default); one without epsilon ignores it.
- model: [svr, twsvr, svc, twsvm]
  kernel: rbf
  # 2^-3 to 2^7, in steps of a factor 1.26
  C: &C {low: 0.125, high: 128, log: true, points: 31}
  epsilon: [0.05, 0.1, 0.2]
  # Divided by the number of features.
  gamma: &gamma [0.0625, 0.25, 1, 4]

# TSVR's epsilon does not change its predictions.
- model: tsvr
  kernel: rbf
  C: *C
  gamma: *gamma
