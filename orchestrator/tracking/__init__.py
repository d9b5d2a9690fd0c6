"""The store, and everything MLflow."""
