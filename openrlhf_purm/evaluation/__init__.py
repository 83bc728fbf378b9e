"""Figures for a reward model, and the report on a run."""
