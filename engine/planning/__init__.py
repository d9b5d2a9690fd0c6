"""Predicting memory, and choosing execution plans. Free of torch."""
