"""The reader of JSON documents."""
