"""What each metric is, how it is scored, and how sure a score is."""
