# The default space of Peng's twin support vector regression.
# epsilon is left out: it moves the two bounds equally far apart, so their mean stays the same.
model: tsvr
kernel: rbf
# How hard each bound is pushed to its side of the data.
C: {low: 0.01, high: 10, log: true}
# How local the model is. Divided by the number of features.
gamma: {low: 0.03, high: 30, log: true}
# The penalty on the weights. Larger gives a smoother model.
ridge: {low: 1e-6, high: 10, log: true}
