"""The spec: its schema, its search space, and ways to read and write one."""
