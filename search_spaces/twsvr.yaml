# The default space of TWSVR, the twin regressor of Khemchandani, Goyal and Chandra.
model: twsvr
kernel: rbf
# The cost of a row that lies on the wrong side of a bound.
C: {low: 0.01, high: 10, log: true}
# How local the model is. Divided by the number of features.
gamma: {low: 0.03, high: 30, log: true}
# Each bound's distance from the target, in standard deviations of the target.
epsilon: {low: 0.01, high: 0.5, log: true}
# The penalty on the weights. Larger gives a smoother model.
ridge: {low: 1e-6, high: 10, log: true}
