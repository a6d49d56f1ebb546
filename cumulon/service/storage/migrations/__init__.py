"""The database's versions. Each stays for good, so that any older one opens."""
