"""The definition of a job and its compilation to stages. No I/O."""
