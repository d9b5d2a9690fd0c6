from hypothesis import settings

import engine  # noqa: F401  (turns the libraries' telemetry off)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
