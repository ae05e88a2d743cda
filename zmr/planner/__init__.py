"""The plan task: lists a job's input, and computes the splits and the reducer count of each stage."""
