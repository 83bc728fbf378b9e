"""The reward model, its batched forward pass and its checkpoints."""
