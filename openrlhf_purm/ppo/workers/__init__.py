"""The Ray actors that hold the reward models and gold, and the clients that call them."""
