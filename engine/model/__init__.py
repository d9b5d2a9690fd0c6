"""Loading a model, putting adapters on it, and running it under an execution plan."""
