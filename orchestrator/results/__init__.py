"""Reading a stored sweep: its ranking, its verdict and its advice."""
