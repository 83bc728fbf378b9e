"""Runs PPO on Ray. This is the only package that imports OpenRLHF or Ray."""
