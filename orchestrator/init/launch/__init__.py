"""`init --command`: reading the line that the user runs today, and writing a spec around it."""
