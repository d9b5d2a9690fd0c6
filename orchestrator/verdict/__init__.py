"""Which trial of a stored sweep won, how sure that is, and what to do next."""
