"""`plan` and `doctor`."""
