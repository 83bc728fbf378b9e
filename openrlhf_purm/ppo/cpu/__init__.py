"""What runs OpenRLHF without CUDA: a patched private copy, and an engine that stands in for vLLM."""
