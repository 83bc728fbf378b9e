"""Evaluates reward models and policies, and reports on PPO runs."""
