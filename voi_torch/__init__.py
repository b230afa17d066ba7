"""Shrink Markov chains and MDPs by value-of-information aggregation."""
