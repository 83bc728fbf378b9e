"""Screens defences against hacking on two development tasks, in a light loop on the reward pipeline."""
