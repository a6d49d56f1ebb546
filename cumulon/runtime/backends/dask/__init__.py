"""Clusters of Dask workers.

Dask's private API is used only in `line`, `scheduler_plugin` and `node_plugin`: `handlers`,
`stream_handlers`, `ConnectionPool`, `worker_send`, `last_seen`, `idle_since` and `plugin_add`.
`private_sockets` builds on Dask's TCP transport, and `local_process` overrides `start_http_server`.
"""
