"""Round trips with other engines."""
