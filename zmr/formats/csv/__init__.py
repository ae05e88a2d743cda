"""The CSV and TSV formats."""
