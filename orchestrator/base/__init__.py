"""What every other package may use: notices, child processes, and the host of the Python API."""
