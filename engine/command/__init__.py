"""Running the user's own training program as a trial."""
