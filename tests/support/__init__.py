"""Helpers, mocks and oracles that tests share. The experiments use some of them too."""
