"""Failure modes, and the rules that recognise them in live trials and in logs. Free of torch."""
