"""Tests that run in one process. The folders mirror the source."""
