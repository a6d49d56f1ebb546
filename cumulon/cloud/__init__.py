"""Clusters of rented machines, with one folder for each cloud. `aws` needs `cumulon[aws]`.

To add a cloud, give it a folder here with a cluster that is an `AttachedCluster` and is `Rented`,
as `aws.fleet_cluster.FleetCluster` is. Then add a function that runs a request on that cluster to
`PROVIDERS` in `cumulon.cli.venues`.
"""
