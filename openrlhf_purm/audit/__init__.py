"""Finds edits that fool a reward model and faults in its data, and can fix the model."""
