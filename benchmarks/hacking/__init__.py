"""Which defence best stops a policy from hacking its reward, under OpenRLHF's own PPO."""
