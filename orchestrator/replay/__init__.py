"""Running stored trials again."""
