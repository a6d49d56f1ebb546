"""The shared queue. Its server needs the extra `cumulon[server]`; its client does not.

A submission goes from `client` to `web.routes`, is checked by `execution.admission`, and is given a
cluster and a finish time by `scheduling.scheduler`. `execution.engine` then starts clusters and
runs jobs, and keeps every step in `storage.records`. Here a job is a whole program.
"""
