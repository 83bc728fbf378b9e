"""Runs OpenRLHF without CUDA, using a patched private copy of it and a replacement for vLLM."""
