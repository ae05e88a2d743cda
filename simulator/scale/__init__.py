"""The reference job on the real master and fetch schedulers: 10 TB, 156,000 maps, 4,000 reducers, 2,000 workers."""
