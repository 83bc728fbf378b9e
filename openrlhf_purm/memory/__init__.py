"""Works out, from a model's config alone, how much GPU memory it needs."""
