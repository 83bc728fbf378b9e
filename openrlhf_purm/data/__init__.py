"""Reads files into samples, and turns samples into token ids."""
