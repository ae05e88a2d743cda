"""The records that stay inside the engine: between stages, in a persisted dataset, and in the job's code."""
