"""Finds what a reward model can be fooled by and what is wrong with its data, and mends the model."""
