# The default space of the twin support vector machine, a classifier.
model: twsvm
kernel: rbf
# The cost of a row that comes too near the other class's plane.
C: {low: 0.01, high: 100, log: true}
# How local the model is. Divided by the number of features.
gamma: {low: 0.01, high: 30, log: true}
# The penalty on the weights. Larger gives smoother planes.
ridge: {low: 1e-5, high: 10, log: true}
