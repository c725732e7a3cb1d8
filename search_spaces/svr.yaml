# The default space of support vector regression. To change it, copy it and pass --space FILE.
# The values suit standardised features and target, which is what the command fits.
model: svr
kernel: rbf
# The cost of an error. Larger follows the data more closely, and takes longer.
C: {low: 0.1, high: 1000, log: true}
# How local the model is. Divided by the number of features, so 1 is scikit-learn's "auto".
gamma: {low: 0.03, high: 30, log: true}
# Errors smaller than this, in standard deviations of the target, cost nothing.
epsilon: {low: 0.01, high: 0.5, log: true}
