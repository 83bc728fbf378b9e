"""The reward core that every door shares."""
