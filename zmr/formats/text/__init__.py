"""Record splitting, decoding and buffered writing for the text formats."""
