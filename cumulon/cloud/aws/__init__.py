"""Clusters that are rented from EC2.

`settings` and a plan become a `launch_spec`. A `fleet` starts and ends its instances, and
`fleet_cluster` runs Dask on them. `ec2_cluster` is the public class that does all three.
"""
