"""From a table's numbers to a model's features. Each saved part stands beside the code that fits it."""
