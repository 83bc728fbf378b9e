"""One file a kind of u, and the calibration that they read."""
