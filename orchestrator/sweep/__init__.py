"""Running one sweep."""
