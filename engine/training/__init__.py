"""The loop, the loss, its guards and evaluation."""
