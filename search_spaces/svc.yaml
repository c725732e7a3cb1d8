# The default space of support vector classification.
model: svc
kernel: rbf
# The cost of a row inside the margin or on its wrong side.
C: {low: 0.1, high: 1000, log: true}
# How local the model is. Divided by the number of features.
gamma: {low: 0.01, high: 30, log: true}
# For a rare class, add:  class_weight: [null, balanced]
