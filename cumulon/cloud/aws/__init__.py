"""Clusters that are rented from EC2."""
