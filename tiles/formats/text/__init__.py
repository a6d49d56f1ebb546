"""The formats that are text, gzipped or not."""
