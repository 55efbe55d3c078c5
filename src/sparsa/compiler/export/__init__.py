"""One file that holds a model's graph, weights, patterns and tuned choices."""
