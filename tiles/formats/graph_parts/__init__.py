"""A graph whose vertices are ordered by parts, in one file. docs/formats.md has its layout."""
