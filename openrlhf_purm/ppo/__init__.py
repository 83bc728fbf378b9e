"""The Ray door: the only place that imports OpenRLHF or Ray."""
