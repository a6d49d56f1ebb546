"""Clusters of Dask workers.

Dask's private API is used only in `transport/` and `plugins/`: `handlers`, `stream_handlers`,
`ConnectionPool`, `worker_send`, `last_seen`, `idle_since`, `plugin_add` and the classes and streams
of its TCP transport. Besides, `local_process` overrides `start_http_server`.
"""
