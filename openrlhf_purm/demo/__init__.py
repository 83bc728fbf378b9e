"""An end-to-end demo of reward hacking and the penalty, on one CPU machine."""
