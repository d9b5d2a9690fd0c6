"""Turns a LLaMA-Factory training YAML, or a script with its command line, into a spec."""
