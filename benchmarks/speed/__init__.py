"""Scoring and training reward models, side by side with OpenRLHF, TRL, transformers and vLLM."""
