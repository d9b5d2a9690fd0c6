"""Loading, quantization, adapters and export."""
