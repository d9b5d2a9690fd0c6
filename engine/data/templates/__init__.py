"""Working with other people's chat templates, whose habits are found by trying them."""
