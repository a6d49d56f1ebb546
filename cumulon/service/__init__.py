"""The shared queue. Its server needs the extra `cumulon[server]`; its client does not."""
