"""Diffs that let OpenRLHF run without CUDA. Installed as `openrlhf_purm_patches`."""
