"""What to try next, and when to stop it. Needs no store and no worker."""
