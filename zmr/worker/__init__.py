"""The worker: runs task attempts, serves map output, and fetches the input of its reducers."""
