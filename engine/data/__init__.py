"""Files to conversations to tokens to batches. Free of torch."""
