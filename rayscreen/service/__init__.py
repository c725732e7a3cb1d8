"""The service: a cluster that stays, and the searches that run on a cluster by themselves."""
