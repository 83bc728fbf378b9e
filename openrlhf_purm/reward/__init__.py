"""The reward computation that PPO, the HTTP server and the Python interface share."""
