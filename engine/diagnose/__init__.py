"""Reading other programs' logs."""
