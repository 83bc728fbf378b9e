"""From flags to one typed plan: where a run goes, what it resumes, and whether it can work."""
