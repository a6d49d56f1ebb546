"""Sparse files, which list entries in any order. Start with `source.EntrySource`."""
