"""Turns flags into a typed plan for a run: GPU placement, memory, resuming, and checks before it starts."""
