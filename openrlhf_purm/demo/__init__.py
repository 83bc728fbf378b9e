"""The whole story on one CPU machine."""
