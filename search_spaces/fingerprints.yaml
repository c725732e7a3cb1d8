# For chemical fingerprints and other columns of bits or counts. The Tanimoto kernel is the
# share of set bits that two rows have in common; the command does not standardise its features.
# --model picks the families (svr by default); one without epsilon ignores it.
- model: [svr, svc]
  kernel: tanimoto
  C: {low: 0.1, high: 1000, log: true}
  epsilon: {low: 0.01, high: 0.5, log: true}

- model: [tsvr, twsvm]
  kernel: tanimoto
  C: &C {low: 0.01, high: 10, log: true}
  ridge: &ridge {low: 1e-4, high: 100, log: true}

- model: twsvr
  kernel: tanimoto
  C: *C
  ridge: *ridge
  epsilon: {low: 0.01, high: 0.5, log: true}
