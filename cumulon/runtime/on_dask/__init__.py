"""Clusters of Dask workers.

Dask's private API is used only in `line`, `scheduler_plugin` and `node_plugin`: `handlers`,
`stream_handlers`, `ConnectionPool`, `worker_send`, `last_seen`, `idle_since` and `plugin_add`.
"""
