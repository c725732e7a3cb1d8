"""Spaces, samplers, trials, the solution store and the engines that run them."""
