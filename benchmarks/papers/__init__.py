"""The two papers' comparisons at small scale."""
