"""The reward for trainers other than OpenRLHF."""
